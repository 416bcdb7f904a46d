"""Ragged batches inside mlx-lm's layers, which know only rectangular ones.

A layer is given every token of a step as a sequence of its own, one token long and at a position of its own. So all
tokens share each matrix product, without padding. Attention alone must know which of them belong together.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx_lm.models.base import scaled_dot_product_attention

from shardctl.shared.errors import ModelError
from shardctl.shared.protocol.steps import Span
from shardctl.worker.engines.mlx.kv_cache import KvCache


class RaggedBatch:
    """The spans of one step, with the position of each of their tokens and the cache that they extend."""

    def __init__(self, spans: Sequence[Span], cache: KvCache) -> None:
        self.spans = [span for span in spans if span.count]
        self.positions = mx.array([span.start + index for span in spans for index in range(span.count)], mx.int32)
        self.cache = cache


@dataclass(frozen=True)
class LayerCache:
    """What one of mlx-lm's layers takes for its cache. It computes that layer's attention."""

    batch: RaggedBatch
    layer: int
    window: int  # the most tokens that a query sees, its own included

    @property
    def offset(self) -> mx.array:
        return self.batch.positions

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        """The layer only passes them on to `attend`."""
        return keys, values

    def attend(self, queries: mx.array, keys: mx.array, values: mx.array, scale: float) -> mx.array:
        """Each is by token, head, an axis of one, and dimension; and so is the result."""
        queries = queries.swapaxes(0, 2)
        new_kv = mx.concatenate([keys, values], axis=2).swapaxes(0, 2)
        outputs = []
        row = 0
        for span in self.batch.spans:
            rows = slice(row, row + span.count)
            row += span.count
            known = self.batch.cache.store(self.layer, span, new_kv[:, :, rows])
            seen = known[:, :, max(span.start + 1 - self.window, 0) :]
            outputs.append(
                mx.fast.scaled_dot_product_attention(
                    queries[:, :, rows],
                    seen[:1],
                    seen[1:],
                    scale=scale,
                    mask="causal" if span.count > 1 else None,
                    window_size=self.window if seen.shape[2] > self.window else -1,
                )
            )
        return mx.concatenate(outputs, axis=2).swapaxes(0, 2)


def take_over_attention(layer: Any) -> None:
    """mlx-lm has no hook for this, so rebind the function in the layer's file. Its own caches work as before."""
    vars(sys.modules[type(layer.self_attn).__module__])["scaled_dot_product_attention"] = _attention


def _attention(queries: mx.array, keys: mx.array, values: mx.array, cache: Any, scale: float, **others: Any) -> Any:
    if isinstance(cache, LayerCache):
        # `attend` makes its own causal mask, and would give a wrong result for anything else that a layer asks for.
        if given := [name for name, value in others.items() if value is not None]:
            raise ModelError(f"This model's attention takes {' and '.join(given)}, which the mlx engine cannot apply.")
        return cache.attend(queries, keys, values, scale)
    return scaled_dot_product_attention(queries, keys, values, cache, scale, **others)
