"""Float32 matrix products: with a stored matrix in either direction, and of two arrays.

Stored weights are widened a strip at a time, into scratch that stays in the cache. Inputs are never quantised, so a
gradient is exactly that of the widened model.
"""

from typing import Any, Generic, NamedTuple, TypeVar

from shardctl.worker.engines.cpu.compiler import inline
from shardctl.worker.engines.cpu.formats import PanelMatrix, Rows
from shardctl.worker.engines.cpu.jobs import Pointer
from shardctl.worker.engines.cpu.simd.intrinsics import LANES
from shardctl.worker.engines.cpu.simd.layouts import GROUP
from shardctl.worker.engines.cpu.simd.memory import load, load_tile, splat_column, store_tile
from shardctl.worker.engines.cpu.simd.target import TILE_HEIGHT, TILES_PAIR_UP
from shardctl.worker.engines.cpu.simd.vectors import Floats, fma, zeros
from shardctl.worker.engines.cpu.training.kernels.widening import group_columns, transposed

# A chunk is a block of the target. It goes through the terms of its sums `_BLOCK_DEPTH` at a time.
_MAX_BLOCK_ROWS = 512
_BLOCK_COLUMNS = 3 * GROUP
_BLOCK_DEPTH = 768
_STRIP_FLOATS = _BLOCK_DEPTH * GROUP
SCRATCH_FLOATS = _STRIP_FLOATS + GROUP * LANES

_Right = TypeVar("_Right", Rows, PanelMatrix)


class Strided(NamedTuple):
    """A matrix that may lie in memory by rows or by columns."""

    data: Pointer
    row_stride: int
    column_stride: int


class StripProductJob(NamedTuple, Generic[_Right]):
    """The arguments of the tasks here, which compute `left @ right`."""

    left: Strided
    right: _Right
    target: Rows
    rows: int
    columns: int  # in whole vectors
    depth: int  # the number of terms in each sum
    accumulate: bool  # whether the product is added to the target, or replaces it
    block_rows: int  # from `blocks`
    scratch: Pointer  # `SCRATCH_FLOATS` for each thread


def blocks(rows: int, columns: int, threads: int) -> tuple[int, int]:
    """The rows of a block, and the number of blocks. Tall ones widen less, but each thread needs a few."""
    across = -(-columns // _BLOCK_COLUMNS)
    down = max(-(-rows // _MAX_BLOCK_ROWS), -(-4 * (threads - 1) // across))
    block_rows = -(-rows // (down * TILE_HEIGHT)) * TILE_HEIGHT
    return block_rows, across * -(-rows // block_rows)


@inline
def _put(target: Rows, row: int, column: int, totals: Floats, accumulate: bool, height: int) -> None:
    corner = target.data + (row * target.stride + column)
    if accumulate:
        totals += load_tile(corner, target.stride, height)
    store_tile(corner, target.stride, totals)


@inline
def _sums(left: Strided, right: Rows, row: int, column: int, depth: int, height: int) -> Floats:
    totals = zeros(height)
    for term in range(depth):
        factors = splat_column(left.data + (row * left.row_stride + term * left.column_stride), left.row_stride, height)
        totals = fma(load(right.data, term * right.stride + column), factors, totals)
    return totals


@inline
def _paired_sums(left: Strided, right: Rows, row: int, column: int, depth: int) -> tuple[Floats, Floats]:
    """Two tiles side by side, which share their factors."""
    first = zeros(TILE_HEIGHT)
    second = zeros(TILE_HEIGHT)
    factors = left.data + row * left.row_stride
    for term in range(depth):
        splats = splat_column(factors + term * left.column_stride, left.row_stride, TILE_HEIGHT)
        first = fma(load(right.data, term * right.stride + column), splats, first)
        second = fma(load(right.data, term * right.stride + column + LANES), splats, second)
    return first, second


@inline
def product(left: Strided, right: Rows, target: Rows, rows: int, columns: int, depth: int, accumulate: bool) -> None:
    """`left @ right`, where `columns` is in whole vectors. It touches no row beyond those that it is given."""
    tiled_rows = rows - rows % TILE_HEIGHT
    paired_columns = columns - columns % GROUP if TILES_PAIR_UP else 0
    for row in range(0, tiled_rows, TILE_HEIGHT):
        for column in range(0, paired_columns, GROUP):
            first, second = _paired_sums(left, right, row, column, depth)
            _put(target, row, column, first, accumulate, TILE_HEIGHT)
            _put(target, row, column + LANES, second, accumulate, TILE_HEIGHT)
        for column in range(paired_columns, columns, LANES):
            _put(target, row, column, _sums(left, right, row, column, depth, TILE_HEIGHT), accumulate, TILE_HEIGHT)
    for row in range(tiled_rows, rows):
        for column in range(0, columns, LANES):
            _put(target, row, column, _sums(left, right, row, column, depth, 1), accumulate, 1)


@inline
def _block_of(job: StripProductJob[Any], chunk: int) -> tuple[int, int, int]:
    """A chunk's first row, first column and end column. Consecutive chunks have the same rows."""
    row_block, column_block = divmod(chunk, (job.columns + _BLOCK_COLUMNS - 1) // _BLOCK_COLUMNS)
    column = column_block * _BLOCK_COLUMNS
    return row_block * job.block_rows, column, min(column + _BLOCK_COLUMNS, job.columns)


@inline
def _multiply_strip(job: StripProductJob[Any], strip: Rows, row: int, column: int, end_column: int, term: int) -> None:
    """Add the share of the terms from `term` on. `strip` holds their part of the right matrix, for those columns."""
    left = job.left
    factors = Strided(
        left.data + (row * left.row_stride + term * left.column_stride), left.row_stride, left.column_stride
    )
    target = Rows(job.target.data + (row * job.target.stride + column), job.target.stride)
    rows = min(job.block_rows, job.rows - row)
    depth = min(_BLOCK_DEPTH, job.depth - term)
    product(factors, strip, target, rows, end_column - column, depth, term > 0 or job.accumulate != 0)


def multiply_arrays(job: StripProductJob[Rows], chunk: int, thread: int) -> None:
    row, column, end_column = _block_of(job, chunk)
    for term in range(0, job.depth, _BLOCK_DEPTH):
        strip = Rows(job.right.data + (term * job.right.stride + column), job.right.stride)
        _multiply_strip(job, strip, row, column, end_column, term)


def multiply_forward(job: StripProductJob[PanelMatrix], chunk: int, thread: int) -> None:
    """`left @ weights.T`. A strip is two panels."""
    row, first_column, end_column = _block_of(job, chunk)
    strip = job.scratch + thread * SCRATCH_FLOATS
    for term in range(0, job.depth, _BLOCK_DEPTH):
        for column in range(first_column, end_column, GROUP):
            width = min(GROUP, end_column - column)
            for side in range(0, width, LANES):
                panel = job.right.data + (column + side) // LANES * job.right.panel_size
                for at in range(0, min(_BLOCK_DEPTH, job.depth - term), GROUP):
                    store_tile(strip + (at * GROUP + side), GROUP, group_columns(panel, (term + at) // GROUP))
            _multiply_strip(job, Rows(strip, GROUP), row, column, column + width, term)


def multiply_backward(job: StripProductJob[PanelMatrix], chunk: int, thread: int) -> None:
    """`left @ weights`. A strip is one group of columns of many panels, transposed."""
    row, first_column, end_column = _block_of(job, chunk)
    strip = job.scratch + thread * SCRATCH_FLOATS
    staged = strip + _STRIP_FLOATS
    for term in range(0, job.depth, _BLOCK_DEPTH):
        for column in range(first_column, end_column, GROUP):
            for at in range(0, min(_BLOCK_DEPTH, job.depth - term), LANES):
                panel = job.right.data + (term + at) // LANES * job.right.panel_size
                store_tile(staged, LANES, group_columns(panel, column // GROUP))
                for side in range(0, GROUP, LANES):
                    square = load_tile(staged + side * LANES, LANES, LANES)
                    store_tile(strip + (at * GROUP + side), GROUP, transposed(square))
            _multiply_strip(job, Rows(strip, GROUP), row, column, min(column + GROUP, end_column), term)
