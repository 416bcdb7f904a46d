"""The rotation of heads, the loss, and the gradients of norms and activations. A chunk is one token's row."""

import math
from typing import NamedTuple

from shardctl.worker.engines.cpu.formats import Rows
from shardctl.worker.engines.cpu.jobs import Pointer
from shardctl.worker.engines.cpu.kernels.activations import ActivationJob
from shardctl.worker.engines.cpu.kernels.norms import HeadNormJob
from shardctl.worker.engines.cpu.kernels.rope import RopeTable, rotate
from shardctl.worker.engines.cpu.simd.elementary import exp2, sigmoid
from shardctl.worker.engines.cpu.simd.intrinsics import LANES
from shardctl.worker.engines.cpu.simd.memory import load, store
from shardctl.worker.engines.cpu.simd.vectors import fma, lane_numbers, max_of, maximum, select, splat, sum_of

_LOG2_E = math.log2(math.e)


class RotationJob(NamedTuple):
    """The arguments of `rotate_heads`, which works in place."""

    rows: Rows
    heads: int
    head_dim: int
    table: RopeTable


def rotate_heads(job: RotationJob, row: int, thread: int) -> None:
    for head in range(job.heads):
        values = job.rows.data + (row * job.rows.stride + head * job.head_dim)
        rotate(values, values, job.head_dim, job.table, row)


class NormBackJob(NamedTuple):
    """The arguments of `normalise_back`."""

    norm: HeadNormJob  # with the rows as they were before it
    gradient: Rows  # of the norm's output, which becomes that of its input


def normalise_back(job: NormBackJob, row: int, thread: int) -> None:
    norm = job.norm
    size = norm.head_dim
    for head in range(norm.heads):
        inputs = norm.rows.data + (row * norm.rows.stride + head * size)
        gradient = job.gradient.data + (row * job.gradient.stride + head * size)
        squares = splat(0.0)
        overlap = splat(0.0)
        for at in range(0, size, LANES):
            squares = fma(load(inputs, at), load(inputs, at), squares)
            overlap = fma(load(inputs, at), load(gradient, at) * load(norm.gain, at), overlap)
        mean_square = sum_of(squares) / size + norm.epsilon
        along = sum_of(overlap) / size / mean_square
        scale = 1.0 / math.sqrt(mean_square)
        for at in range(0, size, LANES):
            store(gradient, at, (load(gradient, at) * load(norm.gain, at) - load(inputs, at) * along) * scale)


def activate_back(job: ActivationJob, row: int, thread: int) -> None:
    """Given the gradient of `activate`'s result as the target, replace the gates and the values with their own."""
    gates = job.source.data + row * job.source.stride
    gradients = job.target.data + row * job.target.stride
    for at in range(0, job.width, LANES):
        x = load(gates, at)
        opening = sigmoid(x * fma(x * job.cubic, x, job.linear))
        slope = opening + x * opening * (1.0 - opening) * fma(x * (3 * job.cubic), x, job.linear)
        gradient = load(gradients, at)
        store(gates, at, gradient * load(gates, job.width + at) * slope)
        store(gates, job.width + at, gradient * x * opening)


class LossJob(NamedTuple):
    """The arguments of `cross_entropy`, which replaces the logits with their gradient."""

    logits: Rows
    vocabulary: int
    cap: float  # the logits have been through `softcap` with it, and the gradient goes back through that; or infinity
    targets: Pointer
    losses: Pointer


def cross_entropy(job: LossJob, row: int, thread: int) -> None:
    logits = job.logits.data + row * job.logits.stride
    target = job.targets[row]
    for padding in range(job.vocabulary, job.vocabulary + -job.vocabulary % LANES):
        logits[padding] = -math.inf
    peaks = splat(-math.inf)
    for at in range(0, job.vocabulary, LANES):
        peaks = maximum(load(logits, at), peaks)
    peak = max_of(peaks)
    sums = splat(0.0)
    for at in range(0, job.vocabulary, LANES):
        sums += exp2((load(logits, at) - peak) * _LOG2_E)
    total = sum_of(sums)
    job.losses[row] = math.log(total) + (peak - logits[target])
    for at in range(0, job.vocabulary, LANES):
        probability = exp2((load(logits, at) - peak) * _LOG2_E) * (1.0 / total)
        tanh = load(logits, at) * (1.0 / job.cap)
        store(logits, at, (probability - select(lane_numbers() == target - at, 1.0, 0.0)) * (1.0 - tanh * tanh))
