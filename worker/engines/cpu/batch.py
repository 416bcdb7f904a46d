"""Where the rows of a step stand, written where the compiled phases read it."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from shardctl.shared.models.blocks import Attention
from shardctl.shared.models.bounded_state import pages_for
from shardctl.shared.models.rope import ROPE_AXES
from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.protocol.steps import Span
from shardctl.worker.engines.common.page_table import PageTable, Window
from shardctl.worker.engines.common.pictures import PictureInputs, positions_of
from shardctl.worker.engines.cpu.formats import Rows, float_rows
from shardctl.worker.engines.cpu.jobs import Pointer, allocate, integers, scalar
from shardctl.worker.engines.cpu.kernels.attention import QUERY_TILE, PageTables, QueryTiles
from shardctl.worker.engines.cpu.kernels.gated_delta import SpanTable
from shardctl.worker.engines.cpu.simd.target import TILE_HEIGHT


class StepBatch:
    """The tables and counts that change from step to step. Phases are compiled once, and hold only their addresses.

    A table is filled in only if a phase has asked for it.
    """

    def __init__(self, spec: ShardSpec) -> None:
        self._max_rows = spec.limits.step_tokens
        self._context = spec.model.context
        self._width = spec.model.architecture.hidden
        self.rows = scalar()
        self.tokens = integers(self._max_rows)
        self.positions = integers(self._max_rows)
        self.rope_positions = Rows(Pointer(allocate(np.int64, self._max_rows, ROPE_AXES)), ROPE_AXES)
        self.every_row = Pointer(np.arange(self._max_rows))
        self.logit_rows = integers(self._max_rows)
        self.logit_count = scalar()
        self._row_multiples: dict[int, Pointer] = {}
        self._tile_multiples: dict[int, Pointer] = {}
        self._span_multiples: dict[int, Pointer] = {}
        self._page_tables: dict[Window, PageTables] = {}
        self._tilings: dict[tuple[int, int], QueryTiling] = {}  # by key-value heads and group
        self._span_table: SpanTable | None = None
        self._tile_table: TileTable | None = None
        self._last_seen: Pointer | None = None

    def rows_times(self, factor: int) -> Pointer:
        """The number of chunks of a phase that has so many for each row."""
        return self._row_multiples.setdefault(factor, scalar())

    def row_tiles_times(self, factor: int) -> Pointer:
        """Likewise, for each tile of rows."""
        return self._tile_multiples.setdefault(factor, scalar())

    def spans_times(self, factor: int) -> Pointer:
        """Likewise, for each sequence in the step."""
        return self._span_multiples.setdefault(factor, scalar())

    def page_tables(self, window: Window) -> PageTables:
        if window not in self._page_tables:
            self._page_tables[window] = PageTables(
                rows=self.rows,
                positions=self.positions,
                starts=integers(self._max_rows),
                pages=integers(self._max_rows * pages_for(self._context)),
            )
        return self._page_tables[window]

    def tiling(self, attention: Attention) -> "QueryTiling":
        shape = attention.kv_heads, attention.group
        if shape not in self._tilings:
            tiles = QueryTiles(total=scalar(), starts=integers(self._max_rows * attention.group + 1))
            self._tilings[shape] = QueryTiling(tiles, chunks=scalar())
        return self._tilings[shape]

    def span_table(self) -> SpanTable:
        if self._span_table is None:
            self._span_table = SpanTable(
                positions=self.positions,
                spans=integers(self._max_rows),
                first_rows=integers(self._max_rows + 1),
                slots=integers(self._max_rows),
            )
        return self._span_table

    def tile_table(self) -> "TileTable":
        if self._tile_table is None:
            self._tile_table = TileTable(scalar(), integers(self._max_rows), float_rows(self._max_rows, self._width))
        return self._tile_table

    def last_seen(self) -> Pointer:
        """The last position that each row sees, in layers where the rows of a tile all see each other."""
        if self._last_seen is None:
            self._last_seen = integers(self._max_rows)
        return self._last_seen

    def prepare(
        self, spans: Sequence[Span], cache: PageTable, logit_rows: Sequence[int], pictures: PictureInputs
    ) -> None:
        """Describe the next step. The cache has room for the spans already."""
        spans = [span for span in spans if span.count]
        positions = positions_of(spans)
        self.rows[0] = len(positions)
        _fill(self.positions, positions)
        self.rope_positions.data.array[: len(positions)] = pictures.rotated_by(positions)
        if self._last_seen:
            _fill(self._last_seen, pictures.last_seen(positions))
        if self._tile_table:
            self._tile_table.prepare(pictures, self._width)
        self.logit_count[0] = len(logit_rows)
        _fill(self.logit_rows, logit_rows)
        for factor, count in self._row_multiples.items():
            count[0] = factor * len(positions)
        for factor, count in self._tile_multiples.items():
            count[0] = factor * -(-len(positions) // TILE_HEIGHT)
        for factor, count in self._span_multiples.items():
            count[0] = factor * len(spans)
        for window, tables in self._page_tables.items():
            _fill_page_tables(tables, spans, cache, window)
        for (kv_heads, group), tiling in self._tilings.items():
            tiling.prepare(spans, kv_heads, group)
        if table := self._span_table:
            _fill(table.spans, [index for index, span in enumerate(spans) for _ in range(span.count)])
            _fill(table.first_rows, [0, *accumulate(span.count for span in spans)])
            _fill(table.slots, [cache.slot(span.handle) for span in spans])


class TileTable(NamedTuple):
    """The rows of a step that stand for pictures."""

    total: Pointer
    rows: Pointer
    embeddings: Rows  # one for each of them

    def prepare(self, pictures: PictureInputs, width: int) -> None:
        rows = pictures.rows
        self.total[0] = len(rows)
        if rows:
            _fill(self.rows, rows)
            self.embeddings.data.array[: len(rows)] = pictures.embeddings(width)


class QueryTiling(NamedTuple):
    """How a step's queries are cut into tiles, for attention of one shape. No tile has queries of two sequences."""

    tiles: QueryTiles
    chunks: Pointer  # one for each tile of each key-value head

    def prepare(self, spans: Sequence[Span], kv_heads: int, group: int) -> None:
        starts: list[int] = []
        end = 0
        for span in spans:
            starts += range(end, end + span.count * group, QUERY_TILE)
            end += span.count * group
        _fill(self.tiles.starts, [*starts, end])
        self.tiles.total[0] = len(starts)
        self.chunks[0] = kv_heads * len(starts)


def _fill_page_tables(tables: PageTables, spans: Sequence[Span], cache: PageTable, window: Window) -> None:
    starts: list[int] = []
    pages: list[int] = []
    for span in spans:
        run = cache.pages(span.handle, window)
        starts += [len(pages) - run.first] * span.count
        pages += run.pages
    _fill(tables.starts, starts)
    _fill(tables.pages, pages)


def _fill(table: Pointer, values: Sequence[int]) -> None:
    table.array[: len(values)] = values
