"""Where the rows of a step stand, written where the compiled phases read it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from shardctl.shared.models.blocks import Attention
from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.protocol.steps import Span
from shardctl.worker.engines.common.page_table import pages_for
from shardctl.worker.engines.cpu.jobs import Pointer, integers, scalar
from shardctl.worker.engines.cpu.kernels.attention import QUERY_TILE, BatchTables


class StepBatch:
    """The tables and counts that change from step to step. Phases are compiled once, and hold only their addresses."""

    def __init__(self, spec: ShardSpec) -> None:
        self._max_rows = spec.limits.step_tokens
        self.rows = scalar()
        self.tokens = integers(self._max_rows)
        self.positions = integers(self._max_rows)
        self.every_row = Pointer(np.arange(self._max_rows))
        self.logit_rows = integers(self._max_rows)
        self.logit_count = scalar()
        self._table_starts = integers(self._max_rows)
        self._page_tables = integers(self._max_rows * pages_for(spec.model.context))
        self._row_multiples: dict[int, Pointer] = {}
        self._tilings: dict[tuple[int, int], QueryTiling] = {}  # by key-value heads and group

    def rows_times(self, factor: int) -> Pointer:
        """The number of chunks of a phase that has so many for each row."""
        return self._row_multiples.setdefault(factor, scalar())

    def tiling(self, attention: Attention) -> "QueryTiling":
        shape = attention.kv_heads, attention.group
        if shape not in self._tilings:
            tables = BatchTables(
                rows=self.rows,
                positions=self.positions,
                table_starts=self._table_starts,
                page_tables=self._page_tables,
                tiles=scalar(),
                tile_starts=integers(self._max_rows * attention.group + 1),
            )
            self._tilings[shape] = QueryTiling(tables, chunks=scalar())
        return self._tilings[shape]

    def prepare(self, spans: Sequence[Span], pages: Mapping[int, list[int]], logit_rows: Sequence[int]) -> None:
        """Describe the next step. `pages` are those of each sequence, with room for the spans already."""
        spans = [span for span in spans if span.count]
        positions: list[int] = []
        table_starts: list[int] = []
        page_tables: list[int] = []
        for span in spans:
            positions += range(span.start, span.start + span.count)
            table_starts += [len(page_tables)] * span.count
            page_tables += pages[span.handle]
        rows = len(positions)
        self.rows[0] = rows
        self.positions.array[:rows] = positions
        self._table_starts.array[:rows] = table_starts
        self._page_tables.array[: len(page_tables)] = page_tables
        self.logit_count[0] = len(logit_rows)
        self.logit_rows.array[: len(logit_rows)] = logit_rows
        for factor, count in self._row_multiples.items():
            count[0] = factor * rows
        for (kv_heads, group), tiling in self._tilings.items():
            tiling.prepare(spans, kv_heads, group)


class QueryTiling(NamedTuple):
    """How a step's queries are cut into tiles, for attention of one shape. No tile has queries of two sequences."""

    tables: BatchTables
    chunks: Pointer  # one for each tile of each key-value head

    def prepare(self, spans: Sequence[Span], kv_heads: int, group: int) -> None:
        starts: list[int] = []
        end = 0
        for span in spans:
            starts += range(end, end + span.count * group, QUERY_TILE)
            end += span.count * group
        self.tables.tile_starts.array[: len(starts) + 1] = [*starts, end]
        self.tables.tiles[0] = len(starts)
        self.chunks[0] = kv_heads * len(starts)
