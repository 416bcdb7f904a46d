"""Matrix products for hundreds of rows, with their bias, activation and residual.

They work in blocks that stay in the second-level cache. A lane is one output, and adds up its inputs in the same order
however many rows there are.
"""

import math
from typing import Literal, NamedTuple

from shardctl.worker.engines.cpu.compiler import inline
from shardctl.worker.engines.cpu.formats import PanelMatrix, Rows
from shardctl.worker.engines.cpu.jobs import Pointer
from shardctl.worker.engines.cpu.kernels.products import add_products, pair_products
from shardctl.worker.engines.cpu.simd.elementary import exp2, sigmoid
from shardctl.worker.engines.cpu.simd.intrinsics import LANES
from shardctl.worker.engines.cpu.simd.memory import load, load_tile, store, store_tile
from shardctl.worker.engines.cpu.simd.target import TILE_HEIGHT, TILES_PAIR_UP
from shardctl.worker.engines.cpu.simd.vectors import Floats, fma, maximum, minimum, zeros

# A chunk is so many rows times so many panels. It takes `BLOCK_COLUMNS` of their columns at a time, which is a whole
# number of blocks in every quantised format.
BLOCK_ROWS = 128
BLOCK_PANELS = 16
BLOCK_COLUMNS = 768
_PANELS_AT_ONCE = 2 if TILES_PAIR_UP else 1

Activation = Literal["identity", "gelu", "gelu_tanh", "tanh", "sigmoid"]
_IDENTITY, _GELU, _GELU_TANH, _TANH, _SIGMOID = range(5)
ACTIVATION_CODES: dict[Activation, int] = {
    "identity": _IDENTITY,
    "gelu": _GELU,
    "gelu_tanh": _GELU_TANH,
    "tanh": _TANH,
    "sigmoid": _SIGMOID,
}
_GELU_SLOPE = math.sqrt(8 / math.pi)


class LinearJob(NamedTuple):
    """The arguments of `linear`."""

    weights: PanelMatrix
    bias: Pointer
    inputs: Rows
    input_block: int  # the elements of a row of `inputs` that hold `BLOCK_COLUMNS` columns
    outputs: Rows
    rows: Pointer  # their number
    accumulate: bool  # whether the result is added to the outputs, or replaces them
    activation: int  # one of `ACTIVATION_CODES`


@inline
def gelu(x: Floats) -> Floats:
    """The exact form, within 3e-7. The polynomial is fitted to log2 of the normal distribution's tail."""
    size = minimum(6.0, abs(x))
    power = fma(fma(fma(size, 2.38631424e-05, -0.000689353604), size, 0.00782353957), size, -0.0530277108)
    power = fma(fma(fma(power, size, -0.459041491), size, -1.15112185), size, -1.0)
    return fma(-size, exp2(power), maximum(0.0, x))


@inline
def _activated(x: Floats, activation: int) -> Floats:
    if activation == _GELU:
        return gelu(x)
    if activation == _GELU_TANH:
        return x * sigmoid(x * fma(x * (0.044715 * _GELU_SLOPE), x, _GELU_SLOPE))
    if activation == _TANH:
        return fma(sigmoid(x + x), 2.0, -1.0)
    return sigmoid(x)


@inline
def _store(job: LinearJob, panel: int, row: int, block: int, totals: Floats) -> None:
    """Add the share of one block of columns to a tile of the outputs."""
    outputs = job.outputs.data + (row * job.outputs.stride + panel * LANES)
    if block == 0:
        totals += load(job.bias, panel * LANES)
    if block > 0 or job.accumulate:
        totals += load_tile(outputs, job.outputs.stride, TILE_HEIGHT)
    store_tile(outputs, job.outputs.stride, totals)


@inline
def _multiply(job: LinearJob, panel: int, first_row: int, end_row: int, block: int) -> None:
    """A panel or a pair times those rows, while the next is fetched. The last tile may run on into rows not in use."""
    matrix = job.weights
    stride = job.inputs.stride
    columns = min(BLOCK_COLUMNS, matrix.columns - block * BLOCK_COLUMNS)
    first = matrix.data + (panel * matrix.panel_size + matrix.panel_size * block * BLOCK_COLUMNS // matrix.columns)
    has_partner = panel + 1 < matrix.panels
    second = first + (matrix.panel_size if has_partner else 0)
    passes = (end_row - first_row + TILE_HEIGHT - 1) // TILE_HEIGHT
    ahead = _PANELS_AT_ONCE * matrix.panel_size
    for row in range(first_row, end_row, TILE_HEIGHT):
        inputs = job.inputs.data + (row * stride + block * job.input_block)
        if TILES_PAIR_UP:
            pair = pair_products(first, second, columns, inputs, stride, TILE_HEIGHT, ahead, passes)
            _store(job, panel, row, block, pair[0])
            if has_partner:
                _store(job, panel + 1, row, block, pair[1])
        else:
            totals = zeros(TILE_HEIGHT)
            totals = add_products(first, columns, inputs, stride, totals, TILE_HEIGHT, first + ahead, passes)
            _store(job, panel, row, block, totals)
        ahead += matrix.panel_size * columns // (matrix.columns * passes)


def linear(job: LinearJob, chunk: int, thread: int) -> None:
    """Consecutive chunks have the same rows, so a thread finds them in its cache."""
    row_block, panel_block = divmod(chunk, (job.weights.panels + BLOCK_PANELS - 1) // BLOCK_PANELS)
    first_row = row_block * BLOCK_ROWS
    end_row = min(first_row + BLOCK_ROWS, job.rows[0])
    first_panel = panel_block * BLOCK_PANELS
    end_panel = min(first_panel + BLOCK_PANELS, job.weights.panels)
    for block in range((job.weights.columns + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS):
        for panel in range(first_panel, end_panel, _PANELS_AT_ONCE):
            _multiply(job, panel, first_row, end_row, block)
    if job.activation == _IDENTITY:
        return
    for row in range(first_row, end_row):
        outputs = job.outputs.data + row * job.outputs.stride
        for column in range(first_panel * LANES, end_panel * LANES, LANES):
            store(outputs, column, _activated(load(outputs, column), job.activation))
