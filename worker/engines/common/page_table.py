"""Which parts of a shard's cache each sequence holds. A fork or a snapshot shares them until someone writes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from shardctl.shared.models.bounded_state import MAX_PAGE_TOKENS, pages_for
from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.protocol.steps import Span
from shardctl.worker.engines.common.block_pool import BlockPool
from shardctl.worker.engines.common.checks import check_has_snapshot, check_new_snapshot, check_prefix, check_spans

PAGE_TOKENS = MAX_PAGE_TOKENS

# Layers with the same held window share one pool of pages. None stands for those that keep every token.
Window = int | None


def pool_pages(spec: ShardSpec, window: Window = None) -> int:
    return spec.kv_capacity(window) // PAGE_TOKENS


@dataclass(slots=True)
class PageRun:
    """Consecutive pages of a sequence. Those before a sliding window have been given back."""

    first: int = 0  # the place of `pages[0]` in the sequence
    pages: list[int] = field(default_factory=list)


@dataclass(slots=True)
class _State:
    """All that a sequence holds, or a snapshot of the part that is bounded."""

    runs: dict[Window, PageRun]
    slots: list[int]  # that of its recurrent state, once it has one


class PageTable:
    """The pages and the recurrent slot of each sequence, shared copy-on-write. The engine owns their memory.

    A slot is not cleared for a new sequence: kernels take the state before position 0 to be zero.
    """

    def __init__(
        self,
        spec: ShardSpec,
        copy_page: Callable[[Window, int, int], None],
        copy_slot: Callable[[int, int], None],
    ) -> None:
        """Both functions take a source and a target, and copy it in every layer that it belongs to."""
        self.lengths: dict[int, int] = {}  # in tokens, by handle
        self._spec = spec
        self._states: dict[int, _State] = {}  # by handle
        self._snapshots: dict[int, dict[int, _State]] = {}  # by handle and length
        self._last_extended: list[int] = []
        windows = {layer.held_window for layer in spec.layer_sizes if layer.state_per_token}
        self._pools = {window: BlockPool(pool_pages(spec, window), partial(copy_page, window)) for window in windows}
        self._is_recurrent = any(layer.state_per_sequence for layer in spec.layer_sizes)
        self._slots = BlockPool(spec.model.bounded_state.slots, copy_slot)
        self._cuts_anywhere = not spec.model.bounded_state.exists

    def pages(self, handle: int, window: Window = None) -> PageRun:
        return self._states[handle].runs[window]

    def slot(self, handle: int) -> int:
        return self._states[handle].slots[0]

    def extend(self, spans: Sequence[Span]) -> None:
        """Give every span pages and a slot of its own to write to, or raise and change nothing."""
        check_spans(self._spec, spans, self.lengths)
        self._slide_windows()
        self._check_room([span for span in spans if span.count])
        for span in spans:
            if span.handle not in self.lengths:
                self._states[span.handle] = self._empty_state()
                self._snapshots[span.handle] = {}
            self.lengths[span.handle] = span.start + span.count
            if span.count:
                self._make_writable(self._states[span.handle], span)
        self._last_extended = [span.handle for span in spans]

    def fork(self, handle: int, parent: int, length: int) -> None:
        if handle in self.lengths:
            raise ValueError(f"The sequence {handle} exists already.")
        self._states[handle] = self._state_at(parent, length)
        self._snapshots[handle] = {
            at: self._shared(kept) for at, kept in self._snapshots[parent].items() if at <= length
        }
        self.lengths[handle] = length

    def truncate(self, handle: int, length: int) -> None:
        shorter = self._state_at(handle, length)
        self._release(self._states[handle])
        self._states[handle] = shorter
        for beyond in [at for at in self._snapshots[handle] if at > length]:
            self.drop_snapshot(handle, beyond)
        self.lengths[handle] = length

    def free(self, handle: int) -> None:
        check_prefix(handle, 0, self.lengths)
        for state in (self._states.pop(handle), *self._snapshots.pop(handle).values()):
            self._release(state)
        del self.lengths[handle]

    def snapshot(self, handle: int, length: int) -> None:
        check_new_snapshot(handle, length, self.lengths, self._snapshots)
        self._slide_windows()
        state = self._states[handle]
        windows: dict[Window, PageRun] = {window: run for window, run in state.runs.items() if window}
        self._snapshots[handle][length] = self._shared(_State(windows, state.slots))

    def drop_snapshot(self, handle: int, length: int) -> None:
        self._release(self._find_snapshot(handle, length))
        del self._snapshots[handle][length]

    def _find_snapshot(self, handle: int, length: int) -> _State:
        check_has_snapshot(handle, length, self.lengths, self._snapshots)
        return self._snapshots[handle][length]

    def _state_at(self, handle: int, length: int) -> _State:
        """A share of what the sequence held at that length."""
        check_prefix(handle, length, self.lengths)
        if not length:
            return self._empty_state()
        self._slide_windows()
        current = self._states[handle]
        is_current = self._cuts_anywhere or length == self.lengths[handle]
        bounded = current if is_current else self._find_snapshot(handle, length)
        runs = dict(bounded.runs)
        if None in current.runs:
            runs[None] = PageRun(0, current.runs[None].pages[: pages_for(length)])
        return self._shared(_State(runs, bounded.slots))

    def _empty_state(self) -> _State:
        return _State({window: PageRun() for window in self._pools}, [])

    def _shared(self, state: _State) -> _State:
        for window, run in state.runs.items():
            self._pools[window].share(run.pages)
        self._slots.share(state.slots)
        return _State({window: PageRun(run.first, [*run.pages]) for window, run in state.runs.items()}, [*state.slots])

    def _release(self, state: _State) -> None:
        for window, run in state.runs.items():
            self._pools[window].release(run.pages)
        self._slots.release(state.slots)

    def _slide_windows(self) -> None:
        """Give back the pages that the last step read, and that no later token will see."""
        for handle in filter(self.lengths.__contains__, self._last_extended):
            for window, run in self._states[handle].runs.items():
                if window and (passed := (self.lengths[handle] + 1 - window) // PAGE_TOKENS - run.first) > 0:
                    self._pools[window].release(run.pages[:passed])
                    del run.pages[:passed]
                    run.first += passed
        self._last_extended = []

    def _check_room(self, spans: Sequence[Span]) -> None:
        new_pages = sum(pages_for(span.start + span.count) - pages_for(span.start) for span in spans)
        appending = [self._states[span.handle] for span in spans if span.start % PAGE_TOKENS]
        for window, pool in self._pools.items():
            pool.check_room(new_pages, (state.runs[window].pages[-1] for state in appending), "pages")
        if self._is_recurrent:
            written = [self.slot(span.handle) for span in spans if span.start]
            self._slots.check_room(len(spans) - len(written), written, "recurrent states")

    def _make_writable(self, state: _State, span: Span) -> None:
        for window, run in state.runs.items():
            pool = self._pools[window]
            if span.start % PAGE_TOKENS:
                run.pages[-1] = pool.for_writing(run.pages[-1])
            while run.first + len(run.pages) < pages_for(span.start + span.count):
                run.pages.append(pool.allocate())
        if self._is_recurrent:
            state.slots = [self._slots.for_writing(state.slots[0]) if span.start else self._slots.allocate()]
