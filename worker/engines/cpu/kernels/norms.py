"""RMS norms. A chunk is one token's row."""

import math
from typing import NamedTuple

from shardctl.worker.engines.cpu.compiler import inline
from shardctl.worker.engines.cpu.formats import Rows
from shardctl.worker.engines.cpu.jobs import Pointer
from shardctl.worker.engines.cpu.kernels.rowwise import put_group
from shardctl.worker.engines.cpu.simd.intrinsics import LANES
from shardctl.worker.engines.cpu.simd.layouts import GROUP
from shardctl.worker.engines.cpu.simd.memory import load, store
from shardctl.worker.engines.cpu.simd.vectors import fma, splat, sum_of


class NormJob(NamedTuple):
    """The arguments of `normalise` and `add_normalised`."""

    source: Rows
    source_rows: Pointer  # for each row of the target, the row of the source that it comes from
    target: Rows
    width: int
    gain: Pointer
    epsilon: float


class HeadNormJob(NamedTuple):
    """The arguments of `normalise_heads`."""

    rows: Rows  # from the first head on
    heads: int
    head_dim: int
    gain: Pointer
    epsilon: float


@inline
def _inverse_rms(values: Pointer, width: int, epsilon: float) -> float:
    squares = splat(0.0)
    for column in range(0, width, LANES):
        squares = fma(load(values, column), load(values, column), squares)
    return 1.0 / math.sqrt(sum_of(squares) / width + epsilon)


def normalise(job: NormJob, row: int, thread: int) -> None:
    """Write the norm of a row to the target, in the form that the next product takes."""
    source = job.source.data + job.source_rows[row] * job.source.stride
    scale = _inverse_rms(source, job.width, job.epsilon)
    for column in range(0, job.width, GROUP):
        first = load(source, column) * scale * load(job.gain, column)
        last = load(source, column + LANES) * scale * load(job.gain, column + LANES)
        put_group(job.target.data + row * job.target.stride, column, first, last)


def add_normalised(job: NormJob, row: int, thread: int) -> None:
    """Add the norm of a row to the target, which is float32."""
    source = job.source.data + job.source_rows[row] * job.source.stride
    target = job.target.data + row * job.target.stride
    scale = _inverse_rms(source, job.width, job.epsilon)
    for column in range(0, job.width, LANES):
        store(target, column, fma(load(source, column) * scale, load(job.gain, column), load(target, column)))


def normalise_heads(job: HeadNormJob, row: int, thread: int) -> None:
    """Normalise each of some consecutive parts of a row, in place."""
    for head in range(job.heads):
        values = job.rows.data + (row * job.rows.stride + head * job.head_dim)
        scale = _inverse_rms(values, job.head_dim, job.epsilon)
        for column in range(0, job.head_dim, LANES):
            store(values, column, load(values, column) * scale * load(job.gain, column))
