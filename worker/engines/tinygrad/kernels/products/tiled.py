"""Products on tensor cores, with float16 operands and float32 sums.

Weights go from memory straight to registers. Lane `4 * g + t` of a warp loads run `t` of four, in rows `g`, `g + 8` and
so on, and unpacks it once for a whole block of rows. That is not the order of columns that `k.multiply_tiles` states,
but the inputs are given in the same order, so the sums are the same.

Warps with different outputs share a tile of inputs in shared memory. Where that would leave too few groups to fill the
card, they split the columns instead, and each reads its own inputs.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from shardctl.worker.engines.tinygrad import language as k
from shardctl.worker.engines.tinygrad.kernels.products.inputs import PIECE, FloatRows, Halves
from shardctl.worker.engines.tinygrad.kernels.products.layouts import QUANTISED_RUN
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
from shardctl.worker.engines.tinygrad.language import Array, Value

_LARGEST_BLOCK = 64
_TILE_ROWS = 8  # of inputs, in one `k.multiply_tiles`
_MOST_WARPS = 8
_MOST_STAGED_ROWS = 64  # times the splits; two tiles of them take 32 kB
_SKEW = 4  # words after each row of sums in shared memory, which put a warp's stores in 32 banks


@dataclass(frozen=True)
class _Plan:
    """How the work is divided. A group has `across * splits` warps."""

    size: int  # rows in a block
    reads: int  # rows of weights for each lane: a warp has 8 times as many
    across: int  # warps with different outputs
    splits: int  # warps with different columns
    parts: int  # of 32 columns, that a warp takes in one step
    steps: int

    @property
    def step_pieces(self) -> int:
        """Of a row of inputs, for all the splits."""
        return self.splits * self.parts * 4

    @property
    def matrix_rows(self) -> int:
        return self.across * self.reads * 8


def block_size(rows: int) -> int:
    """For a matrix that meets about so many at most. A batch of streams is often less than half full."""
    if rows <= _TILE_ROWS:
        return 2 * _TILE_ROWS
    return _LARGEST_BLOCK // 2 if rows <= _LARGEST_BLOCK else _LARGEST_BLOCK


def launch(products: Sequence[Product], source: FloatRows, rows: Rows) -> None:
    """The matrices must agree in the length of their runs."""
    run_columns = products[0].terms[0].matrix.layout.run_columns
    plan = _plan(products, rows, source.columns, run_columns)
    _multiply_tiles(products, Halves.of(source, plan.steps * plan.step_pieces * PIECE, run_columns), rows, plan)


def _plan(products: Sequence[Product], rows: Rows, columns: int, run_columns: int) -> _Plan:
    def groups(across: int) -> int:
        return likely_groups(products, rows, across * 32)

    parts = 4 if run_columns == QUANTISED_RUN else 2
    all_steps = -(-columns // (32 * parts))
    across = 4
    while across > 1 and rows.size < _LARGEST_BLOCK and groups(across) < ENOUGH_GROUPS:
        across //= 2
    reads = 2 if across == 1 and groups(1) < ENOUGH_GROUPS else 4
    splits = _MOST_WARPS if across == 1 else min(_MOST_WARPS // across, _MOST_STAGED_ROWS // rows.size)
    while splits > 1 and (splits > all_steps or groups(across) * across * splits > 32 * ENOUGH_GROUPS):
        splits //= 2
    return _Plan(rows.size, reads, across, splits, parts, steps=-(-all_steps // splits))


@k.kernel
def _multiply_tiles(products: Sequence[Product], inputs: Halves, rows: Rows, plan: _Plan) -> None:
    staged_words = 2 * plan.size * plan.step_pieces * 4 if plan.across > 1 else 0
    memory = k.shared(k.WORD, max(staged_words, plan.splits * plan.size * (plan.matrix_rows + _SKEW)))
    outputs = plan.matrix_rows // len(products[0].terms)
    for product, block, first in begin_groups(products, rows, 32 * plan.across * plan.splits, outputs):
        _Warp(product, block, first, inputs, memory, plan).compute()


class _DirectInputs:
    """Inputs that one warp alone needs."""

    def __init__(self, pieces: Array, row_of: Callable[[Value], k.Index], plan: _Plan) -> None:
        self._pieces = pieces
        self._plan = plan
        self._rows = k.registers(k.INT, plan.size // _TILE_ROWS)
        self._words = k.registers(k.WORD, self._rows.size, plan.parts, 4)
        for tile in k.loop(self._rows.size, unroll=self._rows.size):
            self._rows[tile] = row_of(tile * _TILE_ROWS + k.lane() // 4)

    def begin(self, step: Value) -> None:
        """All are asked for at once, and ahead of the next weights, which take longer to arrive."""
        plan = self._plan
        for part in k.loop(plan.parts, unroll=plan.parts):
            piece = step * plan.step_pieces + (k.warp() * plan.parts + part) * 4 + k.lane() % 4
            for tile in k.loop(self._rows.size, unroll=self._rows.size):
                for index, word in enumerate(self._pieces.load((self._rows[tile], piece, 0), 4)):
                    self._words[tile, part, index] = word

    def read(self, step: Value, tile: Value, part: int) -> list[Value]:
        return [self._words[tile, part, index] for index in range(4)]


class _StagedInputs:
    """Inputs that the group copies to shared memory, into two tiles by turns, so that a step needs one barrier.

    Eight lanes read four pieces from each of two rows at once. Odd rows have neighbouring fours swapped, which puts
    them in the other half of the banks.
    """

    def __init__(self, pieces: Array, row_of: Callable[[Value], k.Index], memory: Array, plan: _Plan) -> None:
        self._plan = plan
        self._tiles = memory.reshape(2, plan.size, plan.step_pieces, 4)
        self._piece = k.thread() % plan.step_pieces
        at_once = k.threads() // plan.step_pieces
        self._places = [first + k.thread() // plan.step_pieces for first in range(0, plan.size, at_once)]
        rows = [row_of(place) for place in self._places]

        def fetch(step: Value) -> list[Value]:
            return [word for row in rows for word in pieces.load((row, step * plan.step_pieces + self._piece, 0), 4)]

        self._next = Prefetch(fetch, plan.steps)

    def begin(self, step: Value) -> None:
        words = self._next.words()
        for index, place in enumerate(self._places):
            self._tiles.store((step % 2, place, self._piece ^ place % 2 * 4, 0), words[4 * index : 4 * index + 4])
        self._next.advance(step)
        k.barrier()

    def read(self, step: Value, tile: Value, part: int) -> list[Value]:
        row = k.lane() // 4
        piece = (k.warp() // self._plan.across * self._plan.parts + part) * 4 + k.lane() % 4
        return self._tiles.load((step % 2, tile * _TILE_ROWS + row, piece ^ row % 2 * 4, 0), 4)


class _Warp:
    """A thread's part in the sums of its warp."""

    def __init__(
        self, product: Product, block: RowBlock, first_output: Value, inputs: Halves, memory: Array, plan: _Plan
    ) -> None:
        self._product = product
        self._block = block
        self._first_output = first_output  # of the group
        self._inputs = inputs
        self._memory = memory  # for tiles of inputs, and in the end for the sums
        self._plan = plan
        self._g, self._t = k.lane() // 4, k.lane() % 4
        self._split = k.warp() // plan.across
        self._tiles = plan.size // _TILE_ROWS
        each = plan.reads // len(product.terms)
        # Its outputs, among those of the group.
        self._outputs = [(k.warp() % plan.across * each + index) * 8 + self._g for index in range(each)]
        self._reads = [
            (term.matrix, product.matrix_row(block, first_output + output))
            for term in product.terms
            for output in self._outputs
        ]
        self._totals = k.registers(k.FLOAT, self._tiles, plan.reads // 2, 4, fill=0.0)

    def compute(self) -> None:
        plan = self._plan
        weights = Prefetch(self._fetch, plan.steps)
        inputs: _DirectInputs | _StagedInputs
        if plan.across > 1:
            inputs = _StagedInputs(self._inputs.pieces, self._input_row, self._memory, plan)
        else:
            inputs = _DirectInputs(self._inputs.pieces, self._input_row, plan)
        for step in k.loop(plan.steps, unroll=1):
            inputs.begin(step)
            words = iter(weights.words())
            weights.advance(step)
            halves: list[list[Value]] = [[] for _ in self._reads]
            for run in self._runs(step):
                for read, (matrix, row) in enumerate(self._reads):
                    halves[read] += matrix.unpack(words, row, run).halves()
            for part in range(plan.parts):
                for index in k.loop(self._tiles, unroll=self._tiles):
                    right = inputs.read(step, index, part)
                    # This becomes predicates, with no branch. The largest blocks have no registers to spare for it.
                    is_used = index * _TILE_ROWS < self._block.used
                    with k.when(is_used) if plan.size < _LARGEST_BLOCK else nullcontext():
                        self._multiply([each[4 * part : 4 * part + 4] for each in halves], right, index)
        self._finish()

    def _runs(self, step: Value) -> list[Value]:
        plan, matrix = self._plan, self._reads[0][0]
        turns = plan.parts * PIECE // matrix.layout.run_columns
        runs = [((step * plan.splits + self._split) * turns + turn) * 4 + self._t for turn in range(turns)]
        return [capped(run, plan.steps * plan.splits * turns * 4, matrix.runs) for run in runs]

    def _fetch(self, step: Value) -> list[Value]:
        return [word for run in self._runs(step) for matrix, row in self._reads for word in matrix.fetch(row, run)]

    def _multiply(self, weights: list[list[Value]], inputs: list[Value], tile: Value) -> None:
        """A piece of each read with a piece of a row, in each lane."""
        for at in (0, 2):
            for pair, (upper, lower) in enumerate(zip(weights[::2], weights[1::2], strict=True)):
                left = [upper[at], lower[at], upper[at + 1], lower[at + 1]]
                k.multiply_tiles(self._totals.at(tile, pair), left, inputs[at : at + 2])

    def _finish(self) -> None:
        """The sums go through shared memory, to be added up over the splits and stored in whole lines."""
        plan, product, block = self._plan, self._product, self._block
        outputs = plan.matrix_rows // len(product.terms)
        sums = self._memory.viewed_as(k.FLOAT).reshape(plan.splits, plan.size, plan.matrix_rows + _SKEW)
        columns = [term * outputs + output for term in range(len(product.terms)) for output in self._outputs]
        k.barrier()
        for tile in k.loop(self._tiles, unroll=self._tiles):
            for read, column in enumerate(columns):
                for row in range(2):
                    total = self._totals[tile, read // 2, read % 2 * 2 + row]
                    sums[self._split, tile * _TILE_ROWS + 2 * self._t + row, column] = total
        k.barrier()
        for index in k.spread(block.used * outputs, unroll=4):
            place, output = index // outputs, index % outputs
            with k.when(self._first_output + output < product.outputs):
                factor = self._inputs.factors[self._input_row(place)]
                terms = [
                    k.total_of(sums[split, place, first + output] for split in range(plan.splits)) * factor
                    for first in range(0, plan.matrix_rows, outputs)
                ]
                product.finish(terms, block, block.slot(place), self._first_output + output)

    def _input_row(self, place: Value) -> k.Index:
        return input_row(self._block.slot(place), self._product.out.shape[0], self._inputs.factors.size)
