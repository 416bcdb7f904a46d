"""The model, as the list of phases that makes one step, and the buffers that they hand their rows on in."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.model import MAX_LOGIT_ROWS, MAX_STEP_TOKENS, ShardSpec
from shardctl.shared.steps import Span
from shardctl.worker.engines.cpu.attention import PAGE_TOKENS, QUERY_TILE, Attention, Batch, attend, remember
from shardctl.worker.engines.cpu.formats import Matrix, Rows, float_rows, input_rows, panel_count
from shardctl.worker.engines.cpu.jobs import Pointer, allocate, cell
from shardctl.worker.engines.cpu.packing import Embedding, embed
from shardctl.worker.engines.cpu.pages import PagedCache, pages_for
from shardctl.worker.engines.cpu.products import Product, multiply
from shardctl.worker.engines.cpu.rope import Angles, frequencies, tabulate
from shardctl.worker.engines.cpu.rowwise import Encoding, Norm, activate, encode, normalise
from shardctl.worker.engines.cpu.simd.words import LANES
from shardctl.worker.engines.cpu.team import Phase
from shardctl.worker.engines.cpu.weights import MappedFile, head_file_name


class Graph:
    def __init__(self, spec: ShardSpec, threads: int) -> None:
        a, dtype, rows = spec.model.architecture, spec.model.dtype, MAX_STEP_TOKENS
        self.spec, self._a, self._group = spec, a, a.heads // a.kv_heads
        self.cache = PagedCache(spec)
        pages = pages_for(spec.model.context)

        def integers(count: int) -> Pointer:
            return Pointer(allocate(np.int32, count))

        self.tokens, self._logit_rows = integers(rows), integers(MAX_LOGIT_ROWS)
        self._every_row = Pointer(np.arange(rows, dtype=np.int32))
        self._batch = Batch(
            cell(), integers(rows), integers(rows), integers(rows * pages), cell(), integers(rows * self._group + 1)
        )
        self._head_rows, self._head_tiles, self._logit_count = cell(), cell(), cell()

        self.hidden = float_rows(rows, a.hidden)
        self.logits = float_rows(MAX_LOGIT_ROWS * spec.is_last, LANES * panel_count(a.vocabulary))
        self._normalised = input_rows(dtype, rows, a.hidden)
        self._angles = float_rows(rows, a.head_dim)
        self._projected = float_rows(rows, (a.heads + 2 * a.kv_heads) * a.head_dim)
        self._queries = float_rows(a.kv_heads, (rows * self._group + QUERY_TILE) * a.head_dim)
        self._scores = float_rows(threads * QUERY_TILE, pages * PAGE_TOKENS + LANES)
        self._mixed = float_rows(threads * QUERY_TILE, a.head_dim)
        self._attended = float_rows(rows, a.heads * a.head_dim)
        self._attended_inputs = input_rows(dtype, rows, a.heads * a.head_dim)
        self._gates = float_rows(rows, 2 * a.mlp)
        self._activated = input_rows(dtype, rows, a.mlp)

    def phases(self, weights: Mapping[str, MappedFile]) -> Iterator[Phase]:
        a, spec, rows = self._a, self.spec, self._batch.rows
        if spec.is_first:
            yield Phase(embed, Embedding(weights["embedding"].matrix("table"), self.tokens, self.hidden), rows)
        angles = Angles(self._batch.positions, Pointer(frequencies(a.rope, a.head_dim)), a.head_dim // 2, self._angles)
        yield Phase(tabulate, angles, rows)
        for layer, cache in zip(range(spec.start, spec.end), self.cache.memory, strict=True):
            yield from self._attention(weights[f"layer-{layer}"], cache)
            yield from self._mlp(weights[f"layer-{layer}"])
        if spec.is_last:
            head = weights[head_file_name(a)].matrix("table")
            yield Phase(normalise, self._norm(weights["norm"].gain("gain"), self._logit_rows), self._logit_count)
            yield _product(head, self._normalised, self.logits, self._logit_count)

    def _attention(self, layer: MappedFile, cache: NDArray[np.float16]) -> Iterator[Phase]:
        a, rows = self._a, self._batch.rows
        keys, values = (Rows(Pointer(half), half[0].size) for half in cache)
        attention = Attention(
            *(self._batch, a.kv_heads, self._group, a.head_dim, self._projected, self._angles),
            *(self._queries, keys, values, self._scores, self._mixed, self._attended),
        )
        yield Phase(normalise, self._norm(layer.gain("attention_norm"), self._every_row), rows)
        yield _product(layer.matrix("qkv"), self._normalised, self._projected, rows)
        yield Phase(remember, attention, self._head_rows)
        yield Phase(attend, attention, self._head_tiles)
        yield Phase(encode, Encoding(self._attended, self._attended_inputs, a.heads * a.head_dim), rows)
        yield _product(layer.matrix("output"), self._attended_inputs, self.hidden, rows, accumulate=True)

    def _mlp(self, layer: MappedFile) -> Iterator[Phase]:
        rows = self._batch.rows
        yield Phase(normalise, self._norm(layer.gain("mlp_norm"), self._every_row), rows)
        yield _product(layer.matrix("gate_up"), self._normalised, self._gates, rows)
        yield Phase(activate, Encoding(self._gates, self._activated, self._a.mlp), rows)
        yield _product(layer.matrix("down"), self._activated, self.hidden, rows, accumulate=True)

    def _norm(self, gain: Pointer, source_rows: Pointer) -> Norm:
        return Norm(self.hidden, source_rows, self._normalised, self._a.hidden, gain, float(self._a.norm_eps))

    def aim_at(self, spans: Sequence[Span], logit_rows: Sequence[int]) -> None:
        """Describe the next step to the phases. The cache has room for the spans already."""
        positions: list[int] = []
        table_starts: list[int] = []
        page_tables: list[int] = []
        tile_starts: list[int] = []
        for span in (span for span in spans if span.count):
            tile_starts += range(len(positions) * self._group, (len(positions) + span.count) * self._group, QUERY_TILE)
            positions += range(span.start, span.start + span.count)
            table_starts += [len(page_tables)] * span.count
            page_tables += self.cache.sequences[span.handle].pages
        batch, rows, tiles = self._batch, len(positions), len(tile_starts)
        batch.positions.array[:rows] = positions
        batch.table_starts.array[:rows] = table_starts
        batch.page_tables.array[: len(page_tables)] = page_tables
        batch.tile_starts.array[: tiles + 1] = [*tile_starts, rows * self._group]
        self._logit_rows.array[: len(logit_rows)] = logit_rows
        batch.rows[0], batch.tiles[0], self._logit_count[0] = rows, tiles, len(logit_rows)
        self._head_rows[0], self._head_tiles[0] = self._a.kv_heads * rows, self._a.kv_heads * tiles


def _product(weights: Matrix, inputs: Rows, outputs: Rows, rows: Pointer, accumulate: bool = False) -> Phase:
    return Phase(multiply, Product(weights, inputs, outputs, rows, accumulate), cell((weights.panels + 1) // 2))
