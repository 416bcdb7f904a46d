"""The rotary embedding, with the frequencies that every engine uses. mlx-lm's classes each know only some scalings."""

import mlx.core as mx
import numpy as np

from shardctl.shared.models.rope import Rope
from shardctl.worker.engines.common.rope import frequencies


class Rotation:
    """A stand-in for the `rope` of one of mlx-lm's attention layers."""

    def __init__(self, rope: Rope, head_dim: int, context: int) -> None:
        self._rotated = 2 * rope.pairs(head_dim)
        self._positions_per_radian = mx.array(1 / frequencies(rope, head_dim, context))
        gains = np.where(np.arange(head_dim) < self._rotated, rope.magnitude, 1)
        self._gains = None if rope.magnitude == 1 else mx.array(gains, mx.float32)

    def __call__(self, heads: mx.array, offset: mx.array) -> mx.array:
        if self._gains is not None:
            heads = (heads * self._gains).astype(heads.dtype)
        return mx.fast.rope(
            heads, self._rotated, traditional=False, base=None, scale=1, offset=offset, freqs=self._positions_per_radian
        )
