"""Descriptions of the quantised blocks in a panel. Their kernels, and the code that packs them, follow from these.

A block holds some groups of 32 columns for 16 rows: the levels of each group, then any sub-scales and sub-biases, then
16 scales, then any 16 biases. A weight is `value * scale * sub_scale`, where the value is its level counted from the
zero level. With biases it is `level * scale * sub_scale + bias * sub_bias`.

Levels lie in quads. A quad is 64 bytes: four consecutive columns of each of 16 rows. The odd columns of q8 are signed,
so that two neighbours read as one int16 are `even + 256 * odd`.
"""

from typing import NamedTuple, Self

from shardctl.shared.checkpoint.encodings.ggml_blocks import BLOCK_TYPES
from shardctl.worker.engines.cpu.simd.intrinsics import LANES

GROUP = 32
QUAD_BYTES = 4 * LANES

_FACTOR_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "exponent": 1}


class Levels(NamedTuple):
    """How the integer weights of a group are stored."""

    bits: int
    zero: int  # added to a value, it makes it unsigned
    inputs: str  # the kind of levels whose inputs these take
    table: tuple[int, ...] = ()  # the value of each level, if they are not evenly spaced
    parts: int = 1  # 2 if each half of a group has a sub-scale of its own
    # How far from 0 the sum of two neighbouring inputs may be, so that AVX2 can add their products in 16 bits.
    pair_limit: int = 0


LEVELS = {
    "u4": Levels(bits=4, zero=0, inputs="q4"),
    "q4": Levels(bits=4, zero=8, inputs="q4"),
    "q5": Levels(bits=5, zero=16, inputs="q5"),
    "q6": Levels(bits=6, zero=32, inputs="q6", parts=2),
    "q8": Levels(bits=8, zero=128, inputs="q8"),
    "iq4": Levels(bits=4, zero=128, inputs="iq4", table=BLOCK_TYPES["IQ4_NL"].values, pair_limit=2**15 // 241),
    "fp4": Levels(bits=4, zero=16, inputs="q5", table=BLOCK_TYPES["MXFP4"].values),
}


class BlockLayout(NamedTuple):
    """One format of quantised blocks."""

    kind: str  # of its levels
    columns: int = GROUP
    factors: str = "float16"  # the type of its scales and biases
    has_biases: bool = False
    sub_bits: int = 0  # of a sub-scale or a sub-bias. They are signed if there are no biases.

    @classmethod
    def of(cls, element: str) -> Self:
        if element in LEVELS:
            return cls(element)
        kind, columns, factors, has_biases, sub_bits = element.split("/")
        return cls(kind, int(columns), factors, has_biases == "True", int(sub_bits))

    @property
    def element(self) -> str:
        """The name by which a pointer to such blocks is typed, as in `q4` or `u4/256/float16/True/6`."""
        return self.kind if self == BlockLayout(self.kind) else "/".join(map(str, self))

    @property
    def levels(self) -> Levels:
        return LEVELS[self.kind]

    @property
    def groups(self) -> int:
        return self.columns // GROUP

    @property
    def sub_factors(self) -> int:
        """How many a group has."""
        return self.levels.parts + self.has_biases if self.sub_bits else 0

    @property
    def sub_factors_at(self) -> int:
        """Each row's are one stream of bits, lowest first. The first byte of every row comes first, and so on."""
        return self.groups * self.levels.bits * QUAD_BYTES

    @property
    def scales_at(self) -> int:
        return self.sub_factors_at + LANES * -(-self.groups * self.sub_factors * self.sub_bits // 8)

    @property
    def biases_at(self) -> int:
        return self.scales_at + LANES * _FACTOR_BYTES[self.factors]

    @property
    def size(self) -> int:
        return self.biases_at + (LANES * _FACTOR_BYTES[self.factors] if self.has_biases else 0)


GGML_LAYOUTS = {
    "Q4_0": BlockLayout("q4"),
    "Q5_0": BlockLayout("q5"),
    "Q8_0": BlockLayout("q8"),
    "Q4_K": BlockLayout("u4", 256, has_biases=True, sub_bits=6),
    "Q5_K": BlockLayout("q5", 256, has_biases=True, sub_bits=6),
    "Q6_K": BlockLayout("q6", 256, sub_bits=8),
    "IQ4_NL": BlockLayout("iq4"),
    "IQ4_XS": BlockLayout("iq4", 256, sub_bits=6),
    "MXFP4": BlockLayout("fp4", factors="exponent"),
}


def is_quantised(element: str) -> bool:
    return element.partition("/")[0] in LEVELS


class BitField(NamedTuple):
    """Some bits of the levels of four columns, and where they are stored."""

    quad: int  # among the group's stored ones
    shift: int  # to the right, from their place in a stored byte to that in a level
    mask: int  # of their place in a level


def bit_fields(bits: int) -> list[list[BitField]]:
    """For every four columns of a group, the pieces of their levels.

    Each stored quad has whole levels in its low bits, which one mask frees. The spare bits above them are collected,
    and make the next levels as soon as there are enough.
    """
    quads: list[list[BitField]] = []
    pieces: list[BitField] = []
    collected = 0
    for quad in range(bits):
        quads.append([BitField(quad, 0, 2**bits - 1)])
        place = bits
        while place < 8:
            width = min(8 - place, bits - collected)
            pieces.append(BitField(quad, place - collected, 2**width - 1 << collected))
            place += width
            collected += width
            if collected == bits:
                quads.append(pieces)
                pieces, collected = [], 0
    return quads
