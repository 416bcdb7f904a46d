"""The work between matrix products. A chunk is one token's row, which ends up as the input of the next product."""

import math
from typing import NamedTuple

from shardctl.worker.engines.cpu.compiler import inline
from shardctl.worker.engines.cpu.formats import Rows
from shardctl.worker.engines.cpu.jobs import Pointer, by_format
from shardctl.worker.engines.cpu.simd.elementary import exp, nearest
from shardctl.worker.engines.cpu.simd.groups import group_size, pair_limit, store_group
from shardctl.worker.engines.cpu.simd.intrinsics import LANES
from shardctl.worker.engines.cpu.simd.layouts import GROUP
from shardctl.worker.engines.cpu.simd.memory import load, store
from shardctl.worker.engines.cpu.simd.vectors import (
    Floats,
    fma,
    max_of,
    maximum,
    neighbours,
    select,
    splat,
    sum_of,
    to_ints,
)


def _put_floats(inputs: Pointer, column: int, first: Floats, last: Floats) -> None:
    store(inputs, column, first)
    store(inputs, column + LANES, last)


def _put_quantised(inputs: Pointer, column: int, first: Floats, last: Floats) -> None:
    sizes = maximum(abs(first), abs(last))
    if pair_limit(inputs):
        pair_sizes = maximum(abs(first + neighbours(first)), abs(last + neighbours(last)))
        sizes = maximum(pair_sizes * (127 / (pair_limit(inputs) - 1)), sizes)  # rounding may add 1
    largest = max_of(sizes)
    inverse = 127.0 / splat(largest)
    first, last = first * inverse, last * inverse
    # A group of zeros, or one that is not finite, has NaN here. Its scale alone then decides the result.
    first_levels = to_ints(select(abs(first) < 128.0, nearest(first), 0.0))
    last_levels = to_ints(select(abs(last) < 128.0, nearest(last), 0.0))
    store_group(inputs + column // GROUP * group_size(inputs), largest * (1 / 127), first_levels, last_levels)


# Writes 32 columns of a product's inputs, which are given as two vectors.
put_group = by_format(_put_floats, _put_quantised)


class EncodeJob(NamedTuple):
    """The arguments of `encode`, which puts float32 rows into the form that a product takes."""

    source: Rows
    target: Rows
    width: int
    parts: int = 1  # a chunk takes this many rows, as when each head has its own
    part_rows: int = 0  # which lie this far apart


@inline
def encode_row(source: Pointer, target: Pointer, width: int) -> None:
    for column in range(0, width, GROUP):
        put_group(target, column, load(source, column), load(source, column + LANES))


def encode(job: EncodeJob, chunk: int, thread: int) -> None:
    for part in range(job.parts):
        row = chunk + part * job.part_rows
        encode_row(job.source.data + row * job.source.stride, job.target.data + row * job.target.stride, job.width)


class BiasJob(NamedTuple):
    """The arguments of `add_bias`."""

    target: Rows
    width: int
    bias: Pointer


def add_bias(job: BiasJob, row: int, thread: int) -> None:
    target = job.target.data + row * job.target.stride
    for column in range(0, job.width, LANES):
        store(target, column, load(target, column) + load(job.bias, column))


class ResidualJob(NamedTuple):
    """The arguments of `add_scaled`, which adds `source` times `scale` to `target`."""

    source: Rows
    target: Rows
    width: int
    scale: float


def add_scaled(job: ResidualJob, row: int, thread: int) -> None:
    source = job.source.data + row * job.source.stride
    target = job.target.data + row * job.target.stride
    for column in range(0, job.width, LANES):
        store(target, column, fma(load(source, column), job.scale, load(target, column)))


class ScaleJob(NamedTuple):
    """The arguments of `scale_rows`, which multiplies the target by a stored number."""

    target: Rows
    width: int
    factor: Pointer


def scale_rows(job: ScaleJob, row: int, thread: int) -> None:
    target = job.target.data + row * job.target.stride
    for column in range(0, job.width, LANES):
        store(target, column, load(target, column) * job.factor[0])


class ScatterJob(NamedTuple):
    """The arguments of `scatter_rows`, whose chunks are the rows of the source."""

    source: Rows
    target_rows: Pointer  # for each of them, the row of the target that it replaces
    target: Rows
    width: int


def scatter_rows(job: ScatterJob, row: int, thread: int) -> None:
    source = job.source.data + row * job.source.stride
    target = job.target.data + job.target_rows[row] * job.target.stride
    for column in range(0, job.width, LANES):
        store(target, column, load(source, column))


@inline
def softmax(scores: Pointer, start: int, first_visible: int, end_visible: int, end: int, scale: float) -> float:
    """Turn whole vectors of scores into weights, leave the weights' sum at `end`, and return the highest score.

    What is not visible gets a weight of exactly 0, so `start` and `end` change no bit.
    """
    for at in range(start, first_visible):
        scores[at] = -math.inf
    for at in range(end_visible, end):
        scores[at] = -math.inf
    peaks = splat(-math.inf)
    sums = splat(0.0)
    for at in range(start, end, LANES):
        peaks = maximum(load(scores, at), peaks)
    peak: float = max_of(peaks)
    for at in range(start, end, LANES):
        weights = exp((load(scores, at) - peak) * scale)
        store(scores, at, weights)
        sums += weights
    scores[end] = sum_of(sums)
    return peak
