"""The KV cache: one array for each sequence and layer, which attention reads where it lies."""

from collections.abc import Sequence

import mlx.core as mx

from shardctl.shared.models.spec import MAX_PAGE_TOKENS, ShardSpec
from shardctl.shared.protocol.steps import Span
from shardctl.worker.engines.common.checks import check_prefix, check_spans
from shardctl.worker.engines.mlx.precision import narrowed


class KvCache:
    """The keys and values of a shard's sequences.

    An array runs over keys or values, head, token and dimension, and has room for a whole number of pages. MLX writes
    in place to an array that nothing else refers to, and otherwise to a copy.
    """

    def __init__(self, spec: ShardSpec, dtype: mx.Dtype) -> None:
        self.lengths: dict[int, int] = {}
        self._spec = spec
        self._dtype = dtype
        self._arrays: dict[int, dict[int, mx.array]] = {}  # by handle and layer

    def extend(self, spans: Sequence[Span]) -> None:
        """Count the spans in, or raise and change nothing. Every layer must then `store` them."""
        check_spans(self._spec, spans, self.lengths)
        lengths = self.lengths | {span.handle: span.start + span.count for span in spans}
        needed = sum(map(_room, lengths.values()))
        room = self._spec.kv_capacity
        if needed > room:
            raise ValueError(f"The KV cache is full: a step needs room for {needed} tokens, and it holds {room}.")
        self.lengths = lengths
        for handle in lengths:
            self._shrink(handle)

    def store(self, layer: int, span: Span, new_kv: mx.array) -> mx.array:
        """Append the span's keys and values, and return all that its sequence has."""
        arrays = self._arrays[span.handle]
        end = span.start + span.count
        if layer not in arrays:
            arrays[layer] = mx.zeros((2, new_kv.shape[1], _room(end), new_kv.shape[3]), self._dtype)
        elif arrays[layer].shape[2] < end:
            arrays[layer] = _resized(arrays[layer], end)
        arrays[layer][:, :, span.start : end] = narrowed(new_kv, self._dtype)
        return arrays[layer][:, :, :end]

    def fork(self, handle: int, parent: int, length: int) -> None:
        """The two share their memory until either writes."""
        if handle in self.lengths:
            raise ValueError(f"The sequence {handle} exists already.")
        check_prefix(parent, length, self.lengths)
        self.lengths[handle] = length
        self._arrays[handle] = {layer: mx.array(array) for layer, array in self._arrays[parent].items()}

    def truncate(self, handle: int, length: int) -> None:
        check_prefix(handle, length, self.lengths)
        self.lengths[handle] = length

    def free(self, handle: int) -> None:
        check_prefix(handle, 0, self.lengths)
        del self.lengths[handle], self._arrays[handle]

    def _shrink(self, handle: int) -> None:
        """Give back the pages that a fork or a truncation left unused, a layer at a time."""
        arrays = self._arrays.setdefault(handle, {})
        length = self.lengths[handle]
        if arrays and arrays[self._spec.start].shape[2] > _room(length):
            for layer in arrays:
                arrays[layer] = _resized(arrays[layer], length)
                mx.eval(arrays[layer])


def _room(tokens: int) -> int:
    """That many tokens, rounded up to whole pages."""
    return -(-tokens // MAX_PAGE_TOKENS) * MAX_PAGE_TOKENS


def _resized(array: mx.array, tokens: int) -> mx.array:
    """Always a copy: a slice would keep the whole of the original alive."""
    halves, heads, room, dimensions = array.shape
    resized = mx.zeros((halves, heads, _room(tokens), dimensions), array.dtype)
    kept = min(room, tokens)
    resized[:, :, :kept] = array[:, :, :kept]
    return resized
