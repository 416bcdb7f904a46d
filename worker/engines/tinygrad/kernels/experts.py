"""Kernels that choose each token's experts, and add up what they give."""

import math

from tinygrad import Tensor, UOp, dtypes

from shardctl.shared.models.blocks import Experts
from shardctl.worker.engines.tinygrad.kernels.elementwise import add, sigmoid
from shardctl.worker.engines.tinygrad.kernels.loops import Loops, as_index, launch, result_for, rows_in


def route(
    logits: Tensor, block: Experts, choice_bias: Tensor | None, expert_scales: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Each row's choices, best first, and their shares of the result."""
    scores = sigmoid(logits) if block.scoring == "sigmoid" else launch(_softmax, result_for(logits), logits)
    merits = scores if choice_bias is None else add(scores, choice_bias)
    if block.active_groups < block.groups:
        ratings = launch(_rate_groups, result_for(merits, block.groups), merits)
        merits = launch(_drop_groups, result_for(merits), merits, ratings, active=block.active_groups)
    ranks = launch(_rank, result_for(merits, dtype="int32"), merits)
    choices = launch(_choose, result_for(ranks, block.active, "int32"), ranks)
    any_scales = [] if expert_scales is None else [expert_scales]
    out = result_for(choices)
    return choices, launch(_share, out, scores, choices, *any_scales, normalised=block.normalised, scale=block.scale)


def _softmax(loops: Loops, out: UOp, logits: UOp) -> UOp:
    """As a reciprocal, which needs no maximum: a term that overflows makes the result rightly 0."""
    row, expert = loops.each(rows_in(out), out.shape[1])
    others = loops.terms(out.shape[1])
    return out[row, expert].store(1 / others.sum((logits[row, others.index] - logits[row, expert]).exp()))


def _rate_groups(loops: Loops, ratings: UOp, merits: UOp) -> UOp:
    """By the sum of their best two."""
    size = merits.shape[1] // ratings.shape[1]
    row, group = loops.each(rows_in(ratings), ratings.shape[1])
    first = loops.terms(size)
    gap = loops.terms(max(size - 1, 1))
    second = (first.index + 1 + gap.index) % size
    pair = merits[row, group * size + first.index] + merits[row, group * size + second]
    return ratings[row, group].store(gap.max(pair, first))


def _drop_groups(loops: Loops, out: UOp, merits: UOp, ratings: UOp, active: int) -> UOp:
    row, expert = loops.each(rows_in(out), out.shape[1])
    group = expert // (out.shape[1] // ratings.shape[1])
    return out[row, expert].store((_rank_of(loops, ratings, row, group) < active).where(merits[row, expert], -math.inf))


def _rank(loops: Loops, ranks: UOp, merits: UOp) -> UOp:
    row, expert = loops.each(rows_in(ranks), ranks.shape[1])
    return ranks[row, expert].store(_rank_of(loops, merits, row, expert))


def _rank_of(loops: Loops, values: UOp, row: UOp, column: UOp) -> UOp:
    """How many in its row are ahead of that value. Ties go to the lower column."""
    others = loops.terms(values.shape[1])
    own = values[row, column]
    other = values[row, others.index]
    is_ahead = (other > own) | (other.eq(own) & (others.index < column))
    return others.sum(is_ahead.cast(dtypes.int32))


def _choose(loops: Loops, choices: UOp, ranks: UOp) -> UOp:
    row, choice = loops.each(rows_in(choices), choices.shape[1])
    experts = loops.terms(ranks.shape[1])
    is_chosen = ranks[row, experts.index].eq(choice.cast(dtypes.int32))
    return choices[row, choice].store(experts.max(is_chosen.where(experts.index.cast(dtypes.int32), 0)))


def _share(
    loops: Loops, shares: UOp, scores: UOp, choices: UOp, scales: UOp | None = None, *, normalised: bool, scale: float
) -> UOp:
    row, choice = loops.each(rows_in(shares), shares.shape[1])
    expert = as_index(choices[row, choice], scores.shape[1])
    share = scores[row, expert] * scale
    if normalised:
        chosen = loops.terms(choices.shape[1])
        share = share / chosen.sum(scores[row, as_index(choices[row, chosen.index], scores.shape[1])])
    return shares[row, choice].store(share if scales is None else share * scales[expert])


def add_chosen_bias(x: Tensor, biases: Tensor, choices: Tensor) -> Tensor:
    """A row of `x` has a stretch for each choice, and `biases` one for each expert."""
    return launch(_add_chosen_bias, result_for(x), x, biases, choices)


def _add_chosen_bias(loops: Loops, out: UOp, x: UOp, biases: UOp, choices: UOp) -> UOp:
    size = out.shape[1] // choices.shape[1]
    row, choice, within = loops.each(rows_in(out), choices.shape[1], size)
    expert = as_index(choices[row, choice], biases.shape[0] // size)
    column = choice * size + within
    return out[row, column].store(x[row, column] + biases[expert * size + within])


def combine(outputs: Tensor, shares: Tensor) -> Tensor:
    return launch(_combine, result_for(outputs, outputs.shape[1] // shares.shape[1]), outputs, shares)


def _combine(loops: Loops, out: UOp, outputs: UOp, shares: UOp) -> UOp:
    row, column = loops.each(rows_in(out), out.shape[1])
    choices = loops.terms(shares.shape[1])
    value = outputs[row, choices.index * out.shape[1] + column]
    return out[row, column].store(choices.sum(shares[row, choices.index] * value))
