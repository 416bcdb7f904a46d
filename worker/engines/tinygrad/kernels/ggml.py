"""One weight of a matrix of ggml blocks, which lie on the device as they do in the file.

Where a block's parts are, and what its levels stand for, is in `shared/checkpoint/encodings/ggml_blocks.py`.
"""

from collections.abc import Callable

from tinygrad import UOp, dtypes

from shardctl.shared.checkpoint.encodings.ggml import PackedGgml


class _Block:
    """The block that holds a weight, with the weight's place in it."""

    def __init__(self, format: PackedGgml, octets: UOp, row: UOp, column: UOp) -> None:
        self.place = column % format.block_columns
        self._type = format.block_type
        self._octets = octets
        self._row = row
        self._start = column // format.block_columns * format.block_bytes

    def byte(self, part: str, index: UOp | int = 0) -> UOp:
        assert self._type.layout.fields
        offset = self._type.layout.fields[part][1]
        return self._octets[self._row, self._start + offset + index].cast(dtypes.int32)

    def field(self, part: str, index: UOp, *, bits: int, run: int) -> UOp:
        """One of a part's fields of `bits`. Each `run` of bytes holds as many in its lowest bits, then the next."""
        in_a_byte = 8 // bits
        byte = self.byte(part, index // (run * in_a_byte) * run + index % run)
        return byte >> (index // run % in_a_byte * bits).cast(dtypes.int32) & (1 << bits) - 1

    def float16(self, part: str) -> UOp:
        """Widened by hand: where tinygrad emulates float16 it drops subnormals, which many scales are."""
        bits = self.byte(part) | self.byte(part, 1) << 8
        magnitude = bits & 0x7FFF
        normal = ((magnitude << 13) + ((127 - 15) << 23)).bitcast(dtypes.float32)
        size = (magnitude < 0x400).where(magnitude.cast(dtypes.float32) * 2.0**-24, normal)
        return (bits < 0x8000).where(size, -size)

    def value(self, level: UOp) -> UOp:
        """What a level stands for. Uneven values are picked out of constants, four to a word."""
        values = self._type.values
        if values == tuple(range(values[0], values[0] + len(values))):
            return (level + values[0]).cast(dtypes.float32)
        octets = bytes(value + 128 for value in values)
        word = UOp.const(int.from_bytes(octets[:4], "little"), dtypes.uint32)
        for first in range(4, len(values), 4):
            word = (level < first).where(word, int.from_bytes(octets[first : first + 4], "little"))
        return (word >> ((level & 3) * 8).cast(dtypes.uint32) & 255).cast(dtypes.float32) - 128


def ggml_weight(format: PackedGgml, octets: UOp, row: UOp, column: UOp) -> UOp:
    skipped = format.cut.start if format.cut else 0
    return _WEIGHTS[format.name](_Block(format, octets, row, skipped + column))


def _nibble(block: _Block, run: int = 16) -> UOp:
    return block.field("low", block.place, bits=4, run=run)


def _scaled_nibble(block: _Block) -> UOp:
    return block.float16("scale") * block.value(_nibble(block))


def _q5_0(block: _Block) -> UOp:
    level = _nibble(block) | block.field("high", block.place, bits=1, run=1) << 4
    return block.float16("scale") * block.value(level)


def _q8_0(block: _Block) -> UOp:
    return block.float16("scale") * _signed(block.byte("signed", block.place))


def _q4_k(block: _Block) -> UOp:
    return _with_sub_scale_and_min(block, _nibble(block, run=32))


def _q5_k(block: _Block) -> UOp:
    level = _nibble(block, run=32) | block.field("high", block.place, bits=1, run=32) << 4
    return _with_sub_scale_and_min(block, level)


def _with_sub_scale_and_min(block: _Block, level: UOp) -> UOp:
    """The last four sub-scales and sub-mins have their nibbles in the last bytes, and the rest above the first four."""
    sub_block = block.place // 32
    scales, mins, nibbles = (block.byte("factors", start + sub_block % 4) for start in (0, 4, 8))
    sub_scale = (sub_block < 4).where(scales & 63, nibbles & 15 | scales >> 6 << 4).cast(dtypes.float32)
    sub_min = (sub_block < 4).where(mins & 63, nibbles >> 4 | mins >> 6 << 4).cast(dtypes.float32)
    return block.float16("scale") * sub_scale * block.value(level) - block.float16("min_scale") * sub_min


def _q6_k(block: _Block) -> UOp:
    level = _nibble(block, run=64) | block.field("high", block.place, bits=2, run=32) << 4
    return block.float16("scale") * _signed(block.byte("factors", block.place // 16)) * block.value(level)


def _iq4_xs(block: _Block) -> UOp:
    low = block.field("low_factors", block.place // 32, bits=4, run=1)
    high = block.field("high_factors", block.place // 32, bits=2, run=1)
    return block.float16("scale") * ((low | high << 4) - 32).cast(dtypes.float32) * block.value(_nibble(block))


def _mxfp4(block: _Block) -> UOp:
    """The scale is a float32's exponent, and the values are doubled. The exponent 0 gives 0, in place of 6e-39."""
    return (block.byte("scale") << 23).bitcast(dtypes.float32) * 0.5 * block.value(_nibble(block))


def _signed(byte: UOp) -> UOp:
    return ((byte ^ 128) - 128).cast(dtypes.float32)


_WEIGHTS: dict[str, Callable[[_Block], UOp]] = {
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
