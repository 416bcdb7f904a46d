"""Matrix products. A lane is one output, and adds up its inputs from first to last, however many rows there are."""

from typing import NamedTuple

from shardctl.worker.engines.cpu.compiler import inline
from shardctl.worker.engines.cpu.formats import PanelMatrix, Rows
from shardctl.worker.engines.cpu.jobs import Pointer, by_format, scalar
from shardctl.worker.engines.cpu.simd.blocks import (
    group_share,
    has_biases,
    scales_distance,
    weight_biases,
    weight_scales,
    zero_level,
)
from shardctl.worker.engines.cpu.simd.groups import group_dots, group_scales, group_size, group_sums
from shardctl.worker.engines.cpu.simd.intrinsics import LANES
from shardctl.worker.engines.cpu.simd.layouts import GROUP
from shardctl.worker.engines.cpu.simd.memory import CACHE_LINE, load, load_tile, prefetch, splat_column, store_tile
from shardctl.worker.engines.cpu.simd.target import TILE_HEIGHT, TILES_PAIR_UP
from shardctl.worker.engines.cpu.simd.vectors import Floats, fma, to_floats, zeros

# Lower tiles, for the rows that are left over, and for the few that verify drafts.
_QUARTER, _HALF, _THREE_QUARTERS = (TILE_HEIGHT * quarters // 4 for quarters in (1, 2, 3))
# How far ahead a single pass over the weights prefetches, in elements.
_LOOKAHEAD = 4096


class RowGroups(NamedTuple):
    """The rows of a product's inputs. Each expert or head is a group, and multiplies its own rows by its own matrix."""

    total: int
    busy: Pointer  # the groups that have any rows
    first_rows: Pointer  # for each group
    row_counts: Pointer  # for each group, `count_stride` apart
    count_stride: int  # 0 if all groups have the same number


def one_group(rows: Pointer) -> RowGroups:
    return RowGroups(total=1, busy=scalar(0), first_rows=scalar(0), row_counts=rows, count_stride=0)


class ProductJob(NamedTuple):
    """The arguments of `multiply`: a matrix product."""

    weights: PanelMatrix  # those of all groups, stacked
    inputs: Rows
    outputs: Rows
    groups: RowGroups
    accumulate: bool  # whether the product is added to the outputs, or replaces them


class ProductSlice(NamedTuple):
    """Some panels of a product's weights, and the rows that they multiply: all of them, or those of one expert."""

    first_panel: int
    panels: int
    first_row: int
    rows: int


def _add_float_products(
    panel: Pointer, columns: int, inputs: Pointer, stride: int, totals: Floats, height: int, ahead: Pointer, passes: int
) -> Floats:
    """Add the products of a panel with `height` rows of inputs, and prefetch 1/`passes` of a panel from `ahead` on."""
    pace = (LANES + passes - 1) // passes
    for column in range(columns):
        prefetch(ahead, column * pace)
        totals = fma(load(panel, column * LANES), splat_column(inputs + column, stride, height), totals)
    return totals


@inline
def _add_group(
    panel: Pointer, index: int, inputs: Pointer, stride: int, totals: Floats, height: int, ahead: Pointer
) -> Floats:
    """Add the products of one group of columns, and prefetch as many bytes as it has."""
    for line in range(0, group_share(panel), CACHE_LINE):
        prefetch(ahead, scales_distance(panel) + line)  # a block's last bytes are needed first
    groups = inputs + index * group_size(inputs)
    dots = to_floats(group_dots(panel, index, groups, stride, height))
    scales = weight_scales(panel, index)
    totals = fma(dots * group_scales(groups, stride, height), scales, totals)
    if has_biases(panel):
        biases = weight_biases(panel, index)
        if zero_level(panel):  # from which the dot products count
            biases = fma(scales, zero_level(panel), biases)
        totals = fma(group_sums(groups, stride, height), biases, totals)
    return totals


def _add_quantised_products(
    panel: Pointer, columns: int, inputs: Pointer, stride: int, totals: Floats, height: int, ahead: Pointer, passes: int
) -> Floats:
    pace = (group_share(panel) + passes - 1) // passes
    for index in range(columns // GROUP):
        totals = _add_group(panel, index, inputs, stride, totals, height, ahead + index * pace)
    return totals


add_products = by_format(_add_float_products, _add_quantised_products)


def _float_pair(
    first: Pointer, second: Pointer, columns: int, inputs: Pointer, stride: int, height: int, ahead: int, passes: int
) -> tuple[Floats, Floats]:
    """Two panels side by side: a core reads two streams from memory faster than one, and they share each input."""
    pace = (LANES + passes - 1) // passes
    first_totals = zeros(height)
    second_totals = zeros(height)
    for column in range(columns):
        prefetch(first, ahead + column * pace)
        prefetch(second, ahead + column * pace)
        factors = splat_column(inputs + column, stride, height)
        first_totals = fma(load(first, column * LANES), factors, first_totals)
        second_totals = fma(load(second, column * LANES), factors, second_totals)
    return first_totals, second_totals


def _quantised_pair(
    first: Pointer, second: Pointer, columns: int, inputs: Pointer, stride: int, height: int, ahead: int, passes: int
) -> tuple[Floats, Floats]:
    pace = (group_share(first) + passes - 1) // passes
    first_totals = zeros(height)
    second_totals = zeros(height)
    for index in range(columns // GROUP):
        fetched = ahead + index * pace
        first_totals = _add_group(first, index, inputs, stride, first_totals, height, first + fetched)
        second_totals = _add_group(second, index, inputs, stride, second_totals, height, second + fetched)
    return first_totals, second_totals


pair_products = by_format(_float_pair, _quantised_pair)


@inline
def _store_totals(job: ProductJob, panel: int, row: int, totals: Floats, height: int) -> None:
    """Write a tile of totals to the outputs."""
    outputs = job.outputs.data + (row * job.outputs.stride + panel * LANES)
    if job.accumulate:
        totals += load_tile(outputs, job.outputs.stride, height)
    store_tile(outputs, job.outputs.stride, totals)


@inline
def _multiply_pair(
    job: ProductJob, part: ProductSlice, chunk: int, row: int, height: int, ahead: int, passes: int
) -> None:
    """A panel from each half of the slice. One that is left over is paired with itself."""
    matrix = job.weights
    inputs = job.inputs.data + row * job.inputs.stride
    other = chunk + (part.panels + 1) // 2
    other = other if other < part.panels else chunk
    first = matrix.data + (part.first_panel + chunk) * matrix.panel_size
    second = matrix.data + (part.first_panel + other) * matrix.panel_size
    totals = pair_products(first, second, matrix.columns, inputs, job.inputs.stride, height, ahead, passes)
    _store_totals(job, chunk, row, totals[0], height)
    if other != chunk:
        _store_totals(job, other, row, totals[1], height)


@inline
def _multiply_panel(
    job: ProductJob, part: ProductSlice, panel: int, row: int, height: int, ahead: int, passes: int
) -> None:
    matrix = job.weights
    inputs = job.inputs.data + row * job.inputs.stride
    weights = matrix.data + (part.first_panel + panel) * matrix.panel_size
    totals = add_products(
        weights, matrix.columns, inputs, job.inputs.stride, zeros(height), height, weights + ahead, passes
    )
    _store_totals(job, panel, row, totals, height)


_multiply_tile = _multiply_pair if TILES_PAIR_UP else _multiply_panel


@inline
def _multiply_rows(job: ProductJob, part: ProductSlice, index: int) -> None:
    """A panel or a pair times every row, a tile of rows at a time. The last tile may run on into rows not in use."""
    end = part.first_row + part.rows
    size = job.weights.panel_size
    passes = (part.rows + TILE_HEIGHT - 1) // TILE_HEIGHT
    # Several passes share the fetching of the next panel, so that memory is busy during all of them.
    ahead = size if passes > 1 else _LOOKAHEAD
    for row in range(part.first_row, end, TILE_HEIGHT):
        if end - row > _THREE_QUARTERS:
            _multiply_tile(job, part, index, row, TILE_HEIGHT, ahead, passes)
        elif end - row > _HALF:
            _multiply_tile(job, part, index, row, _THREE_QUARTERS, ahead, passes)
        elif end - row > _QUARTER:
            _multiply_tile(job, part, index, row, _HALF, ahead, passes)
        else:
            _multiply_tile(job, part, index, row, _QUARTER, ahead, passes)
        ahead += size // passes


def multiply(job: ProductJob, chunk: int, thread: int) -> None:
    """A chunk is two panels of a busy group, or one if that is all that is left."""
    groups = job.groups
    panels = job.weights.panels // groups.total
    turn, pair = divmod(chunk, (panels + 1) // 2)
    group = groups.busy[turn]
    part = ProductSlice(
        group * panels, panels, groups.first_rows[group], groups.row_counts[group * groups.count_stride]
    )
    if part.rows == 1:
        _multiply_pair(job, part, pair, part.first_row, 1, _LOOKAHEAD, 1)
    elif TILES_PAIR_UP:
        _multiply_rows(job, part, pair)
    else:
        for panel in range(2 * pair, min(2 * pair + 2, panels)):
            _multiply_rows(job, part, panel)
