"""The rotary embedding, with the frequencies that every engine uses. mlx-lm's classes each know only some scalings."""

import mlx.core as mx
import numpy as np

from shardctl.shared.models.architecture import Rope
from shardctl.shared.models.spec import Model
from shardctl.worker.engines.common.rope import frequencies


class Rotation:
    def __init__(self, model: Model, rope: Rope) -> None:
        a = model.architecture
        self._rotated = 2 * a.rotated_pairs(rope)
        self._positions_per_radian = mx.array(1 / frequencies(model, rope))
        gains = np.where(np.arange(a.head_dim) < self._rotated, rope.magnitude, 1)
        self._gains = None if rope.magnitude == 1 else mx.array(gains, mx.float32)

    def __call__(self, heads: mx.array, offset: mx.array) -> mx.array:
        if self._gains is not None:
            heads = (heads * self._gains).astype(heads.dtype)
        return mx.fast.rope(
            heads, self._rotated, traditional=False, base=None, scale=1, offset=offset, freqs=self._positions_per_radian
        )
