"""The rotary embedding, with the frequencies that every engine uses."""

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

    def __call__(self, heads: mx.array, positions: mx.array) -> mx.array:
        if self._gains is not None:
            heads = (heads * self._gains).astype(heads.dtype)
        return mx.fast.rope(
            heads,
            self._rotated,
            traditional=self._interleaved,
            base=None,
            scale=1,
            offset=positions,
            freqs=self._positions_per_radian,
        )
