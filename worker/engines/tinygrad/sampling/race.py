"""Gumbel-max as a race: a token's speed is its weight over an exponential variate, and the fastest is drawn."""

import math
from collections.abc import Callable

from shardctl.worker.engines.tinygrad import language as k
from shardctl.worker.engines.tinygrad.language import FLOAT, WORD, Value
from shardctl.worker.engines.tinygrad.language.reductions import Combine
from shardctl.worker.engines.tinygrad.sampling.layout import Settings
from shardctl.worker.sampling.rules import LARGEST

NO_TOKEN = 2**31 - 1

_JUST_BELOW_ONE = 1 - 2**-24
# Below this, 1 - uniform would lose the bits that decide the race, and a series of so many terms is exact.
_SERIES_LIMIT = 1 / 8
_SERIES_TERMS = 8


def weight(logit: Value, peak: Value, settings: Settings) -> Value:
    """A probability, scaled so that the peak weighs 1. For a greedy task, all that is lower weighs less."""
    scale = k.where(settings.scale > 0, settings.scale, LARGEST)
    return k.exp2(below(logit, peak) * scale)


def below(logit: Value, peak: Value) -> Value:
    """Their difference, which is not NaN if both are infinite."""
    return logit - peak.clip(-LARGEST, LARGEST)


def speed(token: Value, weight: Value, settings: Settings) -> Value:
    bits = _scramble(token.bitcast(WORD) + settings.first_key.bitcast(WORD))
    bits = _scramble(bits ^ settings.second_key.bitcast(WORD))
    uniform = k.minimum(((bits >> 1).cast(FLOAT) + 0.5) * 2.0**-31, _JUST_BELOW_ONE)
    return k.where(settings.scale > 0, weight / _exponential(uniform), weight)


class Leader:
    """The token with the highest score that a thread has been shown. Among equals it is the lowest."""

    def __init__(self) -> None:
        self._score = k.Variable(-math.inf)
        self._token = k.Variable(NO_TOKEN)

    def consider(self, token: Value, score: Value, is_eligible: Value) -> None:
        best = self._score.value
        leader = self._token.value
        leads = is_eligible & ((score > best) | (score.eq(best) & (token < leader)))
        self._score.value = k.where(leads, score, best)
        self._token.value = k.where(leads, token, leader)

    def among(self, threads: Callable[[Combine, Value], Value]) -> tuple[Value, Value]:
        """The token and the score that lead `k.over_warp` or `k.over_group`."""
        own = self._score.value
        best = threads(k.maximum, own)
        return threads(k.minimum, k.where(own.eq(best), self._token.value, NO_TOKEN)), best


def _scramble(bits: Value) -> Value:
    """MurmurHash3's finaliser."""
    bits = (bits ^ bits >> 16) * 0x85EBCA6B
    bits = (bits ^ bits >> 13) * 0xC2B2AE35
    return bits ^ bits >> 16


def _exponential(uniform: Value) -> Value:
    """-log(1 - uniform)."""
    series = k.constant(0.0)
    for power in range(_SERIES_TERMS, 0, -1):
        series = (series + 1 / power) * uniform
    return k.where(uniform < _SERIES_LIMIT, series, -k.log(1 - uniform))
