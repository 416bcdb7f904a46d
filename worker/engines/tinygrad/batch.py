"""Cuts a ragged step into batches of rows, and describes each to the kernels."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from tinygrad import UOp

from shardctl.shared.models.blocks import Attention, GatedDelta, LatentAttention
from shardctl.shared.models.bounded_state import pages_for
from shardctl.shared.models.spec import ShardSpec
from shardctl.worker.engines.common.page_table import PAGE_TOKENS, PageTable
from shardctl.worker.engines.common.rope import frequencies
from shardctl.worker.engines.tinygrad.backend import allocate, write
from shardctl.worker.engines.tinygrad.kernels.loops import SymbolicCount

# A quarter of the largest step, which leaves most of a shard's scratch memory to the scores.
BATCH_ROWS = 64

_AnyAttention = Attention | LatentAttention


class BatchRow(NamedTuple):
    """Where one token of a step stands."""

    handle: int  # of its sequence
    position: int


class PageVisits:
    """The pages that a batch's rows look at, in the layers with one size of window. A visit is one look at one page."""

    def __init__(self, block: _AnyAttention, context: int, device: str, rows: int, affordable: int, heads: int) -> None:
        """`block` is any of those layers' mixers. There is room for `affordable` visits, or for those of one row."""
        self._window = _window_of(block, context)
        self._pool = block.held_window(context)
        longest = min(pages_for(self._window - 1) + 1, pages_for(context))
        self.total = SymbolicCount(f"visits_{self._window}", max(min(affordable, rows * longest), longest))
        self.longest = SymbolicCount(f"longest_{self._window}", longest)  # the most visits that a row makes
        self.rows = allocate(device, "int32", rows, 2)  # each row's first visit and its last
        # Each visit's row and page, and the first and the last token that it sees there.
        self.visits = allocate(device, "int32", self.total.most, 4)
        self.scores = allocate(device, "float32", self.total.most, heads, PAGE_TOKENS)

    def seen_by(self, row: BatchRow) -> range:
        """The places in its sequence of the pages that it visits."""
        return range(max(row.position + 1 - self._window, 0) // PAGE_TOKENS, row.position // PAGE_TOKENS + 1)

    def fill(self, rows: Sequence[BatchRow], cache: PageTable) -> list[UOp]:
        seen = [self.seen_by(row) for row in rows]
        pages: list[int] = []
        for row, places in zip(rows, seen, strict=True):
            run = cache.pages(row.handle, self._pool)
            pages += run.pages[places.start - run.first : places.stop - run.first]
        counts = np.array([len(places) for places in seen])
        ends = counts.cumsum()
        write(self.rows, np.column_stack([ends - counts, ends - 1]))

        visitors = np.arange(len(rows)).repeat(counts)
        page_starts = PAGE_TOKENS * np.concatenate([np.arange(places.start, places.stop) for places in seen])
        last_tokens = np.array([row.position for row in rows])[visitors] - page_starts
        write(self.visits, np.column_stack([visitors, pages, last_tokens + 1 - self._window, last_tokens]))
        return [self.total.of(len(pages)), self.longest.of(int(counts.max()))]


class DeviceSpans:
    """The sequences of a batch, for layers that go through each in order. A span is the rows of one sequence."""

    def __init__(self, device: str, rows: int) -> None:
        self.total = SymbolicCount("spans", rows)
        self.longest = SymbolicCount("longest_span", rows)
        self.rows = allocate(device, "int32", rows)  # each row's span
        # Each span's first row and its last, the position of the first, and its slot.
        self.spans = allocate(device, "int32", rows, 4)

    def fill(self, rows: Sequence[BatchRow], cache: PageTable) -> list[UOp]:
        spans = []
        lengths = []
        first = 0
        for handle, members in groupby(row.handle for row in rows):
            length = len(list(members))
            spans.append((first, first + length - 1, rows[first].position, cache.slot(handle)))
            lengths.append(length)
            first += length
        write(self.rows, np.arange(len(spans)).repeat(lengths))
        write(self.spans, np.array(spans))
        return [self.total.of(len(spans)), self.longest.of(max(lengths))]


class DeviceBatch:
    """Room on the device for up to `rows` tokens, of any sequences."""

    def __init__(self, spec: ShardSpec, device: str, rows: int) -> None:
        mixers = dict.fromkeys(layer.mixer for layer in spec.layers.values())
        attentions = [block for block in mixers if isinstance(block, _AnyAttention)]
        context = spec.model.context
        self._rows = SymbolicCount("rows", rows)
        self.tokens = allocate(device, "int32", rows) if spec.embeds else None
        self.hidden = None if spec.is_first else allocate(device, "float32", rows, spec.model.architecture.hidden)
        self.spans = DeviceSpans(device, rows) if any(isinstance(block, GatedDelta) for block in mixers) else None

        heads = max((block.heads for block in attentions), default=1)
        by_window = {_window_of(block, context): block for block in attentions}
        room_for_scores = replace(spec, start=0, end=0).scratch_bytes // 2
        affordable = room_for_scores // (4 * heads * PAGE_TOKENS * max(len(by_window), 1))
        self._visits = {
            window: PageVisits(block, context, device, rows, affordable, heads) for window, block in by_window.items()
        }
        self._context = context

        ropes = {(block.rope, _rotated_size(block)) for block in attentions}
        # Both by rope and head size.
        self._frequencies = {(rope, size): frequencies(rope, size, context) for rope, size in ropes}
        self.angles = {(rope, size): allocate(device, "float32", rows, 2 * rope.pairs(size)) for rope, size in ropes}

    def visits(self, block: _AnyAttention) -> PageVisits:
        return self._visits[_window_of(block, self._context)]

    @property
    def least_counts(self) -> list[UOp]:
        """To run a program with before `fill`. That does no harm, since kernels bound every index that they read."""
        counts = [count for table in self._tables for count in (table.total, table.longest)]
        return [count.of(1) for count in (self._rows, *counts)]

    def cut(self, rows: Sequence[BatchRow]) -> Iterator[slice]:
        """Runs of rows that fit. Any cut will do, since a token looks only at those before it."""
        start = 0
        while start < len(rows):
            run = rows[start : start + self._rows.most]
            for table in self._visits.values():
                totals = np.cumsum([len(table.seen_by(row)) for row in run])
                run = run[: int(np.count_nonzero(totals <= table.total.most))]
            yield slice(start, start + len(run))
            start += len(run)

    def fill(
        self, rows: Sequence[BatchRow], cache: PageTable, inputs: NDArray[Any], tokens: NDArray[np.int32] | None
    ) -> list[UOp]:
        """Return the counts to run a program with."""
        if self.tokens is not None and tokens is not None:
            write(self.tokens, tokens)
        if self.hidden is not None:
            write(self.hidden, inputs)
        positions = np.array([row.position for row in rows], np.float32)
        # On the host, because a GPU's sine is coarse far from 0.
        for (rope, size), each in self._frequencies.items():
            radians = np.outer(positions, each)
            write(self.angles[rope, size], rope.magnitude * np.hstack([np.cos(radians), np.sin(radians)]))
        counts = [count for table in self._tables for count in table.fill(rows, cache)]
        return [self._rows.of(len(rows)), *counts]

    @property
    def _tables(self) -> list[PageVisits | DeviceSpans]:
        return [*self._visits.values(), *([self.spans] if self.spans else [])]


def _window_of(block: _AnyAttention, context: int) -> int:
    """The most tokens that a query sees."""
    return min(block.window or context, context) if isinstance(block, Attention) else context


def _rotated_size(block: _AnyAttention) -> int:
    return block.head_dim if isinstance(block, Attention) else block.rope_dim
