"""How the 32 levels of a run lie in words, so that a few instructions turn them into signed bytes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardctl.worker.engines.tinygrad import language as k
from shardctl.worker.engines.tinygrad.kernels.products.runs import SIGN_BITS
from shardctl.worker.engines.tinygrad.language import Value

_EVERY_BYTE = 0x0101_0101
_UPPER_NIBBLES = 0xF0F0_F0F0


@dataclass(frozen=True)
class EvenLevels:
    """Levels that stand for evenly spaced values. A byte has `level - middle` in its top bits, sign and all.

    The upper nibbles of two quads share a word. The bits below them, of levels with 5 or 6, are in further words.
    """

    bits: int

    @property
    def middle(self) -> int:
        return 1 << self.bits - 1

    @property
    def unit(self) -> float:
        return 2.0 ** (self.bits - 8)

    def pack(self, levels: NDArray[np.uint8]) -> NDArray[np.uint32]:
        """From a row of levels for each run, to a row of `bits` words."""
        quads: NDArray[Any] = levels.view(np.uint32) << 8 - self.bits ^ np.uint32(SIGN_BITS)
        if self.bits == 8:
            return quads
        words = np.zeros((len(quads), self.bits), np.uint32)
        words[:, :4] = quads[:, ::2] & _UPPER_NIBBLES | (quads[:, 1::2] & _UPPER_NIBBLES) >> 4
        for quad, (word, shift) in enumerate(self._places_of_low_bits):
            low = quads[:, quad] & self._low_mask
            words[:, word] |= low >> shift if shift >= 0 else low << -shift
        return words

    def quads(self, words: list[Value]) -> list[Value]:
        if self.bits == 8:
            return words
        quads = [word << shift & _UPPER_NIBBLES for word in words[:4] for shift in (0, 4)]
        for quad, (word, shift) in enumerate(self._places_of_low_bits):
            quads[quad] |= (words[word] << shift if shift >= 0 else words[word] >> -shift) & self._low_mask
        return quads

    @property
    def _low_mask(self) -> int:
        return (0xFF << 8 - self.bits & 0x0F) * _EVERY_BYTE

    @property
    def _places_of_low_bits(self) -> list[tuple[int, int]]:
        """For each quad their word, and the shift to the left that brings them under the upper nibbles."""
        extra = self.bits - 4
        return [(4 + quad * extra // 8, 4 - extra - quad * extra % 8) for quad in range(8 if extra else 0)]


@dataclass(frozen=True)
class TableLevels:
    """Nibbles in the order of their columns, which pick among 16 signed bytes."""

    values: tuple[int, ...]

    bits = 4
    unit = 1.0

    def pack(self, levels: NDArray[np.uint8]) -> NDArray[np.uint32]:
        return (levels[:, ::2] | levels[:, 1::2] << 4).view(np.uint32)

    def quads(self, words: list[Value]) -> list[Value]:
        """A nibble's lower three bits pick a byte in each half of the table, and its top bit picks the half."""
        table = np.array(self.values, np.int8).view(np.uint32).tolist()
        quads = []
        for word in words:
            places, halves = word & 0x7777_7777, word >> 1 & 0x4444_4444 | 0x3210_3210
            for shift in (0, 16):
                lower, upper = (k.permute_bytes(table[at], table[at + 1], places >> shift) for at in (0, 2))
                quads.append(k.permute_bytes(lower, upper, halves >> shift))
        return quads
