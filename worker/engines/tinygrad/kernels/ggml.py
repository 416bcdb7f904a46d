"""One weight of a matrix of ggml blocks, which lie on the device as they do in the file.

Where a block's parts are, and what its levels stand for, is in `shared/checkpoint/encodings/ggml_blocks.py`.
"""

from collections.abc import Callable

from shardctl.shared.checkpoint.encodings.ggml import PackedGgml
from shardctl.worker.engines.tinygrad import language as k
from shardctl.worker.engines.tinygrad.language import Array, Value


class _Block:
    """The block that holds a weight, with the weight's place in it."""

    def __init__(self, format: PackedGgml, octets: Array, row: Value, column: Value) -> None:
        self.place = column % format.block_columns
        self._type = format.block_type
        self._octets = octets
        self._row = row
        self._start = column // format.block_columns * format.block_bytes

    def byte(self, part: str, index: Value | int = 0) -> Value:
        assert self._type.layout.fields
        offset = self._type.layout.fields[part][1]
        place = self._start + offset + index
        return (self._octets[self._row, place // 4] >> place % 4 * 8 & 255).cast(k.INT)

    def field(self, part: str, index: Value, *, bits: int, run: int) -> Value:
        """One of a part's fields of `bits`. Each `run` of bytes holds as many in its lowest bits, then the next."""
        in_a_byte = 8 // bits
        byte = self.byte(part, index // (run * in_a_byte) * run + index % run)
        return byte >> (index // run % in_a_byte * bits).cast(k.INT) & (1 << bits) - 1

    def float16(self, part: str) -> Value:
        return k.unpack_halves((self.byte(part) | self.byte(part, 1) << 8).cast(k.WORD))[0]

    def value(self, level: Value) -> Value:
        """What a level stands for. Uneven values are picked out of constants, four to a word."""
        values = self._type.values
        if values == tuple(range(values[0], values[0] + len(values))):
            return (level + values[0]).cast(k.FLOAT)
        octets = bytes(value + 128 for value in values)
        word = k.constant(int.from_bytes(octets[:4], "little"), k.WORD)
        for first in range(4, len(values), 4):
            word = k.where(level < first, word, int.from_bytes(octets[first : first + 4], "little"))
        return (word >> ((level & 3) * 8).cast(k.WORD) & 255).cast(k.FLOAT) - 128


def ggml_weight(format: PackedGgml, octets: Array, row: Value, column: Value) -> Value:
    skipped = format.cut.start if format.cut else 0
    return _WEIGHTS[format.name](_Block(format, octets, row, column + skipped))


def _nibble(block: _Block, run: int = 16) -> Value:
    return block.field("low", block.place, bits=4, run=run)


def _scaled_nibble(block: _Block) -> Value:
    return block.float16("scale") * block.value(_nibble(block))


def _q5_0(block: _Block) -> Value:
    level = _nibble(block) | block.field("high", block.place, bits=1, run=1) << 4
    return block.float16("scale") * block.value(level)


def _q8_0(block: _Block) -> Value:
    return block.float16("scale") * _signed(block.byte("signed", block.place))


def _q4_k(block: _Block) -> Value:
    return _with_sub_scale_and_min(block, _nibble(block, run=32))


def _q5_k(block: _Block) -> Value:
    level = _nibble(block, run=32) | block.field("high", block.place, bits=1, run=32) << 4
    return _with_sub_scale_and_min(block, level)


def _with_sub_scale_and_min(block: _Block, level: Value) -> Value:
    """The last four sub-scales and sub-mins have their nibbles in the last bytes, and the rest above the first four."""
    sub_block = block.place // 32
    scales, mins, nibbles = (block.byte("factors", start + sub_block % 4) for start in (0, 4, 8))
    sub_scale = k.where(sub_block < 4, scales & 63, nibbles & 15 | scales >> 6 << 4).cast(k.FLOAT)
    sub_min = k.where(sub_block < 4, mins & 63, nibbles >> 4 | mins >> 6 << 4).cast(k.FLOAT)
    return block.float16("scale") * sub_scale * block.value(level) - block.float16("min_scale") * sub_min


def _q6_k(block: _Block) -> Value:
    level = _nibble(block, run=64) | block.field("high", block.place, bits=2, run=32) << 4
    return block.float16("scale") * _signed(block.byte("factors", block.place // 16)) * block.value(level)


def _iq4_xs(block: _Block) -> Value:
    low = block.field("low_factors", block.place // 32, bits=4, run=1)
    high = block.field("high_factors", block.place // 32, bits=2, run=1)
    return block.float16("scale") * ((low | high << 4) - 32).cast(k.FLOAT) * block.value(_nibble(block))


def _mxfp4(block: _Block) -> Value:
    """The scale is a float32's exponent, and the values are doubled. The exponent 0 gives 0, in place of 6e-39."""
    return (block.byte("scale") << 23).bitcast(k.FLOAT) * 0.5 * block.value(_nibble(block))


def _signed(byte: Value) -> Value:
    return ((byte ^ 128) - 128).cast(k.FLOAT)


_WEIGHTS: dict[str, Callable[[_Block], Value]] = {
    "Q4_0": _scaled_nibble,
    "Q5_0": _q5_0,
    "Q8_0": _q8_0,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ4_NL": _scaled_nibble,
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
}
