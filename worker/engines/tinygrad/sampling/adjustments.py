"""The mask, the bias and the penalties. A group applies them to consecutive logits that it holds in shared memory."""

import math
from collections.abc import Iterator

from shardctl.worker.engines.tinygrad import language as k
from shardctl.worker.engines.tinygrad.language import FLOAT, INT, Array, Value
from shardctl.worker.engines.tinygrad.sampling.layout import DeviceTasks, Extras
from shardctl.worker.sampling.rules import LARGEST

_UNSEEN = -1


def adjust(logits: Array, first_token: Value, tasks: DeviceTasks, extras: Extras) -> None:
    """In the host sampler's order. There must be a barrier before it, and it ends with one."""
    with k.when(extras.mask > 0):
        for place in k.spread(logits.size):
            token = first_token + place
            is_allowed = (tasks.extras[extras.mask + token // 32] >> token % 32 & 1).ne(0)
            logits[place] = k.where(is_allowed, logits[place], -math.inf)
        k.barrier()
    for place, word in _own_pairs(tasks.extras, extras.biases, extras.bias_count, first_token, logits.size):
        logit = logits[place]
        bias = word.bitcast(FLOAT)
        logits[place] = _saturated(logit + bias, k.minimum(logit, bias))
    k.barrier()
    with k.when(extras.repeat_count + extras.pending_count > 0):
        counts = _count_repeats(tasks, extras, first_token, logits.size)
        for place in k.spread(logits.size):
            logits[place] = _penalised(logits[place], counts[place], extras)
        k.barrier()


def _count_repeats(tasks: DeviceTasks, extras: Extras, first_token: Value, size: int) -> Array:
    """How often each of the group's tokens counts, or `_UNSEEN`."""
    counts = k.shared(INT, size)
    for place in k.spread(size):
        counts[place] = _UNSEEN
    k.barrier()
    for place, count in _own_pairs(tasks.extras, extras.repeats, extras.repeat_count, first_token, size):
        counts[place] = count
    k.barrier()
    with k.when(k.thread().eq(0)):  # they are few, and a token may be among them twice
        for index in k.loop(extras.pending_count):
            pair = extras.repeats + 2 * (extras.repeat_count + index)
            place = tasks.results[tasks.extras[pair]] - first_token
            with k.when((place >= 0) & (place < size)):
                counts[place] = k.maximum(counts[place], 0) + tasks.extras[pair + 1]
    k.barrier()
    return counts


def _own_pairs(
    words: Array, start: Value, count: Value, first_token: Value, size: int
) -> Iterator[tuple[Value, Value]]:
    """Of pairs of a token and a word, those whose token is the group's, with its place there."""
    for index in k.spread(count):
        place = words[start + 2 * index] - first_token
        with k.when((place >= 0) & (place < size)):
            yield place, words[start + 2 * index + 1]


def _penalised(logit: Value, count: Value, extras: Extras) -> Value:
    factor = k.where(logit < 0, extras.repetition_penalty, extras.inverse_repetition_penalty)
    scaled = k.where(count.eq(_UNSEEN), logit, _saturated(logit * factor, logit))
    penalty = count.cast(FLOAT) * extras.frequency_penalty + extras.presence_penalty
    return k.where(count > 0, _saturated(scaled - penalty, logit), scaled)


def _saturated(result: Value, operand: Value) -> Value:
    """So that only what was ruled out is infinite."""
    return k.where(operand.eq(-math.inf), operand, result.clip(-LARGEST, LARGEST))
