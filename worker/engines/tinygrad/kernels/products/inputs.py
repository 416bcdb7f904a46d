"""The inputs of a product, as floats, as bytes for integer dot products, or as float16s for tensor cores.

A norm's gain is applied as they are read. Its division, the same for a whole row, is left to the end as a `factor`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from shardctl.worker.engines.tinygrad import language as k
from shardctl.worker.engines.tinygrad.kernels.products.layouts import QUANTISED_RUN
from shardctl.worker.engines.tinygrad.kernels.products.product import capped
from shardctl.worker.engines.tinygrad.language import Array, Index, Value
from shardctl.worker.engines.tinygrad.memory import temporary

PIECE = 8  # columns: four words of float16s
_MOST_THREADS = 512
_ROUNDER = 1.5 * 2**23  # its sum with a small number has the nearest integer in its lowest bits
_LARGEST_BYTE = 127
_LARGEST_SCALED = 2.0**15
_LEAST_SCALE = 1e-30  # for zeros


@dataclass(frozen=True)
class FloatRows:
    """Rows of floats. Each row of a batch has one or several: one for each head, or for each expert that it chose."""

    values: Array  # by the batch's row, its own rows, and the column
    gain: Array | None = None  # of an RMS norm
    eps: float = 0.0

    @property
    def rows(self) -> int:
        return self.values.size // self.columns

    @property
    def columns(self) -> int:
        return self.values.shape[2]

    def read(self, row: Index, column: Value, count: int, end: int) -> tuple[list[Value], Value]:
        """So many values, with their gain, and the sum of their squares without. Up to `end`, a row goes on with 0."""
        values = self._load(self.values.reshape(-1, self.columns).at(row), column, count, end)
        if not self.gain:
            return values, k.constant(0.0)
        gains = self._load(self.gain, column, count, end)
        return [x * gain for x, gain in zip(values, gains, strict=True)], k.total_of(x * x for x in values)

    def factor(self, squares: Value) -> Value:
        return 1 / k.sqrt(squares / self.columns + self.eps)

    def begin_rows(self) -> Value:
        """Begin a kernel that has a group for each row in use."""
        threads = min(32 * -(-self.columns // (32 * PIECE)), _MOST_THREADS)
        row, within = k.grid_of_rows(self.values, self.values.shape[1], threads=threads)
        return row * self.values.shape[1] + within

    def _load(self, row: Array, column: Value, count: int, end: int) -> list[Value]:
        width = 1 if self.columns % 4 else 4
        values = []
        for offset in range(0, count, width):
            loaded = row.load(capped(column + offset, end - width + 1, self.columns - width + 1), width)
            values += (
                [k.where(column + offset < self.columns, x, 0.0) for x in loaded] if end > self.columns else loaded
            )
        return values


@dataclass(frozen=True)
class Bytes:
    """Rows as signed bytes, with a scale for each run. Threads that take consecutive runs read consecutive words."""

    quads: Array  # by row, half of a run, run and word
    scales: Array  # by row and run: the scale, and the sum of the run as it was rounded
    factors: Array

    @staticmethod
    def shapes(rows: int, runs: int) -> list[tuple[int, ...]]:
        return [(rows, 2, runs, 4), (rows, runs, 2), (rows,)]

    @classmethod
    def shared(cls, rows: int, runs: int) -> Self:
        return cls(*(k.shared(dtype, *shape) for dtype, shape in zip(_BYTES, cls.shapes(rows, runs), strict=True)))

    @classmethod
    def of(cls, source: FloatRows, runs: int) -> Self:
        """Launch the kernel that makes them."""
        device, shapes = source.values.device, cls.shapes(source.rows, runs)
        rounded = cls(*(temporary(device, dtype, *shape) for dtype, shape in zip(_BYTES, shapes, strict=True)))
        _to_bytes(rounded, source)
        return rounded

    def read(self, row: Index, run: Value) -> tuple[list[Value], Value, Value]:
        quads = [quad for half in range(2) for quad in self.quads.load((row, half, run, 0), 4)]
        scale, total = self.scales.load((row, run, 0), 2)
        return quads, scale, total

    def fill(self, row: Index, source: FloatRows, source_row: Index) -> None:
        """By a whole group. Four lanes share a run."""
        runs, sharing = self.scales.shape[1], min(k.lanes(), 4)
        count = QUANTISED_RUN // sharing
        squares = k.Variable(0.0)
        for index, end in _turns(runs * sharing):
            # Spare lanes do the last run again. A branch would keep the loads of later turns from starting early.
            run, share = capped(index // sharing, end // sharing, runs), index % sharing
            column = run * QUANTISED_RUN + share * count
            values, own_squares = source.read(source_row, column, count, runs * QUANTISED_RUN)
            squares.value += k.where(index < runs * sharing, own_squares, 0.0)
            scale = _as_scale(k.warp_max(_largest_bits(values), sharing), _LARGEST_BYTE)
            quads = [_rounded(values[first : first + 4], scale) for first in range(0, count, 4)]
            total = k.total_of(k.dot_bytes(quad, k.constant(0x0101_0101, k.WORD)) for quad in quads)
            for first in range(0, len(quads), 2):
                quad = share * len(quads) + first
                self.quads.store((row, quad // 4, run, quad % 4), quads[first : first + 2])
            self.scales.store((row, run, 0), [scale, scale * k.warp_sum(total, sharing).cast(k.FLOAT)])
        if source.gain:
            self.factors[row] = source.factor(k.group_sum(squares.value))


_BYTES = k.WORD, k.FLOAT, k.FLOAT


@k.kernel
def _to_bytes(rounded: Bytes, source: FloatRows) -> None:
    row = source.begin_rows()
    rounded.fill(row, source, row)


@dataclass(frozen=True)
class Halves:
    """Rows as float16s. Each is scaled to fill their range, so that no value is too large, and its factor undoes that.

    Four lanes take four consecutive runs of weights. The first pieces of those runs lie together, then the second.
    """

    pieces: Array  # by row, piece and word
    factors: Array

    @classmethod
    def of(cls, source: FloatRows, columns: int, run_columns: int) -> Self:
        """Launch the kernel that makes them. A row is filled up to `columns` with zeros."""
        device = source.values.device
        pieces = temporary(device, k.WORD, source.rows, columns // PIECE, 4)
        rounded = cls(pieces, temporary(device, k.FLOAT, source.rows))
        _to_halves(rounded, source, run_columns // PIECE)
        return rounded


@k.kernel
def _to_halves(rounded: Halves, source: FloatRows, in_a_run: int) -> None:
    row = source.begin_rows()
    pieces = rounded.pieces.shape[1]
    largest, squares = k.Variable(0), k.Variable(0.0)
    for piece, end in _turns(pieces):
        values, own_squares = source.read(row, piece * PIECE, PIECE, end * PIECE)
        largest.value = k.maximum(largest.value, _largest_bits(values))
        squares.value += own_squares
    scale = _as_scale(k.group_max(largest.value), _LARGEST_SCALED)
    rounded.factors[row] = scale * source.factor(k.group_sum(squares.value)) if source.gain else scale
    for piece in k.spread(pieces, unroll=4):
        values = [x * k.reciprocal(scale) for x in source.read(row, piece * PIECE, PIECE, pieces * PIECE)[0]]
        run = piece // in_a_run
        place = (run // 4 * in_a_run + piece % in_a_run) * 4 + run % 4
        rounded.pieces.store((row, place, 0), [k.pack_small_halves(*values[at : at + 2]) for at in range(0, PIECE, 2)])


def _turns(count: int) -> Iterator[tuple[Value, int]]:
    """Like `k.spread`, but all threads take every turn, so their indices go up to the second number."""
    turns = -(-count // k.threads())
    for turn in k.loop(turns, unroll=min(turns, 8)):
        yield turn * k.threads() + k.thread(), turns * k.threads()


def _rounded(values: list[Value], scale: Value) -> Value:
    """Four of them as a word of signed bytes."""
    words = [(x * k.reciprocal(scale) + _ROUNDER).bitcast(k.WORD) for x in values]
    return k.permute_bytes(k.permute_bytes(words[0], words[1], 0x40), k.permute_bytes(words[2], words[3], 0x40), 0x5410)


def _largest_bits(values: list[Value]) -> Value:
    """The bits of the greatest magnitude. Compared like this, NaN is the greatest, and so spoils the result too."""
    largest, *others = (value.bitcast(k.INT) & 0x7FFF_FFFF for value in values)
    for other in others:
        largest = k.maximum(largest, other)
    return largest


def _as_scale(largest_bits: Value, target: float) -> Value:
    return k.maximum(largest_bits.bitcast(k.FLOAT) / target, _LEAST_SCALE)
