"""Products for blocks of a few rows, where reading the weights takes the time.

A team of neighbouring lanes walks along a few rows of the matrix, with a run for each lane. Quantised weights meet
inputs that are rounded to bytes, on a device with integer dot products. Otherwise all is done in floats.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from shardctl.worker.engines.tinygrad import language as k
from shardctl.worker.engines.tinygrad.kernels.products.inputs import Bytes, FloatRows
from shardctl.worker.engines.tinygrad.kernels.products.layouts import QUANTISED_RUN, Layout
from shardctl.worker.engines.tinygrad.kernels.products.product import (
    ENOUGH_GROUPS,
    Prefetch,
    Product,
    begin_groups,
    capped,
    input_row,
    likely_groups,
)
from shardctl.worker.engines.tinygrad.kernels.products.rows import RowBlock, Rows
from shardctl.worker.engines.tinygrad.kernels.products.runs import QuantisedRun, Run
from shardctl.worker.engines.tinygrad.language import Array, Value

MOST_ROWS = 8  # in a block
_ROWS_TOGETHER = 4  # with no branch between them, so that their inputs are loaded together
_THREADS = 256
_LEAST_THREADS = 64
_LEAST_TEAM = 8  # lanes, which read a whole line of the cache
_RUNS_IN_FLIGHT = 4  # for each thread
_SHARED_WORDS = 11_000  # 44 of the 48 kB that a group may have
_AMPLE_GROUPS = 6 * ENOUGH_GROUPS


@dataclass(frozen=True)
class _Plan:
    """How the work is divided."""

    threads: int
    team: int  # lanes
    reads: int  # rows of weights for each team
    turns: int  # runs that a lane takes from each of them in one step
    steps: int
    is_integer: bool

    @property
    def runs(self) -> int:
        """That a team covers. Those beyond the end of a row meet inputs of 0."""
        return self.steps * self.turns * self.team


def is_integer(layout: Layout, features: k.Features) -> bool:
    return layout.has_integer_product and features.has_integer_dot


def launch(products: Sequence[Product], source: FloatRows, rows: Rows) -> None:
    """The matrices must agree in the length of their runs, and in `is_integer`."""
    features = k.features_of(source.values.device)
    plan = _plan(products, rows, features)
    # Every group rounds the inputs for itself, where that costs less than one more launch.
    fits = sum(map(math.prod, Bytes.shapes(rows.size, plan.runs))) <= _SHARED_WORDS
    is_cheap = rows.size == 1 or (rows.blocks == 1 and not source.gain)
    is_inside = features.has_threads and fits and is_cheap
    _stream(products, source, Bytes.of(source, plan.runs) if plan.is_integer and not is_inside else None, rows, plan)


def _plan(products: Sequence[Product], rows: Rows, features: k.Features) -> _Plan:
    matrix = products[0].terms[0].matrix
    integer = is_integer(matrix.layout, features)
    if not features.has_threads:
        return _Plan(threads=1, team=1, reads=len(products[0].terms), turns=1, steps=matrix.runs, is_integer=integer)
    # More reads make more of each input that is loaded. A quantised run takes too many registers as floats.
    is_quantised = matrix.layout.run_columns == QUANTISED_RUN
    reads = 2 if is_quantised and (rows.size == 1 or not integer) else 4
    if likely_groups(products, rows, _THREADS // 32 * reads) < ENOUGH_GROUPS * (2 if rows.size == 1 else 1):
        reads = 2

    def groups(threads: int, team: int) -> int:
        return likely_groups(products, rows, threads // team * reads)

    threads, team = _THREADS, 32
    while team > _LEAST_TEAM and (-matrix.runs % team > matrix.runs / 4 or groups(threads, team // 2) >= _AMPLE_GROUPS):
        team //= 2
    while threads > _LEAST_THREADS and groups(threads, team) < ENOUGH_GROUPS:
        threads //= 2
    in_flight = _RUNS_IN_FLIGHT * (1 if is_quantised or rows.size > 1 else 2)
    all_turns = -(-matrix.runs // team)
    steps = -(-all_turns // (in_flight // reads))
    return _Plan(threads, team, reads, turns=-(-all_turns // steps), steps=steps, is_integer=integer)


@k.kernel
def _stream(products: Sequence[Product], source: FloatRows, rounded: Bytes | None, rows: Rows, plan: _Plan) -> None:
    outputs = plan.reads // len(products[0].terms)  # of a team
    shared = Bytes.shared(rows.size, plan.runs) if plan.is_integer and not rounded else None
    for product, block, first in begin_groups(products, rows, plan.threads, plan.threads // plan.team * outputs):
        team = _Team(product, block, first + k.thread() // plan.team * outputs, rows.size, plan)
        team.compute(source, shared or rounded, is_shared=shared is not None)


class _Team:
    """A thread's part in the sums of its team, for every row of a block."""

    def __init__(self, product: Product, block: RowBlock, first_output: Value, size: int, plan: _Plan) -> None:
        self._product = product
        self._block = block
        self._first_output = first_output
        self._size = size
        self._plan = plan
        self._member = k.thread() % plan.team
        self._outputs = plan.reads // len(product.terms)
        self._reads = [
            (term.matrix, product.matrix_row(block, first_output + output))
            for term in product.terms
            for output in range(self._outputs)
        ]
        self._totals = k.registers(k.FLOAT, size, plan.reads, fill=0.0)
        self._squares = k.registers(k.FLOAT, size, fill=0.0)

    def compute(self, source: FloatRows, rounded: Bytes | None, is_shared: bool) -> None:
        plan = self._plan
        weights = Prefetch(self._fetch, plan.steps)  # first, so that they arrive while the inputs are rounded
        if rounded and is_shared:
            for place in k.loop(self._block.used if self._size > 1 else 1):
                rounded.fill(place, source, self._input_row(source, place))
            k.barrier()
        input_rows = k.registers(k.INT, self._size)
        for place in k.loop(self._size, unroll=self._size):
            last = self._block.used - 1
            input_rows[place] = k.minimum(place, last) if is_shared else self._input_row(source, place)

        for step in k.loop(plan.steps, unroll=1):
            words = iter(weights.words())
            weights.advance(step)
            for run in self._runs(step):
                runs = [matrix.unpack(words, row, capped(run, plan.runs, matrix.runs)) for matrix, row in self._reads]
                if rounded:
                    self._add_integers(runs, rounded, input_rows, run)
                else:
                    self._add_floats(runs, source, input_rows, run)

        for place in self._places():
            factor: k.Number = 1
            if source.gain and rounded:
                factor = rounded.factors[input_rows[place]]
            elif source.gain:
                factor = source.factor(k.warp_sum(self._squares[place], plan.team))
            self._finish(place, factor)

    def _runs(self, step: Value) -> list[Value]:
        plan = self._plan
        return [(step * plan.turns + turn) * plan.team + self._member for turn in range(plan.turns)]

    def _fetch(self, step: Value) -> list[Value]:
        return [
            word
            for run in self._runs(step)
            for matrix, row in self._reads
            for word in matrix.fetch(row, capped(run, self._plan.runs, matrix.runs))
        ]

    def _add_integers(self, runs: list[Run], rounded: Bytes, input_rows: Array, run: Value) -> None:
        for place in self._places():
            inputs = rounded.read(input_rows[place], run)
            for read, weights in enumerate(runs):
                assert isinstance(weights, QuantisedRun)
                self._totals[place, read] += weights.dot(*inputs)

    def _add_floats(self, runs: list[Run], source: FloatRows, input_rows: Array, run: Value) -> None:
        unpacked = [each.floats() for each in runs]
        count = len(unpacked[0])
        for place in self._places():
            inputs, squares = source.read(input_rows[place], run * count, count, self._plan.runs * count)
            if source.gain:
                self._squares[place] += squares
            for read, weights in enumerate(unpacked):
                self._totals[place, read] += k.total_of(x * weight for x, weight in zip(inputs, weights, strict=True))

    def _finish(self, place: Value, factor: k.Number) -> None:
        """Each of the team's first lanes stores one output."""
        sums = [k.warp_sum(self._totals[place, read], self._plan.team) for read in range(self._plan.reads)]
        own = sums[:: self._outputs]
        for output in range(1, self._outputs):
            others = sums[output :: self._outputs]
            own = [k.where(self._member.eq(output), other, each) for other, each in zip(others, own, strict=True)]
        column = self._first_output + self._member
        with k.when((self._member < self._outputs) & (column < self._product.outputs) & (place < self._block.used)):
            self._product.finish([each * factor for each in own], self._block, self._block.slot(place), column)

    def _places(self) -> Iterator[Value]:
        """Those in the block that are in use, and perhaps a few more."""
        if self._size <= _ROWS_TOGETHER and k.threads() > 1:
            yield from k.loop(self._size, unroll=self._size)
        elif k.threads() == 1:
            yield from k.loop(self._block.used)
        else:
            for some in k.loop(self._size // _ROWS_TOGETHER, unroll=self._size // _ROWS_TOGETHER):
                with k.when(some * _ROWS_TOGETHER < self._block.used):
                    for place in k.loop(_ROWS_TOGETHER, unroll=_ROWS_TOGETHER):
                        yield some * _ROWS_TOGETHER + place

    def _input_row(self, source: FloatRows, place: Value) -> k.Index:
        return input_row(self._block.slot(place), self._product.out.shape[0], source.rows)
