"""The forward pass, as the list of phases that makes one step."""

from collections.abc import Iterator, Mapping
from typing import assert_never

import numpy as np

from shardctl.shared.models.blocks import Attention, Experts, Mlp
from shardctl.shared.models.layers import Layer
from shardctl.shared.models.rope import Rope
from shardctl.shared.models.spec import ShardSpec
from shardctl.worker.engines.common.page_table import pages_for
from shardctl.worker.engines.common.rope import frequencies
from shardctl.worker.engines.cpu.batch import StepBatch
from shardctl.worker.engines.cpu.formats import PanelMatrix, Rows, float_rows, input_rows, panel_count
from shardctl.worker.engines.cpu.jobs import Pointer, allocate, integers, scalar
from shardctl.worker.engines.cpu.kernels import experts
from shardctl.worker.engines.cpu.kernels.attention import PAGE_TOKENS, QUERY_TILE, AttentionJob, attend, store_kv
from shardctl.worker.engines.cpu.kernels.norms import HeadNormJob, NormJob, add_normalised, normalise, normalise_heads
from shardctl.worker.engines.cpu.kernels.packing import EmbedJob, embed
from shardctl.worker.engines.cpu.kernels.products import ProductJob, multiply
from shardctl.worker.engines.cpu.kernels.rope import RopeTable, tabulate
from shardctl.worker.engines.cpu.kernels.rowwise import (
    ACTIVATION_COEFFICIENTS,
    ActivationJob,
    BiasJob,
    EncodeJob,
    ResidualJob,
    activate,
    add_bias,
    add_scaled,
    encode,
)
from shardctl.worker.engines.cpu.kv_cache import PagedCache
from shardctl.worker.engines.cpu.ranks import AllReduce
from shardctl.worker.engines.cpu.simd.intrinsics import LANES
from shardctl.worker.engines.cpu.simd.target import TILE_HEIGHT
from shardctl.worker.engines.cpu.thread_pool import Phase
from shardctl.worker.engines.cpu.weights import MappedWeights
from shardctl.worker.weights.layout import head_group

Phases = Iterator[Phase | AllReduce]


class CpuModel:
    """A shard's forward pass, and the buffers in which its phases hand their rows on.

    `phases` runs once, when the shard is loaded. A step then only fills `batch` and runs them in compiled code.
    """

    def __init__(self, spec: ShardSpec, threads: int) -> None:
        self.spec = spec
        self._architecture = spec.model.architecture
        self._threads = threads
        self._max_rows = spec.limits.step_tokens
        self.cache = PagedCache(spec)
        self.batch = StepBatch(spec)
        self.hidden = float_rows(self._max_rows, self._architecture.hidden)
        logit_rows = spec.limits.sampled_rows if spec.is_last else 0
        self.logits = float_rows(logit_rows, LANES * panel_count(len(spec.vocabulary)))
        self._buffers: dict[tuple[str, int, int], Rows] = {}
        self._rope_tables: dict[tuple[Rope, int], RopeTable] = {}

    def phases(self, weights: Mapping[str, MappedWeights]) -> Phases:
        if self.spec.is_first:
            yield from self._embedding(weights["embedding"].matrix("table"))
        for index, layer in self.spec.layers.items():
            yield from self._layer(index, layer, weights[f"layer-{index}"])
        if self.spec.is_last:
            head = weights[head_group(self._architecture)].matrix("table")
            yield from self._head(weights["norm"].vector("gain"), head)

    def _embedding(self, table: PanelMatrix) -> Phases:
        scale = float(self._architecture.embedding_scale)
        yield Phase(embed, EmbedJob(table, self.batch.tokens, self.hidden, scale), self.batch.rows)
        if self.spec.ranks > 1:
            yield AllReduce(self.hidden, self.hidden, accumulate=False)

    def _head(self, gain: Pointer, head: PanelMatrix) -> Phases:
        batch = self.batch
        inputs = self._inputs(head)
        yield Phase(normalise, self._norm(gain, self.hidden, inputs, batch.logit_rows), batch.logit_count)
        yield _product(head, inputs, self.logits, batch.logit_count)

    def _layer(self, index: int, layer: Layer, weights: MappedWeights) -> Phases:
        """Each block adds its output to the hidden state, unless that has to be normalised or scaled first."""
        is_direct = not layer.output_norms and layer.residual_scale == 1
        outputs = self.hidden if is_direct else self._floats("outputs", self._architecture.hidden)
        for half, block in (("mixer", layer.mixer), ("feed_forward", layer.feed_forward)):
            gain = weights.vector(f"{half}_norm")
            match block:
                case Attention():
                    yield from self._attention(block, weights, gain, outputs, index)
                case Mlp():
                    yield from self._mlp(block, weights, gain, outputs)
                case Experts():
                    yield from self._experts(block, weights, gain, outputs)
                case _:
                    assert_never(block)
            if not is_direct:
                output_gain = weights.vector(f"{half}_output_norm") if layer.output_norms else None
                yield from self._add_residual(outputs, output_gain, layer.residual_scale)

    def _add_residual(self, outputs: Rows, gain: Pointer | None, scale: float) -> Phases:
        batch = self.batch
        if gain and scale == 1:
            yield Phase(add_normalised, self._norm(gain, outputs, self.hidden, batch.every_row), batch.rows)
            return
        if gain:
            yield Phase(normalise, self._norm(gain, outputs, outputs, batch.every_row), batch.rows)
        yield Phase(add_scaled, ResidualJob(outputs, self.hidden, self._architecture.hidden, float(scale)), batch.rows)

    def _attention(self, block: Attention, weights: MappedWeights, gain: Pointer, outputs: Rows, layer: int) -> Phases:
        batch = self.batch
        tiling = self.batch.tiling(block)
        projected = self._floats("qkv", (block.heads + 2 * block.kv_heads) * block.head_dim)
        attended = self._floats("attended", block.heads * block.head_dim)
        yield from self._tabulate_rope(block)
        yield from self._project_in(weights, "qkv", gain, projected)
        if block.qk_norm:
            norm = HeadNormJob(
                projected=projected,
                heads=block.heads,
                kv_heads=block.kv_heads,
                head_dim=block.head_dim,
                query_gain=weights.vector("query_norm"),
                key_gain=weights.vector("key_norm"),
                epsilon=float(self._architecture.norm_eps),
            )
            yield Phase(normalise_heads, norm, batch.rows)
        keys, values = (Rows(Pointer(half), half[0].size) for half in self.cache.memory[layer])
        tile_rows = self._threads * QUERY_TILE
        job = AttentionJob(
            batch=tiling.tables,
            kv_heads=block.kv_heads,
            group=block.group,
            head_dim=block.head_dim,
            window=block.window or self._architecture.max_context,
            scale=float(block.scale),
            projected=projected,
            rope_table=self._rope_tables[block.rope, block.head_dim],
            queries=self._floats(
                "queries", (self._max_rows * block.group + QUERY_TILE) * block.head_dim, block.kv_heads
            ),
            keys=keys,
            values=values,
            scores=self._floats("scores", pages_for(self.spec.model.context) * PAGE_TOKENS + LANES, tile_rows),
            mixed=self._floats("mixed", block.head_dim, tile_rows),
            target=attended,
        )
        yield Phase(store_kv, job, batch.rows_times(block.kv_heads))
        yield Phase(attend, job, tiling.chunks)
        output = weights.matrix("output")
        yield Phase(encode, EncodeJob(attended, self._inputs(output), output.columns), batch.rows)
        yield from self._project_out(weights, "output", outputs)

    def _tabulate_rope(self, block: Attention) -> Phases:
        """Only for the first layer that has this rope."""
        if (block.rope, block.head_dim) in self._rope_tables:
            return
        radians = frequencies(block.rope, block.head_dim, self.spec.model.context)
        rope_table = RopeTable(
            positions=self.batch.positions,
            frequencies=Pointer(radians),
            pairs=len(radians),
            magnitude=float(block.rope.magnitude),
            table=float_rows(self._max_rows, 2 * len(radians)),
        )
        self._rope_tables[block.rope, block.head_dim] = rope_table
        yield Phase(tabulate, rope_table, self.batch.rows)

    def _mlp(self, block: Mlp, weights: MappedWeights, gain: Pointer, outputs: Rows) -> Phases:
        gates = self._floats("gates", 2 * block.width)
        activated = self._inputs(weights.matrix("down"))
        yield from self._project_in(weights, "gate_up", gain, gates)
        yield Phase(activate, _activation(block, gates, activated, self.batch.every_row), self.batch.rows)
        yield from self._project_out(weights, "down", outputs)

    def _experts(self, block: Experts, weights: MappedWeights, gain: Pointer, outputs: Rows) -> Phases:
        """Between dispatching and combining, the buffers have a row for each choice of each token: its slot."""
        hidden = self._architecture.hidden
        rows = self.batch.rows
        choices = self.batch.rows_times(block.active)
        router, gate_up, down = map(weights.matrix, ("router", "gate_up", "down"))
        slots = self._max_rows * block.active + block.count * TILE_HEIGHT
        dispatched = self._inputs(gate_up, slots)
        gates = self._floats("gates", 2 * block.width, slots)
        activated = self._inputs(down, slots)
        results = self._floats("expert outputs", hidden, slots)
        routing = self._routing(block, router, gate_up, down)

        def product(number: int, matrix: PanelMatrix, source: Rows, target: Rows) -> Phase:
            job = experts.ExpertProductJob(routing, ProductJob(matrix, source, target, rows, accumulate=False))
            return Phase(experts.multiply_experts, job, routing.chunks + number)

        yield from self._project_in(weights, "router", gain, routing.scores)
        yield Phase(experts.route, routing, rows)
        yield Phase(experts.assign_slots, routing, scalar(1))
        yield Phase(experts.dispatch, experts.DispatchJob(routing, self._inputs(router), dispatched, hidden), choices)
        yield product(0, gate_up, dispatched, gates)
        yield Phase(activate, _activation(block, gates, activated, routing.slots), choices)
        yield product(1, down, activated, results)
        target = self._own_share_of(outputs)
        combination = experts.CombineJob(routing, results, target, hidden, accumulate=target is self.hidden)
        yield Phase(experts.combine, combination, rows)
        yield from self._add_up_ranks(target, outputs)

    def _routing(self, block: Experts, router: PanelMatrix, *products: PanelMatrix) -> experts.ExpertRouting:
        choices = self._max_rows * block.active
        return experts.ExpertRouting(
            rows=self.batch.rows,
            experts=block.count,
            active=block.active,
            is_normalised=block.normalised,
            scores=self._floats("router scores", LANES * (router.panels + 1)),
            chosen=integers(choices),
            weights=Pointer(allocate(np.float32, choices)),
            slots=integers(choices),
            first_slots=integers(block.count),
            slots_taken=integers(block.count),
            busy=integers(block.count),
            chunks_each=Pointer(np.array([(matrix.panels // block.count + 1) // 2 for matrix in products])),
            chunks=integers(len(products)),
        )

    def _project_in(self, weights: MappedWeights, name: str, gain: Pointer, target: Rows) -> Phases:
        """A block's first product: of the normalised hidden state."""
        matrix = weights.matrix(name)
        inputs = self._inputs(matrix)
        yield Phase(normalise, self._norm(gain, self.hidden, inputs, self.batch.every_row), self.batch.rows)
        yield _product(matrix, inputs, target, self.batch.rows)
        yield from self._bias(weights, name, target)

    def _project_out(self, weights: MappedWeights, name: str, outputs: Rows) -> Phases:
        """A block's last product. If `outputs` is the hidden state it is added to that, and otherwise stored."""
        matrix = weights.matrix(name)
        target = self._own_share_of(outputs)
        yield _product(matrix, self._inputs(matrix), target, self.batch.rows, accumulate=target is self.hidden)
        yield from self._add_up_ranks(target, outputs)
        yield from self._bias(weights, name, outputs)

    def _own_share_of(self, outputs: Rows) -> Rows:
        """Where a block leaves its result. With tensor parallelism that is only this rank's term of a sum."""
        return outputs if self.spec.ranks == 1 else self._floats("partial sum", self._architecture.hidden)

    def _add_up_ranks(self, own_share: Rows, outputs: Rows) -> Phases:
        if self.spec.ranks > 1:
            yield AllReduce(own_share, outputs, accumulate=outputs is self.hidden)

    def _bias(self, weights: MappedWeights, matrix: str, target: Rows) -> Phases:
        name = f"{matrix}_bias"
        if name in weights.group:
            yield Phase(add_bias, BiasJob(target, weights.group[name].rows, weights.vector(name)), self.batch.rows)

    def _norm(self, gain: Pointer, source: Rows, target: Rows, source_rows: Pointer) -> NormJob:
        architecture = self._architecture
        return NormJob(source, source_rows, target, architecture.hidden, gain, float(architecture.norm_eps))

    def _floats(self, name: str, width: int, rows: int | None = None) -> Rows:
        """A float32 buffer, with a row for each token unless told. Layers that ask for the same one share it."""
        key = name, rows or self._max_rows, width
        if key not in self._buffers:
            self._buffers[key] = float_rows(rows or self._max_rows, width)
        return self._buffers[key]

    def _inputs(self, matrix: PanelMatrix, rows: int | None = None) -> Rows:
        """The buffer in which a matrix finds its inputs. Matrices of the same format and width share it."""
        key = matrix.data.element, rows or self._max_rows, matrix.columns
        if key not in self._buffers:
            self._buffers[key] = input_rows(*key)
        return self._buffers[key]


def _activation(block: Mlp | Experts, gates: Rows, target: Rows, rows: Pointer) -> ActivationJob:
    linear, cubic = ACTIVATION_COEFFICIENTS[block.activation]
    return ActivationJob(source=gates, target=target, width=block.width, rows=rows, linear=linear, cubic=cubic)


def _product(weights: PanelMatrix, inputs: Rows, outputs: Rows, rows: Pointer, accumulate: bool = False) -> Phase:
    return Phase(multiply, ProductJob(weights, inputs, outputs, rows, accumulate), scalar((weights.panels + 1) // 2))
