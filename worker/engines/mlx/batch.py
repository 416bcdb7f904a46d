"""The tokens of a step, as rows without padding. All share each product, and only mixers tell their sequences apart."""

from collections.abc import Sequence
from typing import Protocol

import mlx.core as mx

from shardctl.shared.protocol.steps import Span
from shardctl.worker.engines.common.pictures import PictureInputs, positions_of
from shardctl.worker.engines.mlx.kv_cache import KvCache


class Batch(Protocol):
    """What attention needs of the rows that it is given: a step's `RaggedBatch`, or those of a training pass."""

    rope_positions: list[mx.array]

    def store(self, layer: int, *halves: mx.array) -> None: ...

    def attend(
        self, layer: int, queries: mx.array, *, scale: float, window: int, sinks: mx.array | None, looks_ahead: bool
    ) -> mx.array: ...


class RaggedBatch:
    """The spans of one step, with the position of each of their tokens and the cache that they extend.

    Heads come and go by row, head, an axis of one, and dimension: to MLX's rope, each token is a sequence of one.
    """

    def __init__(self, spans: Sequence[Span], cache: KvCache, pictures: PictureInputs) -> None:
        self.cache = cache
        self._pictures = pictures
        self._positions = positions_of(spans)
        self._last_seen = pictures.last_seen(self._positions)
        by_axis = pictures.rotated_by(self._positions).T.tolist()
        do_axes_agree = all(axis == by_axis[0] for axis in by_axis)
        self.rope_positions = [mx.array(axis, mx.int32) for axis in (by_axis[:1] if do_axes_agree else by_axis)]
        self.spans: list[tuple[Span, slice]] = []  # those that have tokens, each with its rows
        row = 0
        for span in spans:
            if span.count:
                self.spans.append((span, slice(row, row + span.count)))
                row += span.count

    def with_tiles(self, embedded: mx.array) -> mx.array:
        """The tokens' embeddings, with the rows of pictures in place of their placeholders'."""
        if self._pictures.tile_rows:
            embedded = embedded.astype(mx.float32)
            embedded[mx.array(self._pictures.rows)] = mx.array(self._pictures.embeddings(embedded.shape[1]).copy())
        return embedded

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
        looks_ahead: bool = False,
    ) -> mx.array:
        """Attention over that layer's cache. With a `value_dim`, only so much of what is cached is a value."""
        queries = queries.swapaxes(0, 2)
        outputs = []
        for span, rows in self.spans:
            seen = self.cache.read(layer, span, window)
            mask: mx.array | str | None = "causal" if span.count > 1 else None
            window_size = window if seen.shape[2] > window else -1
            if looks_ahead and self._last_seen[rows] != self._positions[rows]:
                mask = self._mask_with_tiles(rows, seen.shape[2], window)
                window_size = -1  # MLX's would also bound how far a row looks ahead
            outputs.append(
                mx.fast.scaled_dot_product_attention(
                    queries[:, :, rows],
                    seen[:1],
                    seen[-1:, :, :, :value_dim],
                    scale=scale,
                    mask=mask,
                    window_size=window_size,
                    sinks=sinks,
                )
            )
        return mx.concatenate(outputs, axis=2).swapaxes(0, 2)

    def _mask_with_tiles(self, rows: slice, keys: int, window: int) -> mx.array:
        """For each row of a span, which of the last `keys` tokens of its sequence it sees."""
        positions = self._positions[rows]
        end = positions[-1] + 1
        key_positions = mx.arange(end - keys, end)
        is_in_window = key_positions > mx.array(positions)[:, None] - window
        return is_in_window & (key_positions <= mx.array(self._last_seen[rows])[:, None])

    def start_computing(self, layer: int, hidden: mx.array) -> None:
        """Let the device compute a layer while Python describes the next, with the states that later steps read."""
        states = [self.cache.recurrent_states(span.handle).get(layer, ()) for span, _ in self.spans]
        mx.async_eval(hidden, states)  # type: ignore[no-untyped-call, unused-ignore]
