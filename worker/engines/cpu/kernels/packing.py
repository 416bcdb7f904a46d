"""Writes float32 weights into panels, quantising them if need be, and reads a row back out as an embedding."""

from typing import NamedTuple

from shardctl.worker.engines.cpu.compiler import inline
from shardctl.worker.engines.cpu.formats import PanelMatrix, Rows
from shardctl.worker.engines.cpu.jobs import Pointer, by_format
from shardctl.worker.engines.cpu.simd.blocks import (
    group_share,
    has_biases,
    quads_of,
    row_values,
    scales_of,
    weight_biases,
    weight_bits,
    weight_scales,
    zero_level,
)
from shardctl.worker.engines.cpu.simd.elementary import clamp, nearest
from shardctl.worker.engines.cpu.simd.intrinsics import LANES
from shardctl.worker.engines.cpu.simd.layouts import GROUP
from shardctl.worker.engines.cpu.simd.memory import gather, load, store
from shardctl.worker.engines.cpu.simd.vectors import Floats, fma, lane, select, splat, to_floats, to_ints

# The floats that each thread needs: one group of columns of one panel.
STAGING = GROUP * LANES


class PackJob(NamedTuple):
    """The arguments of `pack`, whose chunks are panels."""

    source: Pointer  # float32 rows, 16 for each panel
    target: PanelMatrix
    staging: Pointer  # STAGING floats of scratch for each thread


class EmbedJob(NamedTuple):
    """The arguments of `embed`, whose chunks are tokens."""

    table: PanelMatrix
    tokens: Pointer  # rows of the table; one that another rank holds is -1, and gives zeros
    target: Rows
    scale: float


@inline
def _level(weights: Floats, inverse_scale: Floats, zero: int) -> Floats:
    return clamp(nearest(weights * inverse_scale), -zero, zero - 1)


@inline
def _best_scale(staged: Pointer, zero: int) -> Floats:
    """Try each row's largest weight at and around the lowest level, and keep the least-squares scale that fits best.

    An error counts by the size of its weight. Plain least squares clips large weights, and gave a model no better than
    no search at all.
    """
    extreme = splat(0.0)
    for at in range(0, STAGING, LANES):
        extreme = select(abs(load(staged, at)) > abs(extreme), load(staged, at), extreme)
    best_scale = splat(0.0)
    best_fit = splat(0.0)
    for fifths in range(-5, 6):
        inverse_scale = -(zero + fifths / 5) / extreme
        overlap = splat(0.0)
        norm = splat(0.0)
        for at in range(0, STAGING, LANES):
            weights = load(staged, at)
            level = _level(weights, inverse_scale, zero)
            counted = level * abs(weights)
            overlap = fma(counted, weights, overlap)
            norm = fma(counted, level, norm)
        scale = overlap / norm
        better = scale * overlap > best_fit
        best_scale = select(better, scale, best_scale)
        best_fit = select(better, scale * overlap, best_fit)
    return best_scale


@inline
def _place_of(column: int, bits: int) -> tuple[int, int]:
    """Where a block keeps a column: the index of its vector of int32, and the shift within each."""
    quad = column // 4
    quads_per_byte = 8 // bits
    return quad // quads_per_byte * LANES, column % 4 * 8 + quad % quads_per_byte * bits


@inline
def _stored_zero(column: int, bits: int) -> int:
    """The level that stands for 0. The odd columns of q8 are signed; see simd/layouts.py."""
    return 0 if bits == 8 and column % 2 else 1 << (bits - 1)


def _pack_floats(panel: Pointer, group: int, staged: Pointer) -> None:
    for at in range(0, STAGING, LANES):
        store(panel, group * STAGING + at, load(staged, at))


def _pack_quantised(panel: Pointer, group: int, staged: Pointer) -> None:
    block = panel + group * group_share(panel)
    bits = weight_bits(panel)
    zero = zero_level(panel)
    store(scales_of(block), 0, _best_scale(staged, zero))
    scale = load(scales_of(block), 0)
    inverse_scale = select(scale == 0.0, 0.0, 1.0 / scale)
    for column in range(GROUP):
        at, shift = _place_of(column, bits)
        level = to_ints(_level(load(staged, column * LANES), inverse_scale, zero))
        stored = (level + _stored_zero(column, bits)) & (2 * zero - 1)
        if shift:  # earlier columns have the lower bits
            stored = load(quads_of(block), at) | (stored << shift)
        store(quads_of(block), at, stored)


def _read_floats(panel: Pointer, row: int, columns: int, scale: float, target: Pointer) -> None:
    for column in range(columns):
        target[column] = lane(load(panel, column * LANES) * scale, row)


def _read_quantised(panel: Pointer, row: int, columns: int, scale: float, target: Pointer) -> None:
    for column in range(0, columns, LANES):
        values = to_floats(row_values(panel, column, row))
        group_scale = lane(weight_scales(panel, column // GROUP), row)
        if has_biases(panel):
            weights = fma(values + zero_level(panel), group_scale, lane(weight_biases(panel, column // GROUP), row))
        else:
            weights = values * group_scale
        store(target, column, weights * scale)


_pack_group = by_format(_pack_floats, _pack_quantised)
_read_row = by_format(_read_floats, _read_quantised)


def pack(job: PackJob, panel: int, thread: int) -> None:
    columns = job.target.columns
    staged = job.staging + thread * STAGING
    for group in range(columns // GROUP):
        for column in range(GROUP):
            top = job.source + (panel * LANES * columns + group * GROUP + column)
            store(staged, column * LANES, gather(top, columns))
        _pack_group(job.target.data + panel * job.target.panel_size, group, staged)


def embed(job: EmbedJob, row: int, thread: int) -> None:
    is_own = job.tokens[row] >= 0
    token = job.tokens[row] if is_own else 0
    scale = job.scale if is_own else 0.0
    panel = job.table.data + token // LANES * job.table.panel_size
    _read_row(panel, token % LANES, job.table.columns, scale, job.target.data + row * job.target.stride)
