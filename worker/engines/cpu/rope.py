"""Rotary position embedding, without the C library's pow, sin and cos, which differ between machines."""

import math
from decimal import Context, Decimal
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.architecture import Rope
from shardctl.worker.engines.cpu.compiler import inline
from shardctl.worker.engines.cpu.formats import Rows
from shardctl.worker.engines.cpu.jobs import Pointer

_TURN = 2 * math.pi
# The Taylor series of sin(x) / x and of cos(x) in x**2, highest power first.
_SINE = tuple((-1) ** n / math.factorial(2 * n + 1) for n in reversed(range(11)))
_COSINE = tuple((-1) ** n / math.factorial(2 * n) for n in reversed(range(11)))


def frequencies(rope: Rope, head_dim: int) -> NDArray[np.float32]:
    """Radians for each position, for each pair of a head's dimensions."""
    exact = Context(prec=30)
    plain = np.array(
        [float(exact.power(Decimal(rope.theta), exact.divide(-i, head_dim))) for i in range(0, head_dim, 2)]
    )
    kept = np.full_like(plain, rope.kind == "default")
    if rope.kind == "llama3":
        turns = rope.original_context * plain / _TURN
        kept = np.clip((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor), 0, 1)
    return np.asarray(kept * plain + (1 - kept) * plain / rope.factor, np.float32)


class Angles(NamedTuple):
    positions: Pointer
    frequencies: Pointer
    pairs: int
    target: Rows  # the cosines, then the sines


def tabulate(job: Angles, row: int, thread: int) -> None:
    target = job.target.data + row * job.target.stride
    for pair in range(job.pairs):
        # Models are trained with this product rounded to float32.
        angle = np.float64(np.float32(job.positions[row]) * job.frequencies[pair])
        angle -= _TURN * int(angle / _TURN + 0.5)
        sine = cosine = np.float64(0)
        for term in range(len(_SINE)):
            sine, cosine = sine * (angle * angle) + _SINE[term], cosine * (angle * angle) + _COSINE[term]
        target[pair], target[job.pairs + pair] = float(cosine), float(sine * angle)


@inline
def rotate(source: Pointer, target: Pointer, angles: Pointer, pairs: int) -> None:
    for pair in range(pairs):
        x, y, cosine, sine = source[pair], source[pairs + pair], angles[pair], angles[pairs + pair]
        target[pair], target[pairs + pair] = x * cosine - y * sine, y * cosine + x * sine
