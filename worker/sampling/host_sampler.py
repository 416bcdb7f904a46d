"""Picking tokens: a pure function of the logits and the tasks, with the same bits on every machine.

NumPy does what is exact (comparing, selecting, single roundings). Sums, exponentials and logarithms, whose results
would depend on the instruction set, are left to the kernels.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.protocol.steps import Sample, Sampling
from shardctl.worker.core.shard import SampleTask
from shardctl.worker.engines.cpu.kernels import sampler
from shardctl.worker.sampling import rules

Logits = NDArray[np.float32]


def sample(logits: Logits, tasks: Sequence[SampleTask]) -> list[Sample]:
    """Answer each task from its row of `logits`, in order. Raises ValueError if a row is no distribution."""
    rows = np.require(logits, np.float32, ["C_CONTIGUOUS", "ALIGNED"])
    return [_sample_row(row, task) for row, task in zip(rows, tasks, strict=True)]


def warm_up() -> None:
    """Compile or load every kernel, so that no request waits for one."""
    sample(np.zeros((1, 2), np.float32), [SampleTask(0, 0, Sampling(top_p=0.5))])


def _sample_row(logits: Logits, task: SampleTask) -> Sample:
    best = int(logits.argmax())  # the first NaN, if there is one
    peak = float(logits[best])
    rules.check_peak(task, peak)
    rules.check_tokens(task, len(logits))
    log_total = sampler.logarithm(sampler.total(_weights(logits, peak, temperature=1.0)))

    def logprob(token: int) -> float:
        return float(logits[token]) - peak - log_total

    token = _choose(logits, best, task) if task.given is None else task.given
    if not task.top_logprobs:
        return Sample(token, logprob(token))
    top = _highest(logits, task.top_logprobs)
    ranked = top[np.argsort(-logits[top], kind="stable")].tolist()
    return Sample(token, logprob(token), top=tuple((each, logprob(each)) for each in ranked))


def _choose(logits: Logits, best: int, task: SampleTask) -> int:
    sampling = task.sampling
    if sampling.logit_bias or sampling.needs_history or task.mask:
        logits = _adjusted(logits, task)
        best = int(logits.argmax())
        if logits[best] == -math.inf:
            raise rules.all_ruled_out(task)
    if sampling.temperature == 0:
        return best
    if 0 < sampling.top_k < len(logits):
        top = _highest(logits, sampling.top_k)
        masked = np.full_like(logits, -math.inf)
        masked[top] = logits[top]
        logits = masked
    weights = _weights(logits, float(logits[best]), sampling.temperature)
    nucleus = sampling.top_p * sampler.total(weights) if sampling.top_p < 1 else math.inf
    if sampling.min_p > 0:
        is_likely = weights >= min(sampling.min_p, 1)
        np.multiply(weights, is_likely, out=weights)  # a mask; several times faster than assigning through it
    return _sample_nucleus(weights, nucleus, rules.noise_keys(task))


def _weights(logits: Logits, peak: float, temperature: float) -> NDArray[np.float32]:
    """Probabilities, scaled so that the best token weighs 1."""
    padded = sampler.in_whole_vectors(logits)
    weights = np.empty_like(padded)
    sampler.weigh(padded, peak, rules.as_factor(1 / temperature), weights)
    return weights


def _sample_nucleus(weights: NDArray[np.float32], nucleus: float, keys: tuple[int, ...]) -> int:
    """Gumbel-max over the fewest heaviest tokens that weigh `nucleus` together, without finding out which they are.

    If the winner among all is one of them, it is their winner too. If not, no lighter token is one of them either, and
    the heavier ones race again with the same noise. That takes about 1 + ln(1 / top_p) rounds.
    """
    while True:
        winner = sampler.gumbel_max(weights, *keys)
        if nucleus == math.inf:
            return winner
        sampler.keep_ahead_of(weights, winner)
        ahead = sampler.total(weights)
        if ahead == 0 or ahead < nucleus:
            return winner


def _adjusted(logits: Logits, task: SampleTask) -> Logits:
    """A copy with the mask, the bias and the penalties applied."""
    sampling = task.sampling
    adjusted = logits.copy()
    if task.mask:
        allowed = np.unpackbits(np.frombuffer(task.mask, np.uint8), count=len(logits), bitorder="little")
        adjusted[allowed == 0] = -math.inf

    def store(tokens: NDArray[np.int32], values: NDArray[np.floating]) -> None:
        adjusted[tokens] = rules.saturated(values)

    if sampling.logit_bias:
        biases = dict(sampling.logit_bias)
        biased = np.array(list(biases), np.int32)
        store(biased, adjusted[biased] + np.array(list(biases.values()), np.float64))
    history = np.frombuffer(task.history, "<i4")
    first_seen, first_counted = rules.penalty_starts(task, len(history))
    counted = history[first_counted:]
    history = history[first_seen:]
    if sampling.repetition_penalty != 1:
        seen = adjusted[history].astype(np.float64)
        store(history, np.where(seen < 0, seen * sampling.repetition_penalty, seen / sampling.repetition_penalty))
    if sampling.presence_penalty or sampling.frequency_penalty:
        repeated, counts = np.unique(counted, return_counts=True)
        penalties = counts.astype(np.float64) * sampling.frequency_penalty + sampling.presence_penalty
        store(repeated, adjusted[repeated] - penalties)
    return adjusted


def _highest(logits: Logits, count: int) -> NDArray[np.int32]:
    """The ids of the `count` highest logits, ascending. Among equals, the lowest ids."""
    cut = max(len(logits) - count, 0)
    threshold = np.partition(logits, cut)[cut]
    chosen = logits > threshold
    ties = np.flatnonzero(logits == threshold)
    chosen[ties[: count - np.count_nonzero(chosen)]] = True
    return np.flatnonzero(chosen).astype(np.int32)
