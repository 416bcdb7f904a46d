"""The rotary embedding, with the frequencies that every engine uses."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from shardctl.shared.models.rope import Rope
from shardctl.worker.engines.common.rope import frequencies


class Rotation:
    """A rope for heads of one size."""

    def __init__(self, rope: Rope, head_dim: int, context: int) -> None:
        self._rotated = 2 * rope.pairs(head_dim)
        self._interleaved = rope.interleaved
        with np.errstate(divide="ignore"):  # a pair that does not turn takes for ever
            self._positions_per_radian = mx.array(1 / frequencies(rope, head_dim, context))
        gains = np.where(np.arange(head_dim) < self._rotated, rope.magnitude, 1)
        self._gains = None if rope.magnitude == 1 else mx.array(gains, mx.float32)
        axes = np.repeat(rope.axes(head_dim), 2) if rope.interleaved else np.tile(rope.axes(head_dim), 2)
        self._axes = mx.array(np.pad(axes, (0, head_dim - self._rotated)), mx.int32)  # for each dimension

    def __call__(self, heads: mx.array, positions: Sequence[mx.array]) -> mx.array:
        """`positions` has the rows' on each axis, or only on the first if they all agree."""
        if self._gains is not None:
            heads = (heads * self._gains).astype(heads.dtype)
        rotated = self._rotate(heads, positions[0])
        for axis in range(1, len(positions)):
            rotated = mx.where(self._axes == axis, self._rotate(heads, positions[axis]), rotated)
        return rotated

    def _rotate(self, heads: mx.array, positions: mx.array) -> mx.array:
        return mx.fast.rope(
            heads,
            self._rotated,
            traditional=self._interleaved,
            base=None,
            scale=1,
            offset=positions,
            freqs=self._positions_per_radian,
        )
