"""The work between matrix products. A chunk is one token's row, which ends up as the input of the next product."""

import math
from typing import NamedTuple

from shardctl.worker.engines.cpu.formats import Rows
from shardctl.worker.engines.cpu.jobs import Pointer, by_format
from shardctl.worker.engines.cpu.simd.elementary import exp, nearest
from shardctl.worker.engines.cpu.simd.groups import GROUP, group_size, store_group
from shardctl.worker.engines.cpu.simd.memory import load, store
from shardctl.worker.engines.cpu.simd.vectors import Floats, fma, max_of, maximum, select, splat, sum_of, to_ints
from shardctl.worker.engines.cpu.simd.words import LANES


def _put_floats(inputs: Pointer, column: int, first: Floats, last: Floats) -> None:
    store(inputs, column, first)
    store(inputs, column + LANES, last)


def _put_quantised(inputs: Pointer, column: int, first: Floats, last: Floats) -> None:
    largest = max_of(maximum(abs(first), abs(last)))
    inverse = 127.0 / splat(largest)
    first, last = first * inverse, last * inverse
    # A group of zeros, or one that is not finite, has NaN here. Its scale alone then decides the result.
    first_levels = to_ints(select(abs(first) < 128.0, nearest(first), 0.0))
    last_levels = to_ints(select(abs(last) < 128.0, nearest(last), 0.0))
    store_group(inputs + column // GROUP * group_size(inputs), largest * (1 / 127), first_levels, last_levels)


_put_group = by_format(_put_floats, _put_quantised)


class Encoding(NamedTuple):
    source: Rows
    target: Rows
    width: int


def encode(job: Encoding, row: int, thread: int) -> None:
    source, target = job.source.data + row * job.source.stride, job.target.data + row * job.target.stride
    for column in range(0, job.width, GROUP):
        _put_group(target, column, load(source, column), load(source, column + LANES))


def activate(job: Encoding, row: int, thread: int) -> None:
    """SwiGLU. A row of the source holds the gates, and then the values that they scale."""
    gates, target = job.source.data + row * job.source.stride, job.target.data + row * job.target.stride
    values = gates + job.width
    for column in range(0, job.width, GROUP):
        first, last = load(gates, column), load(gates, column + LANES)
        first = first / (1.0 + exp(-first)) * load(values, column)
        last = last / (1.0 + exp(-last)) * load(values, column + LANES)
        _put_group(target, column, first, last)


class Norm(NamedTuple):
    source: Rows
    source_rows: Pointer  # for each row of the target
    target: Rows
    width: int
    gain: Pointer
    epsilon: float


def normalise(job: Norm, row: int, thread: int) -> None:
    """RMS norm."""
    source = job.source.data + job.source_rows[row] * job.source.stride
    squares = splat(0.0)
    for column in range(0, job.width, LANES):
        squares = fma(load(source, column), load(source, column), squares)
    scale = 1.0 / math.sqrt(sum_of(squares) / job.width + job.epsilon)
    for column in range(0, job.width, GROUP):
        first = load(source, column) * scale * load(job.gain, column)
        last = load(source, column + LANES) * scale * load(job.gain, column + LANES)
        _put_group(job.target.data + row * job.target.stride, column, first, last)
