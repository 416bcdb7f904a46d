"""The tokens of a step, as rows without padding. All share each product, and only mixers tell their sequences apart."""

from collections.abc import Sequence

import mlx.core as mx

from shardctl.shared.protocol.steps import Span
from shardctl.worker.engines.mlx.kv_cache import KvCache


class RaggedBatch:
    """The spans of one step, with the position of each of their tokens and the cache that they extend.

    Heads come and go by row, head, an axis of one, and dimension: to MLX's rope, each token is a sequence of one.
    """

    def __init__(self, spans: Sequence[Span], cache: KvCache) -> None:
        self.cache = cache
        self.positions = mx.array([span.start + index for span in spans for index in range(span.count)], mx.int32)
        self.spans: list[tuple[Span, slice]] = []  # those that have tokens, each with its rows
        row = 0
        for span in spans:
            if span.count:
                self.spans.append((span, slice(row, row + span.count)))
                row += span.count

    def store(self, layer: int, *halves: mx.array) -> None:
        """Append keys and values to the layer's cache, or latents, which serve as both."""
        new_kv = mx.concatenate(list(halves), axis=2).swapaxes(0, 2)
        for span, rows in self.spans:
            self.cache.store(layer, span, new_kv[:, :, rows])

    def attend(
        self,
        layer: int,
        queries: mx.array,
        scale: float,
        window: int,
        sinks: mx.array | None = None,
        value_dim: int | None = None,
    ) -> mx.array:
        """Causal attention over that layer's cache. With a `value_dim`, only so much of what is cached is a value."""
        queries = queries.swapaxes(0, 2)
        outputs = []
        for span, rows in self.spans:
            seen = self.cache.read(layer, span, window)
            outputs.append(
                mx.fast.scaled_dot_product_attention(
                    queries[:, :, rows],
                    seen[:1],
                    seen[-1:, :, :, :value_dim],
                    scale=scale,
                    mask="causal" if span.count > 1 else None,
                    window_size=window if seen.shape[2] > window else -1,
                    sinks=sinks,
                )
            )
        return mx.concatenate(outputs, axis=2).swapaxes(0, 2)

    def start_computing(self, layer: int, hidden: mx.array) -> None:
        """Let the device compute a layer while Python describes the next, with the states that later steps read."""
        states = [self.cache.recurrent_states(span.handle).get(layer, ()) for span, _ in self.spans]
        mx.async_eval(hidden, states)  # type: ignore[no-untyped-call, unused-ignore]
