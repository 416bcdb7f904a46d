"""The two thin products of an adapter. As in any product, a lane adds up its inputs from first to last."""

from typing import NamedTuple

from shardctl.worker.engines.cpu.compiler import inline
from shardctl.worker.engines.cpu.formats import Rows
from shardctl.worker.engines.cpu.jobs import Pointer
from shardctl.worker.engines.cpu.simd.intrinsics import LANES
from shardctl.worker.engines.cpu.simd.memory import load, load_tile, prefetch, splat_column, store_tile
from shardctl.worker.engines.cpu.simd.target import TILE_HEIGHT
from shardctl.worker.engines.cpu.simd.vectors import fma, zeros

_LOOKAHEAD = 1024  # in floats


class ThinMatrix(NamedTuple):
    """A float32 matrix, or one for each head, as panels. Each panel leaves out the columns of zeros at its ends."""

    data: Pointer
    starts: Pointer  # of each panel in `data`, in columns, and then the end
    first_columns: Pointer  # for each panel, the input that its first column multiplies
    panels: int  # of all heads
    head_panels: int  # of one
    chunk_panels: int  # how many make enough work for a chunk
    chunks: int  # for one tile of rows


class ThinProductJob(NamedTuple):
    """The arguments of `multiply_thin`."""

    weights: ThinMatrix
    inputs: Rows
    outputs: Rows
    rows: Pointer
    head_rows: int  # from one head's rows to the next's
    accumulate: bool  # whether the product is added to the outputs, or replaces them


@inline
def _multiply_tile(job: ThinProductJob, panel: int, row: int, height: int) -> None:
    matrix = job.weights
    head, own_panel = divmod(panel, matrix.head_panels)
    first_row = head * job.head_rows + row
    weights = matrix.data + matrix.starts[panel] * LANES
    inputs = job.inputs.data + (first_row * job.inputs.stride + matrix.first_columns[panel])
    totals = zeros(height)
    for column in range(matrix.starts[panel + 1] - matrix.starts[panel]):
        prefetch(weights, column * LANES + _LOOKAHEAD)
        totals = fma(load(weights, column * LANES), splat_column(inputs + column, job.inputs.stride, height), totals)
    outputs = job.outputs.data + (first_row * job.outputs.stride + own_panel * LANES)
    if job.accumulate:
        totals += load_tile(outputs, job.outputs.stride, height)
    store_tile(outputs, job.outputs.stride, totals)


def multiply_thin(job: ThinProductJob, chunk: int, thread: int) -> None:
    """A chunk is some panels times a tile of rows, since a rank alone has too few panels for all threads."""
    matrix = job.weights
    tile, part = divmod(chunk, matrix.chunks)
    row = tile * TILE_HEIGHT
    first = part * matrix.chunk_panels
    for panel in range(first, min(first + matrix.chunk_panels, matrix.panels)):
        if job.rows[0] - row == 1:
            _multiply_tile(job, panel, row, 1)
        else:
            _multiply_tile(job, panel, row, TILE_HEIGHT)
