"""The buffers of an encoder, and the phases that its layers are made of."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import numpy as np

from shardctl.worker.engines.cpu.encoder import attention, layer_norm, linear
from shardctl.worker.engines.cpu.formats import Rows, float_rows, input_kind, input_rows, whole_groups, whole_vectors
from shardctl.worker.engines.cpu.jobs import Pointer, allocate, integers, scalar
from shardctl.worker.engines.cpu.kernels.rowwise import EncodeJob, encode
from shardctl.worker.engines.cpu.simd.intrinsics import LANES
from shardctl.worker.engines.cpu.simd.layouts import is_quantised
from shardctl.worker.engines.cpu.thread_pool import Phase
from shardctl.worker.engines.cpu.weights import MappedWeights


class EncoderWorkspace:
    """The buffers for up to `max_rows` rows, and the phases that work on all of them.

    Phases are listed once. Before each run, `prepare` says how many rows there are. Every buffer is float32, and may
    have any width. Rows that come in another number, such as pooled ones, need a workspace of their own.
    """

    def __init__(self, max_rows: int, threads: int) -> None:
        self.max_rows = max_rows
        self.rows = scalar()  # their number, which is also the number of chunks of a phase that has one for each
        self._threads = threads
        self._held_rows = max_rows + attention.LINE  # kernels run on past the last row
        self._buffers: dict[tuple[str, int], Rows] = {}
        self._block_counts: dict[tuple[int, int], Pointer] = {}  # by rows in a block, and chunks for each
        self._run_counts: dict[int, Pointer] = {}  # by chunks for each run of queries
        self._runs = attention.QueryRuns(scalar(), integers(max_rows), integers(max_rows), integers(max_rows))

    def prepare(self, lengths: Sequence[int]) -> None:
        """Describe the next run, by the lengths of its segments. A row sees only those of its own segment."""
        rows = sum(lengths)
        if rows > self.max_rows:
            raise ValueError(f"The encoder has room for {self.max_rows} rows, not {rows}.")
        self.rows[0] = rows
        for (block_rows, factor), count in self._block_counts.items():
            count[0] = factor * -(-rows // block_rows)
        runs = 0
        for start, end in pairwise([0, *accumulate(lengths)]):
            for row in range(start, end, attention.CHUNK_QUERIES):
                self._runs.first_rows[runs] = row
                self._runs.segment_starts[runs] = start
                self._runs.segment_ends[runs] = end
                runs += 1
        self._runs.total[0] = runs
        for factor, count in self._run_counts.items():
            count[0] = factor * runs

    def floats(self, name: str, width: int) -> Rows:
        """A buffer, which all who give the same name and width share. Its `data.array` has zeros after `width`."""
        if (name, width) not in self._buffers:
            # An odd number of cache lines, so that the rows of a tile do not compete for one set of the cache.
            self._buffers[name, width] = float_rows(self._held_rows, whole_groups(width) + LANES)
        return self._buffers[name, width]

    def layer_norm(self, weights: MappedWeights, name: str, epsilon: float, source: Rows, target: Rows) -> Phase:
        """With the gain `name` and, if there is one, the bias `name_bias`."""
        width = weights.group[name].rows
        bias = _bias(weights, name)
        job = layer_norm.LayerNormJob(source, target, self.rows, width, weights.vector(name), bias, float(epsilon))
        return Phase(layer_norm.layer_norm, job, self._chunks(layer_norm.CHUNK_ROWS))

    def linear(
        self,
        weights: MappedWeights,
        name: str,
        source: Rows,
        target: Rows,
        activation: linear.Activation = "identity",
        accumulate: bool = False,
    ) -> Iterator[Phase]:
        """The matrix `name` and any `name_bias`, then an activation; or, with `accumulate`, added to the target."""
        bias = _bias(weights, name)
        for column, matrix in weights.matrices(name).items():
            inputs = source
            input_block = linear.BLOCK_COLUMNS
            if is_quantised(matrix.data.element):
                inputs = self._quantised(matrix.data.element, matrix.columns)
                input_block = inputs.stride * linear.BLOCK_COLUMNS // matrix.columns
                yield Phase(encode, EncodeJob(source, inputs, matrix.columns), self.rows)
            job = linear.LinearJob(
                weights=matrix,
                bias=bias + column,
                inputs=inputs,
                input_block=input_block,
                outputs=target.from_column(column),
                rows=self.rows,
                accumulate=accumulate,
                activation=linear.ACTIVATION_CODES[activation],
                widened=self._scratch("widened", self._threads, linear.WIDENED_FLOATS).data,
            )
            yield Phase(linear.linear, job, self._chunks(linear.BLOCK_ROWS, -(-matrix.panels // linear.BLOCK_PANELS)))

    def attend(self, projected: Rows, heads: int, head_dim: int, scale: float, target: Rows) -> Iterator[Phase]:
        """A row of `projected` holds the queries of all heads, then their keys, and then their values."""
        padded_dim = whole_vectors(head_dim)
        job = attention.EncoderAttentionJob(
            runs=self._runs,
            heads=heads,
            head_dim=head_dim,
            padded_dim=padded_dim,
            scale=float(scale),
            projected=projected,
            keys=self._scratch("keys", heads, self._held_rows * padded_dim),
            values=self._scratch("values", heads, self._held_rows * padded_dim),
            scratch=self._scratch("scores", self._threads, attention.scratch_floats(padded_dim)),
            target=target,
        )
        yield Phase(attention.group_by_head, job, self._runs.total)
        yield Phase(attention.attend, job, self._run_counts.setdefault(heads, scalar()))

    def _chunks(self, block_rows: int, factor: int = 1) -> Pointer:
        """The number of chunks of a phase that has `factor` for each block of so many rows."""
        return self._block_counts.setdefault((block_rows, factor), scalar())

    def _scratch(self, name: str, count: int, width: int) -> Rows:
        key = f"{count} rows of {name}", width
        if key not in self._buffers:
            self._buffers[key] = float_rows(count, width)
        return self._buffers[key]

    def _quantised(self, element: str, width: int) -> Rows:
        key = f"inputs of {input_kind(element)}", width
        if key not in self._buffers:
            self._buffers[key] = input_rows(element, self._held_rows, width)
        return self._buffers[key]


def _bias(weights: MappedWeights, name: str) -> Pointer:
    if f"{name}_bias" in weights.group:
        return weights.vector(f"{name}_bias")
    return Pointer(allocate(np.float32, weights.group[name].rows + LANES))
