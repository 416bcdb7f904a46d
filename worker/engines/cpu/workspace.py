"""What the blocks of a forward pass share: buffers, and the phases that nearly all of them have."""

from collections.abc import Iterator, Mapping

import numpy as np

from shardctl.shared.models.blocks import Activation
from shardctl.shared.models.bounded_state import pages_for
from shardctl.shared.models.rope import Rope
from shardctl.shared.models.spec import ShardSpec
from shardctl.worker.engines.common.rope import frequencies
from shardctl.worker.engines.cpu.adapter import LowRankPanels
from shardctl.worker.engines.cpu.batch import StepBatch
from shardctl.worker.engines.cpu.formats import PanelMatrix, Rows, float_rows, input_kind, input_rows, whole_vectors
from shardctl.worker.engines.cpu.jobs import Pointer, scalar
from shardctl.worker.engines.cpu.kernels.activations import ACTIVATION_COEFFICIENTS, ActivationJob, activate
from shardctl.worker.engines.cpu.kernels.attention import PAGE_TOKENS, QUERY_TILE
from shardctl.worker.engines.cpu.kernels.low_rank import ThinProductJob, multiply_thin
from shardctl.worker.engines.cpu.kernels.norms import HeadNormJob, NormJob, normalise, normalise_heads
from shardctl.worker.engines.cpu.kernels.products import ProductJob, multiply, one_group
from shardctl.worker.engines.cpu.kernels.rope import RopeTable, tabulate
from shardctl.worker.engines.cpu.kernels.rowwise import BiasJob, EncodeJob, add_bias, encode
from shardctl.worker.engines.cpu.ranks import AllReduce
from shardctl.worker.engines.cpu.simd.intrinsics import LANES
from shardctl.worker.engines.cpu.simd.layouts import is_quantised
from shardctl.worker.engines.cpu.simd.target import TILE_HEIGHT
from shardctl.worker.engines.cpu.thread_pool import Phase
from shardctl.worker.engines.cpu.weights import MappedWeights

Phases = Iterator[Phase | AllReduce]


class Workspace:
    """The buffers in which a shard's phases hand their rows on. Layers that ask for the same one share it."""

    def __init__(self, spec: ShardSpec, threads: int) -> None:
        self.spec = spec
        self.threads = threads
        # A product writes whole tiles of rows.
        self.max_rows = -(-spec.limits.step_tokens // TILE_HEIGHT) * TILE_HEIGHT
        self.width = spec.model.architecture.hidden
        self.epsilon = float(spec.model.architecture.norm_eps)
        self.batch = StepBatch(spec)
        self.hidden = float_rows(self.max_rows, self.width)
        self._buffers: dict[tuple[str, int, int], Rows] = {}
        self._rope_tables: dict[tuple[Rope, int], RopeTable] = {}

    def floats(self, name: str, width: int, rows: int | None = None) -> Rows:
        """A float32 buffer, with a row for each token unless told. What no phase writes stays zero."""
        key = name, rows or self.max_rows, width
        if key not in self._buffers:
            self._buffers[key] = float_rows(rows or self.max_rows, whole_vectors(width))
        return self._buffers[key]

    def inputs(self, matrix: PanelMatrix, rows: int | None = None) -> Rows:
        """The buffer in which a matrix finds its inputs. Matrices that take the same form and width share it."""
        key = input_kind(matrix.data.element), rows or self.max_rows, matrix.columns
        if key not in self._buffers:
            self._buffers[key] = input_rows(*key)
        return self._buffers[key]

    def scores(self) -> Rows:
        """Scratch for attention: for each thread, a tile of queries against the whole context."""
        width = pages_for(self.spec.model.context) * PAGE_TOKENS + LANES
        return self.floats("scores", width, self.threads * QUERY_TILE)

    def rope_table(self, rope: Rope, head_dim: int) -> tuple[RopeTable, list[Phase]]:
        """With the phase that fills it, for the first layer that has this rope."""
        if table := self._rope_tables.get((rope, head_dim)):
            return table, []
        radians = frequencies(rope, head_dim, self.spec.model.context)
        table = self._rope_tables[rope, head_dim] = RopeTable(
            positions=self.batch.rope_positions,
            axes=Pointer(np.array(rope.axes(head_dim), np.int64)),
            frequencies=Pointer(radians),
            pairs=len(radians),
            magnitude=float(rope.magnitude),
            interleaved=rope.interleaved,
            table=float_rows(self.max_rows, 2 * len(radians)),
        )
        return table, [Phase(tabulate, table, self.batch.rows)]

    def norm(self, gain: Pointer, source: Rows, target: Rows) -> NormJob:
        return NormJob(source, self.batch.every_row, target, self.width, gain, self.epsilon)

    def normalise_heads(self, rows: Rows, heads: int, size: int, gain: Pointer, epsilon: float | None = None) -> Phase:
        job = HeadNormJob(rows, heads, size, gain, self.epsilon if epsilon is None else epsilon)
        return Phase(normalise_heads, job, self.batch.rows)

    def encode(self, source: Rows, weights: MappedWeights, name: str) -> Phases:
        """Make float32 rows the inputs of a matrix."""
        for inputs in self._all_inputs(weights, name):
            yield Phase(encode, EncodeJob(source, inputs, weights.matrix(name).columns), self.batch.rows)

    def activate(self, activation: Activation, gates: Rows, weights: MappedWeights, name: str) -> Phases:
        """Make gated values the inputs of a matrix. `gates` holds the gates, and then the values."""
        linear, cubic = ACTIVATION_COEFFICIENTS[activation]
        for inputs in self._all_inputs(weights, name):
            job = ActivationJob(gates, inputs, weights.matrix(name).columns, self.batch.every_row, linear, cubic)
            yield Phase(activate, job, self.batch.rows)

    def project_in(self, weights: MappedWeights, gain: Pointer | None, targets: Mapping[str, Rows]) -> Phases:
        """A block's first products, by their weights' names: of the hidden state, normalised if there is a gain."""
        filled: list[Rows] = []
        for name, target in targets.items():
            for inputs in self._all_inputs(weights, name):
                if any(inputs is other for other in filled):
                    continue
                filled.append(inputs)
                if gain:
                    yield Phase(normalise, self.norm(gain, self.hidden, inputs), self.batch.rows)
                else:
                    yield Phase(encode, EncodeJob(self.hidden, inputs, self.width), self.batch.rows)
            yield from self.project(weights, name, target)

    def project(self, weights: MappedWeights, name: str, target: Rows) -> Phases:
        """The product of a matrix whose inputs are in place, and its bias."""
        yield from self.multiply(weights, name, target)
        yield from self.bias(weights, name, target)

    def project_out(self, weights: MappedWeights, name: str, outputs: Rows) -> Phases:
        """A block's last product. If `outputs` is the hidden state it is added to that, and otherwise stored."""
        target = self.own_share_of(outputs)
        yield from self.multiply(weights, name, target, accumulate=target is self.hidden)
        yield from self.add_up_ranks(target, outputs)
        yield from self.bias(weights, name, outputs)

    def multiply(self, weights: MappedWeights, name: str, target: Rows, accumulate: bool = False) -> Phases:
        """A matrix and its adapter, times the inputs that are in place. Each part overwrites the last's padding."""
        for column, matrix in weights.matrices(name).items():
            yield product(matrix, self.inputs(matrix), target.from_column(column), self.batch.rows, accumulate)
        if name in weights.low_rank:
            yield from self.add_low_rank(weights.low_rank[name], self._float_inputs(weights, name), target)

    def add_low_rank(self, low_rank: LowRankPanels, inputs: Rows, target: Rows) -> Phases:
        """Add an adapter's product with float32 rows. If each head has a matrix, each has `max_rows` of the rows."""
        down, up = low_rank
        heads = down.panels // down.head_panels
        narrow = self.floats("low rank", down.head_panels * LANES, heads * self.max_rows)
        rows = self.batch.rows
        into_rank = ThinProductJob(down, inputs, narrow, rows, self.max_rows, accumulate=False)
        out_of_rank = ThinProductJob(up, narrow, target, rows, self.max_rows, accumulate=True)
        yield Phase(multiply_thin, into_rank, self.batch.row_tiles_times(down.chunks))
        yield Phase(multiply_thin, out_of_rank, self.batch.row_tiles_times(up.chunks))

    def _all_inputs(self, weights: MappedWeights, name: str) -> list[Rows]:
        """The buffers that a matrix and its adapter read."""
        matrices = weights.matrices(name).values()
        buffers = [self.inputs(matrix) for matrix in matrices]
        if name in weights.low_rank and all(is_quantised(matrix.data.element) for matrix in matrices):
            buffers.append(self._float_inputs(weights, name))
        return buffers

    def _float_inputs(self, weights: MappedWeights, name: str) -> Rows:
        """An adapter reads the inputs of its matrix, unless those are rounded to 8 bits."""
        matrices = list(weights.matrices(name).values())
        floats = (self.inputs(matrix) for matrix in matrices if not is_quantised(matrix.data.element))
        return next(floats, None) or self.floats("float32", matrices[0].columns)

    def own_share_of(self, outputs: Rows) -> Rows:
        """Where a block leaves its result. With tensor parallelism that is only this rank's term of a sum."""
        return outputs if self.spec.ranks == 1 else self.floats("partial sum", self.width)

    def add_up_ranks(self, own_share: Rows, outputs: Rows) -> Phases:
        if self.spec.ranks > 1:
            yield AllReduce(own_share, outputs, accumulate=outputs is self.hidden)

    def bias(self, weights: MappedWeights, matrix: str, target: Rows) -> Phases:
        name = f"{matrix}_bias"
        if name in weights.group:
            yield Phase(add_bias, BiasJob(target, weights.group[name].rows, weights.vector(name)), self.batch.rows)


def product(weights: PanelMatrix, inputs: Rows, outputs: Rows, rows: Pointer, accumulate: bool = False) -> Phase:
    job = ProductJob(weights, inputs, outputs, one_group(rows), accumulate)
    return Phase(multiply, job, scalar((weights.panels + 1) // 2))


def constants(value: float, count: int) -> Pointer:
    """Stands in for a vector that a model does not have."""
    return Pointer(np.full(whole_vectors(count), value, np.float32))
