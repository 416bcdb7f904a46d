"""Turns the rows of a text into one vector."""

import math
from typing import NamedTuple

from shardctl.worker.engines.cpu.formats import Rows
from shardctl.worker.engines.cpu.jobs import Pointer
from shardctl.worker.engines.cpu.simd.intrinsics import LANES
from shardctl.worker.engines.cpu.simd.memory import load, store
from shardctl.worker.engines.cpu.simd.vectors import fma, splat, sum_of

_LEAST_NORM = 1e-12  # so that a vector of zeros stays one


class PoolJob(NamedTuple):
    """The arguments of `pool_rows`, whose chunks are texts."""

    source: Rows  # with zeros in the rest of its last vector
    first_rows: Pointer  # for each text, the first of the rows whose mean it gets
    row_counts: Pointer
    target: Rows
    width: int
    normalise: bool


def pool_rows(job: PoolJob, text: int, thread: int) -> None:
    source = job.source.data + job.first_rows[text] * job.source.stride
    target = job.target.data + text * job.target.stride
    count = job.row_counts[text]
    squares = splat(0.0)
    for column in range(0, job.width, LANES):
        total = splat(0.0)
        for row in range(count):
            total += load(source, row * job.source.stride + column)
        mean = total / count
        store(target, column, mean)
        squares = fma(mean, mean, squares)
    if job.normalise:
        norm = max(math.sqrt(sum_of(squares)), _LEAST_NORM)
        for column in range(0, job.width, LANES):
            store(target, column, load(target, column) / norm)
