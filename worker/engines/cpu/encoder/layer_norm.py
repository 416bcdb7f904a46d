"""The layer norm, which takes the mean away first, and has a bias."""

import math
from typing import NamedTuple

from shardctl.worker.engines.cpu.formats import Rows
from shardctl.worker.engines.cpu.jobs import Pointer
from shardctl.worker.engines.cpu.simd.intrinsics import LANES
from shardctl.worker.engines.cpu.simd.memory import load, store
from shardctl.worker.engines.cpu.simd.vectors import fma, lane_numbers, select, splat, sum_of

CHUNK_ROWS = 16


class LayerNormJob(NamedTuple):
    """The arguments of `layer_norm`."""

    source: Rows
    target: Rows  # may be the source
    rows: Pointer  # their number
    width: int  # of any size; the rest of the target's last vector becomes 0
    gain: Pointer
    bias: Pointer
    epsilon: float


def layer_norm(job: LayerNormJob, chunk: int, thread: int) -> None:
    width = job.width
    for row in range(chunk * CHUNK_ROWS, min((chunk + 1) * CHUNK_ROWS, job.rows[0])):
        source = job.source.data + row * job.source.stride
        target = job.target.data + row * job.target.stride
        sums = splat(0.0)
        for column in range(0, width, LANES):
            sums += select(lane_numbers() < width - column, load(source, column), 0.0)
        mean = sum_of(sums) / width
        squares = splat(0.0)
        for column in range(0, width, LANES):
            centred = select(lane_numbers() < width - column, load(source, column) - mean, 0.0)
            store(target, column, centred)
            squares = fma(centred, centred, squares)
        scale = 1.0 / math.sqrt(sum_of(squares) / width + job.epsilon)
        for column in range(0, width, LANES):
            store(target, column, fma(load(target, column) * scale, load(job.gain, column), load(job.bias, column)))
