"""Matrix products. A lane is one output, and adds up its inputs from first to last, however many rows there are."""

from typing import NamedTuple

from shardctl.worker.engines.cpu.compiler import inline
from shardctl.worker.engines.cpu.formats import Matrix, Rows
from shardctl.worker.engines.cpu.jobs import Pointer, by_format
from shardctl.worker.engines.cpu.simd.groups import GROUP, block_size, group_dots, group_scales, group_size, scales_of
from shardctl.worker.engines.cpu.simd.memory import CACHE_LINE, load, load_tile, prefetch, splat_column, store_tile
from shardctl.worker.engines.cpu.simd.target import TILE_HEIGHT
from shardctl.worker.engines.cpu.simd.vectors import Floats, fma, to_floats, zeros
from shardctl.worker.engines.cpu.simd.words import LANES

_HALF_HEIGHT = TILE_HEIGHT // 2
# How far ahead a single pass over the weights prefetches, in elements.
_ROW_LOOKAHEAD = 1024
_TILE_LOOKAHEAD = 2048


class Product(NamedTuple):
    weights: Matrix
    inputs: Rows
    outputs: Rows
    rows: Pointer
    accumulate: bool


def _add_float_products(
    panel: Pointer, columns: int, inputs: Pointer, stride: int, totals: Floats, height: int, ahead: Pointer, passes: int
) -> Floats:
    """Add the products of a panel with `height` rows of inputs, and prefetch 1/`passes` of a panel from `ahead` on."""
    pace = (LANES + passes - 1) // passes
    for column in range(columns):
        prefetch(ahead, column * pace)
        totals = fma(load(panel, column * LANES), splat_column(inputs + column, stride, height), totals)
    return totals


def _add_quantised_products(
    panel: Pointer, columns: int, inputs: Pointer, stride: int, totals: Floats, height: int, ahead: Pointer, passes: int
) -> Floats:
    pace = (block_size(panel) + passes - 1) // passes
    for index in range(columns // GROUP):
        for line in range(0, block_size(panel), CACHE_LINE):
            prefetch(ahead, index * pace + line)
        block, groups = panel + index * block_size(panel), inputs + index * group_size(inputs)
        dots = to_floats(group_dots(block, groups, stride, height))
        totals = fma(dots * group_scales(groups, stride, height), load(scales_of(block), 0), totals)
    return totals


add_products = by_format(_add_float_products, _add_quantised_products)


@inline
def _finish(job: Product, panel: int, row: int, totals: Floats, height: int) -> None:
    outputs = job.outputs.data + (row * job.outputs.stride + panel * LANES)
    if job.accumulate:
        totals += load_tile(outputs, job.outputs.stride, height)
    store_tile(outputs, job.outputs.stride, totals)


@inline
def _multiply_tile(job: Product, panel: int, row: int, height: int, ahead: Pointer, passes: int) -> None:
    weights, inputs = job.weights.data + panel * job.weights.panel_size, job.inputs.data + row * job.inputs.stride
    totals = add_products(weights, job.weights.columns, inputs, job.inputs.stride, zeros(height), height, ahead, passes)
    _finish(job, panel, row, totals, height)


@inline
def _multiply_rows(job: Product, panel: int) -> None:
    """One panel times every row, a tile of rows at a time. The last tile may run on into rows that are not in use."""
    rows, size = job.rows[0], job.weights.panel_size
    passes = (rows + TILE_HEIGHT - 1) // TILE_HEIGHT
    # Several passes share the fetching of the next panel, so that memory is busy during all of them.
    ahead = job.weights.data + (panel * size + (size if passes > 1 else _TILE_LOOKAHEAD))
    for row in range(0, rows, TILE_HEIGHT):
        if rows - row > _HALF_HEIGHT:
            _multiply_tile(job, panel, row, TILE_HEIGHT, ahead, passes)
        elif rows - row > 1:
            _multiply_tile(job, panel, row, _HALF_HEIGHT, ahead, passes)
        else:
            _multiply_tile(job, panel, row, 1, ahead, passes)
        ahead = ahead + size // passes


@inline
def _multiply_one_row(job: Product, upper: int, lower: int) -> None:
    """Two panels, a group of columns from each in turn: a core reads two streams from memory faster than one."""
    size, groups = job.weights.panel_size, job.weights.columns // GROUP
    first, second, inputs = job.weights.data + upper * size, job.weights.data + lower * size, job.inputs.data
    step, input_step = size // groups, job.inputs.stride // groups
    first_totals, second_totals = zeros(1), zeros(1)
    for _ in range(groups):
        first_totals = add_products(first, GROUP, inputs, 0, first_totals, 1, first + _ROW_LOOKAHEAD, 1)
        second_totals = add_products(second, GROUP, inputs, 0, second_totals, 1, second + _ROW_LOOKAHEAD, 1)
        first, second, inputs = first + step, second + step, inputs + input_step
    _finish(job, upper, 0, first_totals, 1)
    _finish(job, lower, 0, second_totals, 1)


def multiply(job: Product, chunk: int, thread: int) -> None:
    """A chunk is two panels, or one if that is all that is left."""
    panels = job.weights.panels
    if job.rows[0] == 1 and 2 * chunk + 1 < panels:
        _multiply_one_row(job, chunk, panels // 2 + chunk)
    else:
        for panel in range(2 * chunk, min(2 * chunk + 2, panels)):
            _multiply_rows(job, panel)
