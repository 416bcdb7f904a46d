"""Drawing a token from each row of adjusted logits."""

import math
from collections.abc import Sequence
from functools import partial

import mlx.core as mx

from shardctl.shared.protocol.steps import Sampling
from shardctl.worker.core.shard import SampleTask
from shardctl.worker.engines.mlx.sampling.sums import remaining_totals
from shardctl.worker.sampling.rules import RULED_OUT, as_factor, noise_keys

_JUST_BELOW_ONE = 1 - 2**-24


def draw(logits: mx.array, tasks: Sequence[SampleTask]) -> mx.array:
    """A column of tokens. Whatever the logits, each is one of the vocabulary or `RULED_OUT`."""
    tokens = logits.argmax(axis=1, keepdims=True)
    peaks = mx.take_along_axis(logits, tokens, axis=1)
    if any(task.sampling.temperature for task in tasks):
        is_greedy = _column([task.sampling.temperature == 0 for task in tasks], mx.bool_)
        tokens = mx.where(is_greedy, tokens, _gumbel_max(logits, peaks, tasks))
    return mx.where(peaks == -math.inf, RULED_OUT, tokens.astype(mx.int32))


def ranking(logits: mx.array) -> mx.array:
    """Each row's tokens by falling logit. The sort is stable, so among equals the lowest id is first."""
    return mx.argsort(-logits, axis=1)


def _gumbel_max(logits: mx.array, peaks: mx.array, tasks: Sequence[SampleTask]) -> mx.array:
    samplings = [task.sampling for task in tasks]
    vocabulary = logits.shape[1]
    scales = _column([as_factor(1 / (each.temperature or 1)) for each in samplings], mx.float32)
    weights = mx.exp((logits - peaks) * scales)
    tokens = mx.broadcast_to(mx.arange(vocabulary, dtype=mx.uint32), logits.shape)
    if any(each.temperature and (each.top_p < 1 or 0 < each.top_k < vocabulary) for each in samplings):
        tokens = ranking(logits)
        weights = _top_k_and_p(mx.take_along_axis(weights, tokens, axis=1), samplings)
    keys = mx.array([noise_keys(task) for task in tasks], mx.int32).view(mx.uint32)
    min_p = _column([min(each.min_p, 1) for each in samplings], mx.float32)
    speeds = _speeds(tokens, weights, min_p, keys[:, :1], keys[:, 1:])
    return mx.take_along_axis(tokens, speeds.argmax(axis=1, keepdims=True), axis=1)


def _top_k_and_p(weights: mx.array, samplings: Sequence[Sampling]) -> mx.array:
    """Falling weights, with zeros for those that either filter drops."""
    vocabulary = weights.shape[1]
    top_k = _column([each.top_k if 0 < each.top_k < vocabulary else vocabulary for each in samplings], mx.int32)
    top_p = _column([min(each.top_p, 1) for each in samplings], mx.float32)
    ranks = mx.arange(vocabulary)
    weights = mx.where(ranks < top_k, weights, 0)
    rest = remaining_totals(weights)
    total = rest[:, :1]
    is_in_nucleus = (total - rest < top_p * total) | (ranks == 0) | (top_p == 1)
    return mx.where(is_in_nucleus, weights, 0)


@partial(mx.compile, shapeless=True)
def _speeds(
    tokens: mx.array, weights: mx.array, min_p: mx.array, first_key: mx.array, second_key: mx.array
) -> mx.array:
    """Each weight over an exponential variate. The highest of these has the highest log(weight) + Gumbel noise."""
    bits = _scramble(_scramble(tokens + first_key) ^ second_key)
    uniform = mx.minimum(((bits >> 1).astype(mx.float32) + 0.5) * 2.0**-31, _JUST_BELOW_ONE)
    return mx.where(weights >= min_p, weights / -mx.log1p(-uniform), 0)


def _scramble(bits: mx.array) -> mx.array:
    """MurmurHash3's finaliser."""
    bits = (bits ^ bits >> 16) * mx.array(0x85EBCA6B, mx.uint32)
    bits = (bits ^ bits >> 13) * mx.array(0xC2B2AE35, mx.uint32)
    return bits ^ bits >> 16


def _column(values: Sequence[float], dtype: mx.Dtype) -> mx.array:
    return mx.array([[value] for value in values], dtype)
