"""The gated delta rule. A prompt and a single token go through the same recurrence, so that they give the same bits.

A sequence's slot holds the matrix of each value head, and then the convolution's latest inputs, oldest first. A matrix
lies in strips of 16 value dimensions, which are independent and small enough to stay in the nearest cache.
"""

import math
from typing import NamedTuple

from shardctl.shared.models.blocks.gated_delta import L2_NORM_EPS
from shardctl.worker.engines.cpu.compiler import inline
from shardctl.worker.engines.cpu.formats import Rows
from shardctl.worker.engines.cpu.jobs import Pointer
from shardctl.worker.engines.cpu.simd.elementary import exp, sigmoid, softplus
from shardctl.worker.engines.cpu.simd.intrinsics import LANES
from shardctl.worker.engines.cpu.simd.memory import load, load_tile, splat_column, store, store_tile
from shardctl.worker.engines.cpu.simd.vectors import Floats, add_vectors, fma, lane, splat, sum_of, zeros

# The key dimensions whose sums are kept apart, so that no addition waits for the one before. The same on every target.
_HEIGHT = 4


class SpanTable(NamedTuple):
    """The sequences of a step, for layers that go through each in order."""

    positions: Pointer  # for each row
    spans: Pointer  # for each row, the number of its span
    first_rows: Pointer  # for each span, and then the number of rows
    slots: Pointer  # for each span


class DeltaJob(NamedTuple):
    """The arguments of `convolve`, `keep_history` and `recur`, for one layer."""

    batch: SpanTable
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_size: int
    key_head_of: Pointer  # for each value head
    taps: Pointer  # a row of channels for each token that the convolution sees, oldest first
    decay_log: Pointer
    decay_bias: Pointer
    projected: Rows  # queries, keys and values, before the convolution
    convolved: Rows  # and after it
    decay_beta: Rows  # for each value head its decay, and then for each its beta
    states: Rows  # a row for each slot
    target: Rows


@inline
def _history(job: DeltaJob, span: int) -> Pointer:
    slot: int = job.batch.slots[span]
    return job.states.data + (slot * job.states.stride + job.value_heads * job.key_dim * job.value_dim)


@inline
def _earlier_input(job: DeltaJob, row: int, age: int) -> Pointer:
    """The convolution's input so many tokens before that row's, which must not be before the sequence began."""
    span = job.batch.spans[row]
    within: int = row - job.batch.first_rows[span]
    if age <= within:
        return job.projected.data + (row - age) * job.projected.stride
    return _history(job, span) + (job.conv_size - 1 + within - age) * job.convolved.stride


def convolve(job: DeltaJob, row: int, thread: int) -> None:
    """For one token: the convolution, SiLU, the norms of queries and keys, and the factors of the recurrence."""
    channels = job.convolved.stride
    target = job.convolved.data + row * channels
    for at in range(0, channels, LANES):
        store(target, at, splat(0.0))
    for age in range(min(job.conv_size, job.batch.positions[row] + 1)):
        inputs = _earlier_input(job, row, age)
        taps = job.taps + (job.conv_size - 1 - age) * channels
        for at in range(0, channels, LANES):
            store(target, at, fma(load(inputs, at), load(taps, at), load(target, at)))
    for at in range(0, channels, LANES):
        store(target, at, load(target, at) * sigmoid(load(target, at)))

    for head in range(2 * job.key_heads):
        values = target + head * job.key_dim
        squares = splat(0.0)
        for at in range(0, job.key_dim, LANES):
            squares = fma(load(values, at), load(values, at), squares)
        is_query = head < job.key_heads
        scale = 1.0 / math.sqrt((sum_of(squares) + L2_NORM_EPS) * (job.key_dim if is_query else 1))
        for at in range(0, job.key_dim, LANES):
            store(values, at, load(values, at) * scale)

    decays = job.decay_beta.data + row * job.decay_beta.stride
    betas = decays + job.value_heads
    for first in range(0, job.value_heads, LANES):
        rates = exp(load(job.decay_log, first)) * softplus(load(decays, first) + load(job.decay_bias, first))
        kept = exp(-rates)
        strengths = sigmoid(load(betas, first))
        for head in range(first, min(first + LANES, job.value_heads)):
            decays[head] = lane(kept, head - first)
            betas[head] = lane(strengths, head - first)


def keep_history(job: DeltaJob, span: int, thread: int) -> None:
    """Oldest first, so that an input which only moves up is read before it is overwritten."""
    last_row = job.batch.first_rows[span + 1] - 1
    channels = job.convolved.stride
    for age in range(min(job.conv_size - 2, job.batch.positions[last_row]), -1, -1):
        source = _earlier_input(job, last_row, age)
        target = _history(job, span) + (job.conv_size - 2 - age) * channels
        for at in range(0, channels, LANES):
            store(target, at, load(source, at))


@inline
def _advance(
    strip: Pointer, size: int, query: Pointer, key: Pointer, value: Floats, decay: float, beta: float
) -> Floats:
    """One token on one strip. Returns its part of the output."""
    recalled = zeros(_HEIGHT)
    for at in range(0, size, _HEIGHT):
        recalled = fma(load_tile(strip + at * LANES, LANES, _HEIGHT), splat_column(key + at, 1, _HEIGHT), recalled)
    correction = (value - add_vectors(recalled) * decay) * beta
    output = zeros(_HEIGHT)
    for at in range(0, size, _HEIGHT):
        decayed = load_tile(strip + at * LANES, LANES, _HEIGHT) * decay
        updated = fma(splat_column(key + at, 1, _HEIGHT), correction, decayed)
        store_tile(strip + at * LANES, LANES, updated)
        output = fma(updated, splat_column(query + at, 1, _HEIGHT), output)
    return add_vectors(output)


def recur(job: DeltaJob, chunk: int, thread: int) -> None:
    """One value head of one sequence, through all its tokens in the step."""
    span, head = divmod(chunk, job.value_heads)
    first_row, end_row = job.batch.first_rows[span], job.batch.first_rows[span + 1]
    size = job.key_dim
    all_keys = job.key_heads * size
    matrix = job.states.data + (job.batch.slots[span] * job.states.stride + head * size * job.value_dim)
    if job.batch.positions[first_row] == 0:
        for at in range(0, size * job.value_dim, LANES):
            store(matrix, at, splat(0.0))
    for dimension in range(0, job.value_dim, LANES):
        column = head * job.value_dim + dimension
        for row in range(first_row, end_row):
            inputs = job.convolved.data + row * job.convolved.stride
            query = inputs + job.key_head_of[head] * size
            value = load(inputs, 2 * all_keys + column)
            factors = job.decay_beta.data + (row * job.decay_beta.stride + head)
            strip = matrix + dimension * size
            output = _advance(strip, size, query, query + all_keys, value, factors[0], factors[job.value_heads])
            store(job.target.data, row * job.target.stride + column, output)
