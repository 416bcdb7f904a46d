"""The kernels that only towers need. A chunk is one patch's row, and heads may have any size."""

import math
from typing import NamedTuple

from shardctl.worker.engines.cpu.compiler import inline
from shardctl.worker.engines.cpu.formats import Rows
from shardctl.worker.engines.cpu.jobs import Pointer
from shardctl.worker.engines.cpu.kernels.norms import HeadNormJob
from shardctl.worker.engines.cpu.kernels.rope import RopeTable
from shardctl.worker.engines.cpu.simd.intrinsics import LANES
from shardctl.worker.engines.cpu.simd.memory import load, store
from shardctl.worker.engines.cpu.simd.vectors import fma, lane_numbers, maximum, minimum, select, splat, sum_of


class AxialRopeJob(NamedTuple):
    """The arguments of `rotate_axes`, which rotates half of a head's pairs by each of a patch's two coordinates."""

    rows: Rows  # from the first head on
    heads: int
    head_dim: int
    first_axis: RopeTable
    second_axis: RopeTable
    axis_distance: int  # in a head, from the first axis's pairs to the second's
    pair_distance: int  # between the two values of a pair


@inline
def _rotate_axis(values: Pointer, pair_distance: int, axis: RopeTable, row: int) -> None:
    cosines = axis.table.data + row * axis.table.stride
    sines = cosines + axis.pairs
    for pair in range(axis.pairs):
        x, y = values[pair], values[pair + pair_distance]
        values[pair] = x * cosines[pair] - y * sines[pair]
        values[pair + pair_distance] = y * cosines[pair] + x * sines[pair]


def rotate_axes(job: AxialRopeJob, row: int, thread: int) -> None:
    for head in range(job.heads):
        values = job.rows.data + (row * job.rows.stride + head * job.head_dim)
        _rotate_axis(values, job.pair_distance, job.first_axis, row)
        _rotate_axis(values + job.axis_distance, job.pair_distance, job.second_axis, row)


def normalise_any_heads(job: HeadNormJob, row: int, thread: int) -> None:
    """Like `normalise_heads`, for heads that may end inside a vector."""
    size = job.head_dim
    for head in range(job.heads):
        values = job.rows.data + (row * job.rows.stride + head * size)
        squares = splat(0.0)
        for column in range(0, size, LANES):
            own = select(lane_numbers() < size - column, load(values, column), 0.0)
            squares = fma(own, own, squares)
        scale = 1.0 / math.sqrt(sum_of(squares) / size + job.epsilon)
        for column in range(0, size, LANES):
            before = load(values, column)
            after = before * scale * load(job.gain, column)
            store(values, column, select(lane_numbers() < size - column, after, before))


class ClipJob(NamedTuple):
    """The arguments of `clip`."""

    source: Rows
    target: Rows  # may be the source
    width: int
    limits: Pointer  # the lowest value, and then the highest


def clip(job: ClipJob, row: int, thread: int) -> None:
    source = job.source.data + row * job.source.stride
    target = job.target.data + row * job.target.stride
    for column in range(0, job.width, LANES):
        store(target, column, minimum(job.limits[1], maximum(job.limits[0], load(source, column))))
