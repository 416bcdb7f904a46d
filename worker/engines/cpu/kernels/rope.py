"""Rotary position embedding, without the C library's sin and cos, which differ between machines."""

import math
from typing import NamedTuple

import numpy as np

from shardctl.worker.engines.cpu.compiler import inline
from shardctl.worker.engines.cpu.formats import Rows
from shardctl.worker.engines.cpu.jobs import Pointer

_TURN = 2 * math.pi
# The Taylor series of sin(x) / x and of cos(x) in x**2, highest power first.
_SINE = tuple((-1) ** n / math.factorial(2 * n + 1) for n in reversed(range(11)))
_COSINE = tuple((-1) ** n / math.factorial(2 * n) for n in reversed(range(11)))


class Angles(NamedTuple):
    positions: Pointer
    frequencies: Pointer
    pairs: int
    magnitude: float
    table: Rows  # the cosines, then the sines


def tabulate(job: Angles, row: int, thread: int) -> None:
    target = job.table.data + row * job.table.stride
    for pair in range(job.pairs):
        # Models are trained with this product rounded to float32.
        angle = np.float64(np.float32(job.positions[row]) * job.frequencies[pair])
        angle -= _TURN * int(angle / _TURN + 0.5)
        sine = cosine = np.float64(0)
        for term in range(len(_SINE)):
            sine, cosine = sine * (angle * angle) + _SINE[term], cosine * (angle * angle) + _COSINE[term]
        target[pair], target[job.pairs + pair] = float(cosine * job.magnitude), float(sine * angle * job.magnitude)


@inline
def rotate(source: Pointer, target: Pointer, size: int, angles: Angles, row: int) -> None:
    pairs, table = angles.pairs, angles.table.data + row * angles.table.stride
    for pair in range(pairs):
        x, y, cosine, sine = source[pair], source[pairs + pair], table[pair], table[pairs + pair]
        target[pair], target[pairs + pair] = x * cosine - y * sine, y * cosine + x * sine
    for unrotated in range(2 * pairs, size):
        target[unrotated] = source[unrotated]
