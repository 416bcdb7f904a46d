"""Gated activations, and the cap on logits. A chunk is one row."""

import math
from typing import NamedTuple

from shardctl.worker.engines.cpu.compiler import inline
from shardctl.worker.engines.cpu.formats import Rows
from shardctl.worker.engines.cpu.jobs import Pointer
from shardctl.worker.engines.cpu.kernels.rowwise import put_group
from shardctl.worker.engines.cpu.simd.elementary import exp, sigmoid
from shardctl.worker.engines.cpu.simd.intrinsics import LANES
from shardctl.worker.engines.cpu.simd.layouts import GROUP
from shardctl.worker.engines.cpu.simd.memory import load, store
from shardctl.worker.engines.cpu.simd.vectors import Floats, fma, maximum, minimum, splat


class ActivationJob(NamedTuple):
    """The arguments of `activate`: the gated activation of an MLP."""

    source: Rows  # the gates, and then the values that they scale
    target: Rows
    width: int
    rows: Pointer  # for each chunk, the row that it works on
    # A gate x becomes x * sigmoid(linear * x + cubic * x**3).
    linear: float
    cubic: float


_GELU = math.sqrt(8 / math.pi)
# `ActivationJob.linear` and `cubic`, for each activation.
ACTIVATION_COEFFICIENTS = {"silu": (1.0, 0.0), "gelu_tanh": (_GELU, 0.044715 * _GELU)}


@inline
def _gated(job: ActivationJob, gates: Pointer, column: int) -> Floats:
    x = load(gates, column)
    return x / (1.0 + exp(-x * fma(x * job.cubic, x, job.linear))) * load(gates, job.width + column)


def activate(job: ActivationJob, chunk: int, thread: int) -> None:
    row = job.rows[chunk]
    gates = job.source.data + row * job.source.stride
    target = job.target.data + row * job.target.stride
    for column in range(0, job.width, GROUP):
        put_group(target, column, _gated(job, gates, column), _gated(job, gates, column + LANES))


class ClampJob(NamedTuple):
    """The arguments of `clamp_gates`."""

    gates: Rows  # as `ActivationJob.source`
    width: int
    rows: Pointer
    limit: float


def clamp_gates(job: ClampJob, chunk: int, thread: int) -> None:
    """What a `ClampedSwiglu` does before `activate`: limit the gates and the values, and add 1 to the values."""
    gates = job.gates.data + job.rows[chunk] * job.gates.stride
    for column in range(0, job.width, LANES):
        store(gates, column, minimum(job.limit, load(gates, column)))
        value = minimum(job.limit, maximum(-job.limit, load(gates, job.width + column)))
        store(gates, job.width + column, value + 1.0)


class GateJob(NamedTuple):
    """The arguments of `gate_each` and `gate_all`, which multiply the target by the sigmoid of the gates."""

    gates: Rows
    target: Rows
    width: int


def gate_each(job: GateJob, row: int, thread: int) -> None:
    """Each value has a gate."""
    gates = job.gates.data + row * job.gates.stride
    target = job.target.data + row * job.target.stride
    for column in range(0, job.width, LANES):
        store(target, column, load(target, column) * sigmoid(load(gates, column)))


def gate_all(job: GateJob, row: int, thread: int) -> None:
    """A row has one gate."""
    factor = sigmoid(splat(job.gates.data[row * job.gates.stride]))
    target = job.target.data + row * job.target.stride
    for column in range(0, job.width, LANES):
        store(target, column, load(target, column) * factor)


class SoftcapJob(NamedTuple):
    """The arguments of `softcap`, which turns each logit into `cap * tanh(logit / cap)`."""

    logits: Rows
    cap: float


def softcap(job: SoftcapJob, row: int, thread: int) -> None:
    logits = job.logits.data + row * job.logits.stride
    for column in range(0, job.logits.stride, LANES):
        tanh = fma(sigmoid(load(logits, column) * (2 / job.cap)), 2.0, -1.0)
        store(logits, column, tanh * job.cap)
