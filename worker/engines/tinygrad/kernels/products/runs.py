"""A run: consecutive weights of a row, which one thread loads and unpacks together."""

from dataclasses import dataclass

import numpy as np

from shardctl.shared.models.dtypes import Dtype
from shardctl.worker.engines.tinygrad import language as k
from shardctl.worker.engines.tinygrad.language import Value

SIGN_BITS = 0x8080_8080
_ABOVE_1024 = 0x6464_6464  # a float16 with this upper byte is 1024 plus its lower byte


@dataclass(frozen=True)
class FloatRun:
    """Four words of floats."""

    dtype: Dtype
    words: list[Value]

    def floats(self) -> list[Value]:
        return [value for word in self.words for value in floats_in(word, self.dtype)]

    def halves(self) -> list[Value]:
        """Two float16s to a word."""
        if self.dtype == "f16":
            return self.words
        return [k.pack_small_halves(*k.unpack_bfloats(word)) for word in self.words]


@dataclass(frozen=True)
class QuantisedRun:
    """32 weights, each `byte * unit * scale + offset`. Each scale, with its offset, serves an equal share of them."""

    quads: list[Value]  # four signed bytes each
    unit: float  # a power of two
    scales: list[Value]
    offsets: list[Value] | None = None

    def floats(self) -> list[Value]:
        weights = []
        for index, quad in enumerate(self.quads):
            share = self._share(index)
            for place in range(4):
                byte = (quad << 24 - 8 * place).bitcast(k.INT) >> 24
                weight = byte.cast(k.FLOAT) * (self.scales[share] * self.unit)
                weights.append(weight + self.offsets[share] if self.offsets else weight)
        return weights

    def halves(self) -> list[Value]:
        """Two float16s to a word. The first multiplication is exact, and gives `byte * unit`."""
        scales = [k.pack_small_halves(scale, scale) for scale in self.scales]
        offsets = [k.pack_small_halves(offset, offset) for offset in self.offsets or ()]
        unit, origin = _twice(self.unit), _twice(-(1024 + 128) * self.unit)
        words = []
        for index, quad in enumerate(self.quads):
            share = self._share(index)
            for selector in (0x4140, 0x4342):
                levels = k.multiply_add_halves(k.permute_bytes(quad ^ SIGN_BITS, _ABOVE_1024, selector), unit, origin)
                words.append(k.multiply_add_halves(levels, scales[share], offsets[share] if offsets else 0))
        return words

    def dot(self, quads: list[Value], scale: Value, total: Value) -> Value:
        """With 32 inputs, which are these signed bytes times `scale`, and add up to `total`."""
        dots: list[k.Number] = [0] * len(self.scales)
        for index, (own, other) in enumerate(zip(self.quads, quads, strict=True)):
            dots[self._share(index)] = k.dot_bytes(own, other, dots[self._share(index)])
        terms = (k.constant(dot).cast(k.FLOAT) * (own * self.unit) for dot, own in zip(dots, self.scales, strict=True))
        product = k.total_of(terms) * scale
        if not self.offsets:
            return product
        (offset,) = self.offsets
        return product + offset * total

    def _share(self, quad: int) -> int:
        return quad * len(self.scales) // len(self.quads)


Run = FloatRun | QuantisedRun


def floats_in(word: Value, dtype: Dtype) -> tuple[Value, ...]:
    if dtype == "f32":
        return (word.bitcast(k.FLOAT),)
    return k.unpack_halves(word) if dtype == "f16" else k.unpack_bfloats(word)


def _twice(number: float) -> int:
    """A word with this float16 in both halves."""
    return int(np.float16(number).view(np.uint16)) * 0x1_0001
