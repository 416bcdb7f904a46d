"""The model, as the list of phases that makes one step, and the buffers that they hand their rows on in."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.models.architecture import Experts, Rope
from shardctl.shared.models.spec import MAX_LOGIT_ROWS, MAX_STEP_TOKENS, ShardSpec
from shardctl.shared.protocol.steps import Span
from shardctl.worker.engines.common.page_table import pages_for
from shardctl.worker.engines.common.rope import frequencies
from shardctl.worker.engines.cpu.formats import Matrix, Rows, float_rows, input_rows, panel_count
from shardctl.worker.engines.cpu.jobs import Pointer, allocate, cell
from shardctl.worker.engines.cpu.kernels import experts
from shardctl.worker.engines.cpu.kernels.attention import PAGE_TOKENS, QUERY_TILE, Attention, Batch, attend, store_kv
from shardctl.worker.engines.cpu.kernels.norms import HeadNorm, Norm, add_normalised, normalise, normalise_heads
from shardctl.worker.engines.cpu.kernels.packing import Embedding, embed
from shardctl.worker.engines.cpu.kernels.products import Product, multiply
from shardctl.worker.engines.cpu.kernels.rope import Angles, tabulate
from shardctl.worker.engines.cpu.kernels.rowwise import CURVES, Activation, Bias, Encoding, activate, add_bias, encode
from shardctl.worker.engines.cpu.kv_cache import PagedCache
from shardctl.worker.engines.cpu.ranks import AllReduce
from shardctl.worker.engines.cpu.simd.target import TILE_HEIGHT
from shardctl.worker.engines.cpu.simd.words import LANES
from shardctl.worker.engines.cpu.thread_pool import Phase
from shardctl.worker.engines.cpu.weights import MappedFile
from shardctl.worker.weights.layout import head_unit

Phases = Iterator[Phase | AllReduce]


def _integers(count: int) -> Pointer:
    return Pointer(allocate(np.int64, count))


class CpuModel:
    def __init__(self, spec: ShardSpec, threads: int) -> None:
        a, rows, pages = spec.architecture, MAX_STEP_TOKENS, pages_for(spec.model.context)
        self.spec, self._a, self._group = spec, a, a.heads // a.kv_heads
        self.cache = PagedCache(spec)

        self.tokens, self._logit_rows, self._every_row = _integers(rows), _integers(rows), Pointer(np.arange(rows))
        self._batch = Batch(
            cell(), _integers(rows), _integers(rows), _integers(rows * pages), cell(), _integers(rows * self._group + 1)
        )
        self._rows = self._batch.rows
        self._head_rows, self._head_tiles, self._logit_count, self._choices = cell(), cell(), cell(), cell()

        # With experts, an MLP has a row for each choice of each token.
        self._seats = rows * a.experts.active + a.experts.count * TILE_HEIGHT if a.experts else rows
        self.hidden = float_rows(rows, a.hidden)
        self.logits = float_rows(MAX_LOGIT_ROWS * spec.is_last, LANES * panel_count(a.vocabulary))
        self._projected = float_rows(rows, (a.heads + 2 * a.kv_heads) * a.head_dim)
        self._queries = float_rows(a.kv_heads, (rows * self._group + QUERY_TILE) * a.head_dim)
        self._scores = float_rows(threads * QUERY_TILE, pages * PAGE_TOKENS + LANES)
        self._mixed = float_rows(threads * QUERY_TILE, a.head_dim)
        self._attended = float_rows(rows, a.heads * a.head_dim)
        self._gates = float_rows(self._seats, 2 * a.mlp)
        self._outputs = float_rows(self._seats, a.hidden)
        self._partial = float_rows(rows, a.hidden)
        self._inputs_by_kind: dict[tuple[str, int, bool], Rows] = {}

    def phases(self, weights: Mapping[str, MappedFile]) -> Phases:
        a, spec, layers = self._a, self.spec, range(self.spec.start, self.spec.end)
        if spec.is_first:
            table = weights["embedding"].matrix("table")
            yield Phase(embed, Embedding(table, self.tokens, self.hidden, float(a.embedding_scale)), self._rows)
            yield from [AllReduce(self.hidden, self.hidden, accumulate=False)] * (spec.ranks > 1)
        angles = {rope: self._angles(rope) for rope in set(map(a.rope_of, layers))}
        yield from (Phase(tabulate, each, self._rows) for each in angles.values())
        for number, cache in zip(layers, self.cache.memory, strict=True):
            layer = weights[f"layer-{number}"]
            yield from self._attention(layer, cache, angles[a.rope_of(number)], a.window_of(number))
            yield from self._experts(layer, a.experts) if a.experts else self._mlp(layer)
        if spec.is_last:
            head = weights[head_unit(a)].matrix("table")
            norm = self._norm(weights["norm"].vector("gain"), self.hidden, self._inputs(head), self._logit_rows)
            yield Phase(normalise, norm, self._logit_count)
            yield _product(head, self._inputs(head), self.logits, self._logit_count)

    def _attention(self, layer: MappedFile, cache: NDArray[np.float16], angles: Angles, window: int) -> Phases:
        a = self._a
        keys, values = (Rows(Pointer(half), half[0].size) for half in cache)
        sizes = a.kv_heads, self._group, a.head_dim, window, 1 / math.sqrt(a.score_divisor or a.head_dim)
        buffers = self._queries, keys, values, self._scores, self._mixed, self._attended
        attention = Attention(self._batch, *sizes, self._projected, angles, *buffers)
        yield from self._from_hidden(layer, "attention_norm", "qkv", self._projected)
        if a.qk_norm:
            gains = layer.vector("query_norm"), layer.vector("key_norm")
            norm = HeadNorm(self._projected, a.heads, a.kv_heads, a.head_dim, *gains, float(a.norm_eps))
            yield Phase(normalise_heads, norm, self._rows)
        yield Phase(store_kv, attention, self._head_rows)
        yield Phase(attend, attention, self._head_tiles)
        output = layer.matrix("output")
        yield Phase(encode, Encoding(self._attended, self._inputs(output), output.columns), self._rows)
        yield from self._onto_hidden(layer, "output", "attention_output_norm")

    def _mlp(self, layer: MappedFile) -> Phases:
        yield from self._from_hidden(layer, "mlp_norm", "gate_up", self._gates)
        yield Phase(activate, self._activation(self._inputs(layer.matrix("down")), self._every_row), self._rows)
        yield from self._onto_hidden(layer, "down", "mlp_output_norm")

    def _experts(self, layer: MappedFile, mixture: Experts) -> Phases:
        a, choices = self._a, MAX_STEP_TOKENS * mixture.active
        router, gate_up, down = map(layer.matrix, ("router", "gate_up", "down"))
        inputs, activated = self._inputs(gate_up, is_seated=True), self._inputs(down, is_seated=True)
        chunks_each = np.array([(matrix.panels // mixture.count + 1) // 2 for matrix in (gate_up, down)])
        routing = experts.Routing(
            *(self._rows, mixture.count, mixture.active, mixture.normalised),
            float_rows(MAX_STEP_TOKENS, LANES * (router.panels + 1)),
            *(_integers(choices), Pointer(allocate(np.float32, choices)), _integers(choices)),
            *(_integers(mixture.count), _integers(mixture.count), _integers(mixture.count)),
            *(Pointer(chunks_each), _integers(2)),
        )

        def product(index: int, matrix: Matrix, source: Rows, target: Rows) -> Phase:
            job = experts.ExpertProduct(routing, Product(matrix, source, target, self._rows, False))
            return Phase(experts.multiply_experts, job, routing.chunks + index)

        yield from self._from_hidden(layer, "mlp_norm", "router", routing.scores)
        yield Phase(experts.route, routing, self._rows)
        yield Phase(experts.seat, routing, cell(1))
        yield Phase(experts.dispatch, experts.Dispatch(routing, self._inputs(router), inputs, a.hidden), self._choices)
        yield product(0, gate_up, inputs, self._gates)
        yield Phase(activate, self._activation(activated, routing.seats), self._choices)
        yield product(1, down, activated, self._outputs)
        is_whole = self.spec.ranks == 1
        total = self.hidden if is_whole else self._partial
        yield Phase(experts.combine, experts.Combination(routing, self._outputs, total, a.hidden, is_whole), self._rows)
        yield from [] if is_whole else [AllReduce(total, self.hidden, accumulate=True)]

    def _from_hidden(self, layer: MappedFile, norm: str, matrix: str, target: Rows) -> Phases:
        weights = layer.matrix(matrix)
        inputs = self._inputs(weights)
        yield Phase(normalise, self._norm(layer.vector(norm), self.hidden, inputs, self._every_row), self._rows)
        yield _product(weights, inputs, target, self._rows)
        yield from self._bias(layer, matrix, target)

    def _onto_hidden(self, layer: MappedFile, matrix: str, norm: str) -> Phases:
        weights, is_direct = layer.matrix(matrix), norm not in layer.parts
        target = self.hidden if is_direct else self._outputs
        if self.spec.ranks == 1:
            yield _product(weights, self._inputs(weights), target, self._rows, accumulate=is_direct)
        else:
            yield _product(weights, self._inputs(weights), self._partial, self._rows)
            yield AllReduce(self._partial, target, accumulate=is_direct)
        yield from self._bias(layer, matrix, target)
        if not is_direct:
            yield Phase(
                add_normalised, self._norm(layer.vector(norm), target, self.hidden, self._every_row), self._rows
            )

    def _bias(self, layer: MappedFile, matrix: str, target: Rows) -> Phases:
        if (bias := f"{matrix}_bias") in layer.parts:
            yield Phase(add_bias, Bias(target, layer.parts[bias].rows, layer.vector(bias)), self._rows)

    def _inputs(self, matrix: Matrix, is_seated: bool = False) -> Rows:
        """Where a matrix finds its inputs. Those that take the same kind share the room."""
        kind = matrix.data.element, matrix.columns, is_seated
        if kind not in self._inputs_by_kind:
            count = self._seats if is_seated else MAX_STEP_TOKENS
            self._inputs_by_kind[kind] = input_rows(matrix.data.element, count, matrix.columns)
        return self._inputs_by_kind[kind]

    def _norm(self, gain: Pointer, source: Rows, target: Rows, source_rows: Pointer) -> Norm:
        return Norm(source, source_rows, target, self._a.hidden, gain, float(self._a.norm_eps))

    def _activation(self, target: Rows, rows: Pointer) -> Activation:
        return Activation(self._gates, target, self._a.mlp, rows, *CURVES[self._a.activation])

    def _angles(self, rope: Rope) -> Angles:
        each = frequencies(self.spec.model, rope)
        table = float_rows(MAX_STEP_TOKENS, 2 * len(each))
        return Angles(self._batch.positions, Pointer(each), len(each), float(rope.magnitude), table)

    def prepare_batch(self, spans: Sequence[Span], logit_rows: Sequence[int]) -> None:
        """Describe the next step to the phases. The cache has room for the spans already."""
        positions: list[int] = []
        table_starts: list[int] = []
        page_tables: list[int] = []
        tile_starts: list[int] = []
        for span in (span for span in spans if span.count):
            tile_starts += range(len(positions) * self._group, (len(positions) + span.count) * self._group, QUERY_TILE)
            positions += range(span.start, span.start + span.count)
            table_starts += [len(page_tables)] * span.count
            page_tables += self.cache.pages[span.handle]
        a, batch, rows, tiles = self._a, self._batch, len(positions), len(tile_starts)
        batch.positions.array[:rows] = positions
        batch.table_starts.array[:rows] = table_starts
        batch.page_tables.array[: len(page_tables)] = page_tables
        batch.tile_starts.array[: tiles + 1] = [*tile_starts, rows * self._group]
        self._logit_rows.array[: len(logit_rows)] = logit_rows
        batch.rows[0], batch.tiles[0], self._logit_count[0] = rows, tiles, len(logit_rows)
        self._head_rows[0], self._head_tiles[0] = a.kv_heads * rows, a.kv_heads * tiles
        self._choices[0] = rows * a.experts.active if a.experts else 0


def _product(weights: Matrix, inputs: Rows, outputs: Rows, rows: Pointer, accumulate: bool = False) -> Phase:
    return Phase(multiply, Product(weights, inputs, outputs, rows, accumulate), cell((weights.panels + 1) // 2))
