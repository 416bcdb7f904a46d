"""MLX's quantised format: a weight is `level * scale + bias`, with a scale and a bias for each group of columns."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.models.spec import Dtype


class Affine(NamedTuple):
    bits: int
    group: int
    scales: Dtype


class AffineRows(NamedTuple):
    """Each word holds the levels of consecutive columns, lowest bits first."""

    words: NDArray[np.uint32]
    scales: NDArray[np.float32]
    biases: NDArray[np.float32]

    def levels(self, bits: int) -> NDArray[np.uint8]:
        octets = np.ascontiguousarray(self.words).view(np.uint8)
        return octets if bits == 8 else np.stack([octets & 15, octets >> 4], axis=-1).reshape(len(octets), -1)

    def floats(self, bits: int) -> NDArray[np.float32]:
        groups = self.levels(bits).reshape(*self.scales.shape, -1)
        values: NDArray[np.float32] = groups * self.scales[..., None] + self.biases[..., None]
        return values.reshape(len(groups), -1)

    def widened(self, own: Affine, wider: Affine) -> "AffineRows":
        """The same weights with more bits, or in smaller groups."""
        words = self.words if own.bits == wider.bits else self.levels(own.bits).view(np.uint32)
        return AffineRows(words, *(np.repeat(x, own.group // wider.group, axis=1) for x in (self.scales, self.biases)))

    def cut(self, columns: range, format: Affine) -> "AffineRows":
        words, groups = (
            slice(columns.start // each, columns.stop // each) for each in (32 // format.bits, format.group)
        )
        return AffineRows(self.words[:, words], self.scales[:, groups], self.biases[:, groups])
