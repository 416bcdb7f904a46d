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


class RopeTable(NamedTuple):
    """The cosines and sines for the rows of a step, which `tabulate` computes once for all layers with this rope."""

    positions: Rows  # for each row, one on each axis
    axes: Pointer  # for each pair, the axis by which it turns
    frequencies: Pointer  # for each pair, in radians for each position
    pairs: int  # of a head's dimensions that are rotated
    magnitude: float  # scales the cosines and the sines
    interleaved: bool  # a pair is two neighbours, and not one from each half
    table: Rows  # the cosines, then the sines


def tabulate(job: RopeTable, row: int, thread: int) -> None:
    target = job.table.data + row * job.table.stride
    positions = job.positions.data + row * job.positions.stride
    for pair in range(job.pairs):
        # Models are trained with this product rounded to float32.
        angle = np.float64(np.float32(positions[job.axes[pair]]) * job.frequencies[pair])
        angle -= _TURN * int(angle / _TURN + 0.5)
        sine = np.float64(0)
        cosine = np.float64(0)
        for term in range(len(_SINE)):
            sine = sine * (angle * angle) + _SINE[term]
            cosine = cosine * (angle * angle) + _COSINE[term]
        target[pair] = float(cosine * job.magnitude)
        target[job.pairs + pair] = float(sine * angle * job.magnitude)


@inline
def _rotate_pair(source: Pointer, target: Pointer, first: int, second: int, cosine: float, sine: float) -> None:
    x, y = source[first], source[second]
    target[first] = x * cosine - y * sine
    target[second] = y * cosine + x * sine


@inline
def rotate(source: Pointer, target: Pointer, size: int, rope_table: RopeTable, row: int) -> None:
    pairs = rope_table.pairs
    table = rope_table.table.data + row * rope_table.table.stride
    if rope_table.interleaved:
        for pair in range(pairs):
            _rotate_pair(source, target, 2 * pair, 2 * pair + 1, table[pair], table[pairs + pair])
    else:
        for pair in range(pairs):
            _rotate_pair(source, target, pair, pairs + pair, table[pair], table[pairs + pair])
    for unrotated in range(2 * pairs, size):
        target[unrotated] = source[unrotated]
