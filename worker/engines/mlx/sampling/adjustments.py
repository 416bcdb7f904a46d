"""The mask, the bias and the penalties of one task."""

import math
from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from shardctl.worker.core.shard import SampleTask
from shardctl.worker.sampling.rules import LARGEST, as_factor, biases_of, penalty_starts


def needs_adjusting(task: SampleTask) -> bool:
    return task.given is None and bool(task.mask or task.sampling.logit_bias or task.sampling.needs_history)


def adjusted(logits: mx.array, task: SampleTask, pending: Sequence[mx.array]) -> mx.array:
    """One row, in the host sampler's order. `pending` are the tokens that follow the history, an array for each."""
    if task.mask:
        allowed = np.unpackbits(np.frombuffer(task.mask, np.uint8), count=logits.size, bitorder="little")
        logits = mx.where(mx.array(allowed.view(np.bool_)), logits, -math.inf)
    if task.sampling.logit_bias:
        tokens, values = biases_of(task)
        biases = mx.zeros_like(logits).at[mx.array(tokens)].add(mx.array(values))
        logits = _saturated(logits + biases, mx.minimum(logits, biases))
    if task.sampling.needs_history:
        logits = _penalised(logits, task, pending)
    return logits


def _penalised(logits: mx.array, task: SampleTask, pending: Sequence[mx.array]) -> mx.array:
    sampling = task.sampling
    history = mx.concatenate([mx.array(np.frombuffer(task.history, "<i4").copy()), *pending])
    first_seen, first_counted = penalty_starts(task, history.size)
    if sampling.repetition_penalty != 1:
        penalty = sampling.repetition_penalty
        scaled = mx.where(logits < 0, logits * as_factor(penalty), logits / as_factor(penalty))
        logits = mx.where(_counts(history[first_seen:], logits.size) > 0, _saturated(scaled, logits), logits)
    if sampling.presence_penalty or sampling.frequency_penalty:
        counts = _counts(history[first_counted:], logits.size)
        penalties = counts * sampling.frequency_penalty + sampling.presence_penalty
        logits = mx.where(counts > 0, _saturated(logits - penalties, logits), logits)
    return logits


def _counts(tokens: mx.array, vocabulary: int) -> mx.array:
    """How often each token occurs. MLX checks no index, so any id outside the vocabulary goes to a spare place."""
    places = mx.where((tokens >= 0) & (tokens < vocabulary), tokens, vocabulary)
    return mx.zeros(vocabulary + 1, mx.int32).at[places].add(1)[:vocabulary]


def _saturated(result: mx.array, operand: mx.array) -> mx.array:
    """So that only what was ruled out is infinite."""
    return mx.where(operand == -math.inf, operand, mx.clip(result, -LARGEST, LARGEST))
