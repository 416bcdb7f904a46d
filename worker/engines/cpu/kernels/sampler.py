"""The sampler's passes over a vocabulary. Every array holds a whole number of vectors."""

import math

import numpy as np
from numpy.typing import NDArray

from shardctl.worker.engines.cpu.compiler import inline, kernel
from shardctl.worker.engines.cpu.simd.elementary import exp, log
from shardctl.worker.engines.cpu.simd.intrinsics import LANES
from shardctl.worker.engines.cpu.simd.memory import load, store
from shardctl.worker.engines.cpu.simd.vectors import (
    Floats,
    Ints,
    any_of,
    lane,
    lane_numbers,
    maximum,
    min_of,
    minimum,
    select,
    splat,
    sum_of,
    to_floats,
)

# Float32 would lose small weights in a longer sum.
_SUM_BLOCK = 32 * LANES
_JUST_BELOW_ONE = 1 - 2**-24


def in_whole_vectors(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    """Padded with impossible tokens. Always read-only, or Numba would compile for both kinds of array."""
    missing = -len(logits) % LANES
    padded = np.concatenate((logits, np.full(missing, -math.inf, np.float32))) if missing else logits.view()
    padded.flags.writeable = False
    return padded


@kernel
def weigh(logits: NDArray[np.float32], peak: float, scale: float, weights: NDArray[np.float32]) -> None:
    """Set `weights` to exp((logits - peak) * scale)."""
    for start in range(0, len(logits), LANES):
        store(weights, start, exp((load(logits, start) - peak) * scale))


@kernel
def total(weights: NDArray[np.float32]) -> float:
    result = 0.0
    for block in range(0, len(weights), _SUM_BLOCK):
        sums = splat(0.0)
        for start in range(block, min(block + _SUM_BLOCK, len(weights)), LANES):
            sums += load(weights, start)
        result += sum_of(sums)
    return result


@kernel
def logarithm(number: float) -> float:
    return float(lane(log(splat(number)), 0))


@kernel
def keep_ahead_of(weights: NDArray[np.float32], token: int) -> None:
    """Zero all but the heavier tokens, and those as heavy with a lower id."""
    weight = weights[token]
    for start in range(0, len(weights), LANES):
        rivals = load(weights, start)
        ahead = (rivals > weight) | ((rivals == weight) & (lane_numbers() + start < token))
        store(weights, start, select(ahead, rivals, 0.0))


@kernel
def gumbel_max(weights: NDArray[np.float32], first_key: int, second_key: int) -> int:
    """The token with the highest log(weight) + Gumbel noise, which is the one with the lowest exponential / weight.

    An exponential is never below the uniform that it is made from, so few vectors need a logarithm to lose.
    """
    winner = 0
    earliest = math.inf
    for start in range(0, len(weights), LANES):
        bits = _scramble(_scramble(lane_numbers() + (start + first_key)) ^ second_key)
        uniform = minimum((to_floats(bits >> 1) + 0.5) * 2.0**-31, _JUST_BELOW_ONE)
        rates = load(weights, start)
        if any_of(uniform / rates < earliest):
            arrivals = _exponential(uniform) / rates
            first = min_of(arrivals)
            if first < earliest:
                winner = start + min_of(select(arrivals == first, lane_numbers(), LANES))
                earliest = first
    return winner


@inline
def _scramble(bits: Ints) -> Ints:
    """MurmurHash3's finaliser."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@inline
def _exponential(uniform: Floats) -> Floats:
    """-log(1 - uniform), corrected for the rounding of the difference: small values are the ones that win."""
    rest = 1.0 - uniform
    return maximum(select(rest == 1.0, uniform, log(rest) * uniform / (rest - 1.0)), uniform)
