"""What a shard keeps of its sequences: arrays of their own for each layer, which attention reads where they lie."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx

from shardctl.shared.models.bounded_state import MAX_PAGE_TOKENS, pages_for
from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.protocol.steps import Span
from shardctl.worker.engines.common.checks import check_has_snapshot, check_new_snapshot, check_prefix, check_spans
from shardctl.worker.engines.mlx.precision import narrowed


class RecurrentState(NamedTuple):
    """What a layer with the gated delta rule keeps. A step replaces it, and never writes to it."""

    history: mx.array  # the inputs that the convolution will see again
    matrices: mx.array


@dataclass(slots=True)
class _Pages:
    """Consecutive pages of a sequence in one layer, by keys or values, head, token and dimension."""

    first: int  # the position of the first token; those before a sliding window have been given back
    array: mx.array

    @property
    def end(self) -> int:
        return self.first + int(self.array.shape[2])

    def resized(self, first: int, end: int) -> "_Pages":
        """Always a copy: a slice would keep the whole of the original alive."""
        halves, heads, _, dimensions = self.array.shape
        array = mx.zeros((halves, heads, _room(end) - first, dimensions), self.array.dtype)
        kept = self.array[:, :, first - self.first : end - self.first]
        array[:, :, : kept.shape[2]] = kept
        return _Pages(first, array)


@dataclass(slots=True)
class _State:
    """All that a sequence holds, or a snapshot of the part that is bounded. Both dicts are by layer."""

    pages: dict[int, _Pages]
    recurrent: dict[int, RecurrentState]

    def shared(self) -> "_State":
        """MLX writes in place to an array that nothing else refers to, and otherwise to a copy."""
        pages = {layer: _Pages(held.first, mx.array(held.array)) for layer, held in self.pages.items()}
        return _State(pages, dict(self.recurrent))


class KvCache:
    """The keys and values, latents and recurrent states of a shard's sequences, and their snapshots."""

    def __init__(self, spec: ShardSpec, dtype: mx.Dtype) -> None:
        self.lengths: dict[int, int] = {}
        self._spec = spec
        self._dtype = dtype
        self._states: dict[int, _State] = {}  # by handle
        self._snapshots: dict[int, dict[int, _State]] = {}  # by handle and length
        self._oversized: set[int] = set()  # the sequences that may hold pages which they no longer need
        self._windows = {index: layer.mixer.held_window(spec.model.context) for index, layer in spec.layers.items()}
        self._keeps_every_token = any(layer.state_per_token and not layer.held_window for layer in spec.layer_sizes)
        self._cuts_anywhere = not spec.model.bounded_state.exists

    def extend(self, spans: Sequence[Span]) -> None:
        """Count the spans in, or raise and change nothing. Every layer must then store what it keeps of them."""
        check_spans(self._spec, spans, self.lengths)
        lengths = self.lengths | {span.handle: span.start + span.count for span in spans}
        needed = sum(map(_room, lengths.values()))
        room = self._spec.kv_capacity()
        if self._keeps_every_token and needed > room:
            raise ValueError(f"The KV cache is full: a step needs room for {needed} tokens, and it holds {room}.")
        self._shrink()
        for handle in lengths.keys() - self.lengths.keys():
            self._states[handle] = _State({}, {})
            self._snapshots[handle] = {}
        self.lengths = lengths
        # A single token needs no shrinking after it: `store` slides the window whenever it adds a page.
        self._oversized.update(span.handle for span in spans if span.count > 1)

    def store(self, layer: int, span: Span, new_kv: mx.array) -> None:
        pages = self._states[span.handle].pages
        end = span.start + span.count
        if layer not in pages:
            halves, heads, _, dimensions = new_kv.shape
            pages[layer] = _Pages(0, mx.zeros((halves, heads, _room(end), dimensions), self._dtype))
        elif pages[layer].end < end:
            pages[layer] = pages[layer].resized(self._first_needed(layer, span.start), end)
        held = pages[layer]
        held.array[:, :, span.start - held.first : end - held.first] = narrowed(new_kv, self._dtype)

    def read(self, layer: int, span: Span, window: int) -> mx.array:
        """What any token of the span sees, once it is stored."""
        held = self._states[span.handle].pages[layer]
        oldest = max(span.start + 1 - window, 0)
        return held.array[:, :, oldest - held.first : span.start + span.count - held.first]

    def recurrent_states(self, handle: int) -> dict[int, RecurrentState]:
        """By layer, for the layers to replace. A new sequence has none."""
        return self._states[handle].recurrent

    def fork(self, handle: int, parent: int, length: int) -> None:
        """The two share their memory until either writes."""
        if handle in self.lengths:
            raise ValueError(f"The sequence {handle} exists already.")
        self._become(handle, parent, length)

    def truncate(self, handle: int, length: int) -> None:
        self._become(handle, handle, length)

    def free(self, handle: int) -> None:
        check_prefix(handle, 0, self.lengths)
        del self.lengths[handle], self._states[handle], self._snapshots[handle]
        self._oversized.discard(handle)

    def snapshot(self, handle: int, length: int) -> None:
        check_new_snapshot(handle, length, self.lengths, self._snapshots)
        self._shrink()
        state = self._states[handle]
        windows = {layer: held for layer, held in state.pages.items() if self._windows[layer]}
        self._snapshots[handle][length] = _State(windows, state.recurrent).shared()

    def drop_snapshot(self, handle: int, length: int) -> None:
        check_has_snapshot(handle, length, self.lengths, self._snapshots)
        del self._snapshots[handle][length]

    def _become(self, handle: int, source: int, length: int) -> None:
        """Give a sequence what `source` held at that length, with the snapshots up to there."""
        self._states[handle] = self._state_at(source, length).shared()
        self._snapshots[handle] = {at: kept for at, kept in self._snapshots[source].items() if at <= length}
        self.lengths[handle] = length
        self._oversized.add(handle)

    def _state_at(self, handle: int, length: int) -> _State:
        check_prefix(handle, length, self.lengths)
        if not length:
            return _State({}, {})
        current = self._states[handle]
        if self._cuts_anywhere or length == self.lengths[handle]:
            return current
        check_has_snapshot(handle, length, self.lengths, self._snapshots)
        snapshot = self._snapshots[handle][length]
        return _State(current.pages | snapshot.pages, snapshot.recurrent)

    def _shrink(self) -> None:
        """Give back the pages beyond a sequence's end and before its windows, a layer at a time."""
        for handle in self._oversized:
            pages = self._states[handle].pages
            length = self.lengths[handle]
            for layer in pages:
                first = self._first_needed(layer, length)
                if pages[layer].first < first or pages[layer].end > _room(length):
                    pages[layer] = pages[layer].resized(first, length)
                    mx.eval(pages[layer].array)
        self._oversized.clear()

    def _first_needed(self, layer: int, position: int) -> int:
        """The start of the first page that the layer keeps for a token at that position."""
        window = self._windows[layer]
        return max(position + 1 - window, 0) // MAX_PAGE_TOKENS * MAX_PAGE_TOKENS if window else 0


def _room(tokens: int) -> int:
    """That many tokens, rounded up to whole pages."""
    return pages_for(tokens) * MAX_PAGE_TOKENS
