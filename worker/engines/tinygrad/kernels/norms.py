"""RMS norms."""

from typing import NamedTuple

from shardctl.worker.engines.tinygrad import language as k
from shardctl.worker.engines.tinygrad.kernels.elementwise import Residual
from shardctl.worker.engines.tinygrad.language import Array, Value
from shardctl.worker.engines.tinygrad.memory import result_for

_VALUES_FOR_A_THREAD = 8
_MOST_THREADS = 256


class Normalised(NamedTuple):
    """Rows after an RMS norm that has not been computed yet, so that the kernel that reads them can do it."""

    values: Array
    gain: Array  # each stretch of a row that is as long has its own norm: the whole row, or one head
    eps: float


def normalise(x: Normalised, residual: Residual | None = None) -> Array:
    out = result_for(x.values)
    _normalise(out, x, residual)
    return out


@k.kernel
def _normalise(out: Array, x: Normalised, residual: Residual | None) -> None:
    size = x.gain.size
    stretches = x.values.reshape(out.shape[0], -1, size)
    threads = min(32 * -(-size // (32 * _VALUES_FOR_A_THREAD)), _MOST_THREADS)
    row, stretch = k.grid_of_rows(out, stretches.shape[1], threads=threads)
    values = stretches.at(row, stretch)
    scale = 1 / k.sqrt(sum_of_squares(values) / size + x.eps)
    for within in k.spread(size):
        column = stretch * size + within
        value = values[within] * scale * x.gain[within]
        out[row, column] = residual.plus(value, row, column) if residual else value


def sum_of_squares(values: Array) -> Value:
    """By a whole group of threads, inside a kernel."""
    total = k.Variable(0.0)
    for index in k.spread(values.size):
        value = values[index]
        total.value += value * value
    return k.group_sum(total.value)
