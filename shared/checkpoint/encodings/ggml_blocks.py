"""What the bits of a block mean, for the ggml types that engines keep packed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_E2M1_VALUES = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


class BlockFields(NamedTuple):
    """Blocks taken apart. The axes of each array are the row, the block, and the place in the block.

    A weight is `scale * sub_scale * values[level] - min_scale * sub_min`, less the parts that its type lacks.
    """

    levels: NDArray[np.uint8]  # in the order of their columns
    scales: NDArray[Any]  # one float16 for a block, or an exponent: see `float_scales`
    sub_scales: NDArray[np.int8] | None = None  # one for every 16 or 32 columns
    min_scales: NDArray[np.float16] | None = None
    sub_mins: NDArray[np.int8] | None = None


@dataclass(frozen=True)
class BlockType:
    """One of ggml's types."""

    columns: int
    layout: np.dtype[np.void]
    values: tuple[int, ...]  # that each level stands for
    take_apart: Callable[[NDArray[np.void]], BlockFields]

    def fields(self, rows: NDArray[np.uint8]) -> BlockFields:
        """Of whole blocks, given a row of bytes for each row."""
        return self.take_apart(np.ascontiguousarray(rows).view(self.layout))


def float_scales(scales: NDArray[Any]) -> NDArray[np.float32]:
    """MXFP4's are powers of two, halved here since its values are doubled. The exponent 255 means NaN."""
    if scales.dtype != np.uint8:
        return scales.astype(np.float32)
    return np.where(scales == 255, np.float32("nan"), np.ldexp(np.float32(1), scales.astype(np.int32) - 128))


def _bit_fields(octets: NDArray[Any], bits: int, run: int) -> NDArray[np.uint8]:
    """Part bytes into fields of `bits`. Each `run` of bytes holds as many values in its lowest bits, then the next."""
    runs = octets.reshape(*octets.shape[:2], -1, run)
    fields = np.stack([runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], axis=-2)
    return fields.reshape(*octets.shape[:2], -1)


def _levels(nibbles: NDArray[np.uint8], high_bits: NDArray[np.uint8]) -> NDArray[np.uint8]:
    return nibbles | high_bits << np.uint8(4)


def _nibbles(blocks: NDArray[np.void]) -> BlockFields:
    return BlockFields(_bit_fields(blocks["low"], 4, 16), blocks["scale"])


def _q5_0(blocks: NDArray[np.void]) -> BlockFields:
    high = np.unpackbits(blocks["high"], axis=-1, bitorder="little")
    return BlockFields(_levels(_bit_fields(blocks["low"], 4, 16), high), blocks["scale"])


def _q8_0(blocks: NDArray[np.void]) -> BlockFields:
    return BlockFields(blocks["signed"] ^ np.uint8(128), blocks["scale"])


def _q4_k(blocks: NDArray[np.void]) -> BlockFields:
    """The last four sub-scales and sub-mins have their nibbles in the last bytes, and the rest above the first four."""
    scales, mins, nibbles = np.split(blocks["factors"], 3, axis=-1)
    return BlockFields(
        levels=_bit_fields(blocks["low"], 4, 32),
        scales=blocks["scale"],
        sub_scales=np.concatenate([scales & 63, nibbles & 15 | scales >> 6 << 4], axis=-1).view(np.int8),
        min_scales=blocks["min_scale"],
        sub_mins=np.concatenate([mins & 63, nibbles >> 4 | mins >> 6 << 4], axis=-1).view(np.int8),
    )


def _q5_k(blocks: NDArray[np.void]) -> BlockFields:
    fields = _q4_k(blocks)
    return fields._replace(levels=_levels(fields.levels, _bit_fields(blocks["high"], 1, 32)))


def _q6_k(blocks: NDArray[np.void]) -> BlockFields:
    levels = _levels(_bit_fields(blocks["low"], 4, 64), _bit_fields(blocks["high"], 2, 32))
    return BlockFields(levels, blocks["scale"], blocks["factors"].view(np.int8))


def _iq4_xs(blocks: NDArray[np.void]) -> BlockFields:
    factors = _bit_fields(blocks["low_factors"], 4, 1) | _bit_fields(blocks["high_factors"], 2, 1) << 4
    return BlockFields(_bit_fields(blocks["low"], 4, 16), blocks["scale"], factors.view(np.int8) - np.int8(32))


def _layout(**sizes: int) -> np.dtype[np.void]:
    """The parts of a block in order, each with its bytes. A scale of two bytes is a float16."""
    is_float = {name: name.endswith("scale") and size == 2 for name, size in sizes.items()}
    return np.dtype([(name, "<f2", (1,)) if is_float[name] else (name, "u1", (size,)) for name, size in sizes.items()])


BLOCK_TYPES = {
    "Q4_0": BlockType(32, _layout(scale=2, low=16), tuple(range(-8, 8)), _nibbles),
    "Q5_0": BlockType(32, _layout(scale=2, high=4, low=16), tuple(range(-16, 16)), _q5_0),
    "Q8_0": BlockType(32, _layout(scale=2, signed=32), tuple(range(-128, 128)), _q8_0),
    "Q4_K": BlockType(256, _layout(scale=2, min_scale=2, factors=12, low=128), tuple(range(16)), _q4_k),
    "Q5_K": BlockType(256, _layout(scale=2, min_scale=2, factors=12, high=32, low=128), tuple(range(32)), _q5_k),
    "Q6_K": BlockType(256, _layout(low=128, high=64, factors=16, scale=2), tuple(range(-32, 32)), _q6_k),
    "IQ4_NL": BlockType(32, _layout(scale=2, low=16), _IQ4_VALUES, _nibbles),
    "IQ4_XS": BlockType(256, _layout(scale=2, high_factors=2, low_factors=4, low=128), _IQ4_VALUES, _iq4_xs),
    "MXFP4": BlockType(32, _layout(scale=1, low=16), _DOUBLED_E2M1_VALUES, _nibbles),
}
