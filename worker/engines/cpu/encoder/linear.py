"""Matrix products for hundreds of rows, with their bias, activation and residual.

They work in blocks that stay in the second-level cache. A lane is one output, and adds up its inputs in the same order
however many rows there are.
"""

import math
from typing import Literal, NamedTuple

from shardctl.worker.engines.cpu.compiler import inline
from shardctl.worker.engines.cpu.formats import PanelMatrix, Rows
from shardctl.worker.engines.cpu.jobs import Pointer, by_element
from shardctl.worker.engines.cpu.kernels.products import add_products, pair_products
from shardctl.worker.engines.cpu.simd.elementary import exp2, sigmoid
from shardctl.worker.engines.cpu.simd.intrinsics import LANES
from shardctl.worker.engines.cpu.simd.memory import CACHE_LINE, load, load_tile, prefetch, store, store_tile
from shardctl.worker.engines.cpu.simd.target import TILE_HEIGHT, TILES_PAIR_UP
from shardctl.worker.engines.cpu.simd.vectors import Floats, fma, maximum, minimum, zeros

# A chunk is so many rows times so many panels. It takes `BLOCK_COLUMNS` of their columns at a time, which is a whole
# number of blocks in every quantised format.
BLOCK_ROWS = 128
BLOCK_PANELS = 8
BLOCK_COLUMNS = 768
_PANELS_AT_ONCE = 2 if TILES_PAIR_UP else 1
WIDENED_FLOATS = _PANELS_AT_ONCE * BLOCK_COLUMNS * LANES
_HALVES_IN_A_LINE = CACHE_LINE // 2

Activation = Literal["identity", "gelu", "gelu_tanh", "tanh", "sigmoid"]
_IDENTITY, _GELU, _GELU_TANH, _TANH, _SIGMOID = range(5)
ACTIVATION_CODES: dict[Activation, int] = {
    "identity": _IDENTITY,
    "gelu": _GELU,
    "gelu_tanh": _GELU_TANH,
    "tanh": _TANH,
    "sigmoid": _SIGMOID,
}
# The tanh form of GELU is x / (1 + 2**(linear * x + cubic * x**3)).
_LINEAR = -math.sqrt(8 / math.pi) * math.log2(math.e)
_CUBIC = 0.044715 * _LINEAR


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
    widened: Pointer  # `WIDENED_FLOATS` of scratch for each thread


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
        return x / (1.0 + exp2(minimum(64.0, x * fma(x * x, _CUBIC, _LINEAR))))
    if activation == _TANH:
        return fma(sigmoid(x + x), 2.0, -1.0)
    return sigmoid(x)


@inline
def _columns_in(job: LinearJob, block: int) -> int:
    return min(BLOCK_COLUMNS, job.weights.columns - block * BLOCK_COLUMNS)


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
def _multiply_tile(
    job: LinearJob, weights: Pointer, partner: int, panel: int, row: int, block: int, ahead: int, passes: int
) -> None:
    """One block of a panel, and of any `partner` so far after it, times a tile of rows, which may run on."""
    stride = job.inputs.stride
    inputs = job.inputs.data + (row * stride + block * job.input_block)
    columns = _columns_in(job, block)
    if TILES_PAIR_UP:
        pair = pair_products(weights, weights + partner, columns, inputs, stride, TILE_HEIGHT, ahead, passes)
        _store(job, panel, row, block, pair[0])
        if partner:
            _store(job, panel + 1, row, block, pair[1])
    else:
        totals = add_products(
            weights, columns, inputs, stride, zeros(TILE_HEIGHT), TILE_HEIGHT, weights + ahead, passes
        )
        _store(job, panel, row, block, totals)


def _multiply_as_stored(
    weights: Pointer, job: LinearJob, panel: int, panels: int, first_row: int, end_row: int, block: int, thread: int
) -> None:
    """One block of one or two panels times those rows. Each tile of rows fetches its share of the next panels."""
    size = job.weights.panel_size
    passes = (end_row - first_row + TILE_HEIGHT - 1) // TILE_HEIGHT
    ahead = _PANELS_AT_ONCE * size
    for row in range(first_row, end_row, TILE_HEIGHT):
        _multiply_tile(job, weights, (panels - 1) * size, panel, row, block, ahead, passes)
        ahead += size * _columns_in(job, block) // (job.weights.columns * passes)


def _multiply_widened(
    weights: Pointer, job: LinearJob, panel: int, panels: int, first_row: int, end_row: int, block: int, thread: int
) -> None:
    """The same for 16-bit floats, which are widened once and not for every tile. That saves a tenth of the time."""
    size = job.weights.panel_size
    count = _columns_in(job, block) * LANES
    widened = job.widened + thread * WIDENED_FLOATS
    for member in range(panels):
        for at in range(0, count, LANES):
            store(widened, member * count + at, load(weights, member * size + at))
    share = count * TILE_HEIGHT // max(end_row - first_row, TILE_HEIGHT)
    ahead = _PANELS_AT_ONCE * size
    for row in range(first_row, end_row, TILE_HEIGHT):
        for member in range(_PANELS_AT_ONCE):
            for at in range(0, share, _HALVES_IN_A_LINE):
                prefetch(weights, ahead + member * size + at)
        ahead += share
        _multiply_tile(job, widened, (panels - 1) * count, panel, row, block, 0, 1)


_multiply = by_element(lambda element: element in ("float16", "bfloat16"), _multiply_widened, _multiply_as_stored)


def linear(job: LinearJob, chunk: int, thread: int) -> None:
    """Consecutive chunks have the same rows, so a thread finds them in its cache."""
    row_block, panel_block = divmod(chunk, (job.weights.panels + BLOCK_PANELS - 1) // BLOCK_PANELS)
    first_row = row_block * BLOCK_ROWS
    end_row = min(first_row + BLOCK_ROWS, job.rows[0])
    first_panel = panel_block * BLOCK_PANELS
    end_panel = min(first_panel + BLOCK_PANELS, job.weights.panels)
    matrix = job.weights
    for block in range((matrix.columns + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS):
        first = matrix.data + matrix.panel_size * block * BLOCK_COLUMNS // matrix.columns
        for panel in range(first_panel, end_panel, _PANELS_AT_ONCE):
            panels = min(_PANELS_AT_ONCE, end_panel - panel)
            _multiply(first + panel * matrix.panel_size, job, panel, panels, first_row, end_row, block, thread)
    if job.activation == _IDENTITY:
        return
    for row in range(first_row, end_row):
        outputs = job.outputs.data + row * job.outputs.stride
        for column in range(first_panel * LANES, end_panel * LANES, LANES):
            store(outputs, column, _activated(load(outputs, column), job.activation))
