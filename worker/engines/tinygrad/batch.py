"""Cuts a ragged step into batches of rows, and describes each to the kernels."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from tinygrad import UOp

from shardctl.shared.models.blocks import Attention, GatedDelta, LatentAttention
from shardctl.shared.models.bounded_state import pages_for
from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.protocol.steps import Span
from shardctl.worker.engines.common.page_table import PAGE_TOKENS, PageTable
from shardctl.worker.engines.common.pictures import PictureInputs, looks_ahead, positions_of
from shardctl.worker.engines.common.rope import frequencies
from shardctl.worker.engines.tinygrad.backend import allocate, write
from shardctl.worker.engines.tinygrad.kernels.loops import SymbolicCount

# A quarter of the largest step, which leaves most of a shard's scratch memory to the scores.
BATCH_ROWS = 64

_AnyAttention = Attention | LatentAttention


class BatchRow(NamedTuple):
    """One token of a step, and where it stands."""

    handle: int  # of its sequence
    position: int
    last_seen: int  # in the layers that look ahead: the position at which its tile ends, or else its own
    rotated_by: list[int]  # its position on each of the rope's axes
    token: int  # 0 on a stage that does not embed
    embedding: NDArray[np.float32] | None  # in place of the token's, if it stands for a picture


def rows_of_step(
    spec: ShardSpec, spans: Sequence[Span], tokens: NDArray[np.int32] | None, pictures: PictureInputs
) -> list[BatchRow]:
    handles = [span.handle for span in spans for _ in range(span.count)]
    positions = positions_of(spans)
    last_seen = pictures.last_seen(positions)
    rotated_by = pictures.rotated_by(positions).tolist()
    ids = [0] * len(positions) if tokens is None else tokens.tolist()
    embeddings = {}
    if spec.embeds:
        embeddings = dict(zip(pictures.rows, pictures.embeddings(spec.model.architecture.hidden), strict=True))
    return [
        BatchRow(handle, positions[row], last_seen[row], rotated_by[row], ids[row], embeddings.get(row))
        for row, handle in enumerate(handles)
    ]


class _Reach(NamedTuple):
    """How far a query sees, in either direction."""

    window: int  # the most tokens up to its own
    ahead: int  # the most after that, which are rows of its tile


class PageVisits:
    """The pages that a batch's rows look at, in the layers with one reach. A visit is one look at one page."""

    def __init__(
        self, spec: ShardSpec, block: _AnyAttention, device: str, rows: int, affordable: int, heads: int
    ) -> None:
        """`block` is any of those layers' mixers. There is room for `affordable` visits, or for those of one row."""
        context = spec.model.context
        self._window, self._ahead = _reach_of(spec, block)
        self._pool = block.held_window(context)
        longest = min(pages_for(self._window + self._ahead - 1) + 1, pages_for(context))
        name = f"{self._window}_{self._ahead}"
        self.total = SymbolicCount(f"visits_{name}", max(min(affordable, rows * longest), longest))
        self.longest = SymbolicCount(f"longest_{name}", longest)  # the most visits that a row makes
        # Each row's first visit and its last, and its own page and its place there.
        self.rows = allocate(device, "int32", rows, 4)
        # Each visit's row and page, and the first and the last token that it sees there.
        self.visits = allocate(device, "int32", self.total.most, 4)
        self.scores = allocate(device, "float32", self.total.most, heads, PAGE_TOKENS)

    def seen_by(self, row: BatchRow) -> range:
        """The places in its sequence of the pages that it visits."""
        first = max(row.position + 1 - self._window, 0)
        return range(first // PAGE_TOKENS, self._last_seen_by(row) // PAGE_TOKENS + 1)

    def fill(self, rows: Sequence[BatchRow], cache: PageTable) -> list[UOp]:
        seen = [self.seen_by(row) for row in rows]
        pages: list[int] = []
        own_pages: list[int] = []
        for row, places in zip(rows, seen, strict=True):
            run = cache.pages(row.handle, self._pool)
            pages += run.pages[places.start - run.first : places.stop - run.first]
            own_pages.append(run.pages[row.position // PAGE_TOKENS - run.first])
        positions = np.array([row.position for row in rows])
        counts = np.array([len(places) for places in seen])
        ends = counts.cumsum()
        write(self.rows, np.column_stack([ends - counts, ends - 1, own_pages, positions % PAGE_TOKENS]))

        visitors = np.arange(len(rows)).repeat(counts)
        page_starts = PAGE_TOKENS * np.concatenate([np.arange(places.start, places.stop) for places in seen])
        first_tokens = positions[visitors] + 1 - self._window - page_starts
        last_tokens = np.array([self._last_seen_by(row) for row in rows])[visitors] - page_starts
        write(self.visits, np.column_stack([visitors, pages, first_tokens, last_tokens]))
        return [self.total.of(len(pages)), self.longest.of(int(counts.max()))]

    def _last_seen_by(self, row: BatchRow) -> int:
        return row.last_seen if self._ahead else row.position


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


class DeviceTiles:
    """The rows of a batch that stand for pictures."""

    def __init__(self, device: str, rows: int, width: int) -> None:
        self.is_tile = allocate(device, "int32", rows, 1)
        self.embeddings = allocate(device, "float32", rows, width)  # anything, for the other rows

    def fill(self, rows: Sequence[BatchRow]) -> None:
        is_tile = np.array([[row.embedding is not None] for row in rows])
        write(self.is_tile, is_tile)
        if is_tile.any():
            blank = np.zeros(self.embeddings.shape[1], np.float32)
            write(self.embeddings, np.stack([blank if row.embedding is None else row.embedding for row in rows]))


class DeviceBatch:
    """Room on the device for up to `rows` tokens, of any sequences."""

    def __init__(self, spec: ShardSpec, device: str, rows: int) -> None:
        mixers = dict.fromkeys(layer.mixer for layer in spec.layers.values())
        attentions = [block for block in mixers if isinstance(block, _AnyAttention)]
        context = spec.model.context
        width = spec.model.architecture.hidden
        self._spec = spec
        self._rows = SymbolicCount("rows", rows)
        self.tokens = allocate(device, "int32", rows) if spec.embeds else None
        self.tiles = DeviceTiles(device, rows, width) if spec.embeds and spec.model.tower else None
        self.hidden = allocate(device, "float32", rows, width)
        self.spans = DeviceSpans(device, rows) if any(isinstance(block, GatedDelta) for block in mixers) else None

        heads = max((block.heads for block in attentions), default=1)
        by_reach = {_reach_of(spec, block): block for block in attentions}
        room_for_scores = replace(spec, start=0, end=0).scratch_bytes // 2
        affordable = room_for_scores // (4 * heads * PAGE_TOKENS * max(len(by_reach), 1))
        self._visits = {
            reach: PageVisits(spec, block, device, rows, affordable, heads) for reach, block in by_reach.items()
        }

        ropes = {(block.rope, _rotated_size(block)) for block in attentions}
        # All by rope and head size.
        self._frequencies = {(rope, size): frequencies(rope, size, context) for rope, size in ropes}
        self._axes = {(rope, size): np.array(rope.axes(size)) for rope, size in ropes}
        self.angles = {(rope, size): allocate(device, "float32", rows, 2 * rope.pairs(size)) for rope, size in ropes}

    def visits(self, block: _AnyAttention) -> PageVisits:
        return self._visits[_reach_of(self._spec, block)]

    @property
    def least_counts(self) -> list[UOp]:
        """To run a program with before `fill`. That does no harm, since kernels bound every index that they read."""
        counts = [count for table in self._tables for count in (table.total, table.longest)]
        return [count.of(1) for count in (self._rows, *counts)]

    def cut(self, rows: Sequence[BatchRow]) -> Iterator[slice]:
        """Runs of rows that fit."""
        start = 0
        while start < len(rows):
            run = rows[start : start + self._rows.most]
            for table in self._visits.values():
                totals = np.cumsum([len(table.seen_by(row)) for row in run])
                run = run[: int(np.count_nonzero(totals <= table.total.most))]
            yield slice(start, start + len(run))
            start += len(run)

    def fill(self, rows: Sequence[BatchRow], cache: PageTable, hidden: NDArray[np.float32] | None) -> list[UOp]:
        """Return the counts to run a program with."""
        if self.tokens is not None:
            write(self.tokens, np.array([row.token for row in rows]))
        if self.tiles:
            self.tiles.fill(rows)
        if hidden is not None:
            write(self.hidden, hidden)
        positions = np.array([row.rotated_by for row in rows], np.float32)
        # On the host, because a GPU's sine is coarse far from 0.
        for (rope, size), each in self._frequencies.items():
            radians = positions.take(self._axes[rope, size], axis=1) * each
            write(self.angles[rope, size], rope.magnitude * np.hstack([np.cos(radians), np.sin(radians)]))
        counts = [count for table in self._tables for count in table.fill(rows, cache)]
        return [self._rows.of(len(rows)), *counts]

    @property
    def _tables(self) -> list[PageVisits | DeviceSpans]:
        return [*self._visits.values(), *([self.spans] if self.spans else [])]


def _reach_of(spec: ShardSpec, block: _AnyAttention) -> _Reach:
    context = spec.model.context
    if not isinstance(block, Attention):
        return _Reach(context, ahead=0)
    ahead = spec.model.whole_rows - 1 if looks_ahead(spec, block) else 0
    return _Reach(min(block.window or context, context), ahead)


def _rotated_size(block: _AnyAttention) -> int:
    return block.head_dim if isinstance(block, Attention) else block.rope_dim
