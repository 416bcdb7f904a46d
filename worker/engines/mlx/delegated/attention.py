"""Ragged batches inside mlx-lm's layers, which know only rectangular ones.

A layer is given every token of a step as a sequence of its own, one token long and at a position of its own. So all
tokens share each matrix product, without padding. Attention alone must know which of them belong together.
"""

import sys
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from shardctl.shared.errors import ModelError
from shardctl.worker.engines.mlx.batch import RaggedBatch


@dataclass(frozen=True)
class LayerCache:
    """What one of mlx-lm's layers takes for its cache. It computes that layer's attention."""

    batch: RaggedBatch
    layer: int
    window: int  # the most tokens that a query sees, its own included

    @property
    def offset(self) -> mx.array:
        return self.batch.rope_positions[0]

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        """The layer only passes them on to `attend`."""
        return keys, values

    def attend(self, queries: mx.array, keys: mx.array, values: mx.array, scale: float) -> mx.array:
        self.batch.store(self.layer, keys, values)
        return self.batch.attend(self.layer, queries, scale, self.window)


def take_over_attention(layer: Any) -> None:
    """mlx-lm has no hook for this, so rebind the function in the layer's file. Its own caches work as before."""
    vars(sys.modules[type(layer.self_attn).__module__])["scaled_dot_product_attention"] = _attention


def _attention(queries: mx.array, keys: mx.array, values: mx.array, cache: Any, scale: float, **others: Any) -> Any:
    if isinstance(cache, LayerCache):
        # `attend` makes its own causal mask, and would give a wrong result for anything else that a layer asks for.
        if given := [name for name, value in others.items() if value is not None]:
            raise ModelError(f"This model's attention takes {' and '.join(given)}, which the mlx engine cannot apply.")
        return cache.attend(queries, keys, values, scale)
    from mlx_lm.models.base import scaled_dot_product_attention  # late, since mlx-lm takes seconds to import

    return scaled_dot_product_attention(queries, keys, values, cache, scale, **others)
