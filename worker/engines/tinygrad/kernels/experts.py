"""Kernels that choose each token's experts, and add up what they give."""

from tinygrad import Tensor, UOp, dtypes

from shardctl.shared.models.blocks import Experts
from shardctl.worker.engines.tinygrad.kernels.loops import Loops, as_index, launch, result_for, rows_in


def route(scores: Tensor, experts: Experts) -> tuple[Tensor, Tensor]:
    """Each row's choices, best first, and their shares of the result."""
    ranks = launch(_rank, result_for(scores, dtype="int32"), scores)
    choices = launch(_choose, result_for(scores, experts.active, "int32"), ranks)
    softmax_size = experts.active if experts.normalised else experts.count
    return choices, launch(_share, result_for(choices), scores, ranks, choices, softmax_size=softmax_size)


def _rank(loops: Loops, ranks: UOp, scores: UOp) -> UOp:
    """Ties go to the lower number."""
    row, expert = loops.each(rows_in(ranks), ranks.shape[1])
    others = loops.terms(ranks.shape[1])
    own = scores[row, expert]
    other = scores[row, others.index]
    is_ahead = (other > own) | (other.eq(own) & (others.index < expert))
    return ranks[row, expert].store(others.sum(is_ahead.cast(dtypes.int32)))


def _choose(loops: Loops, choices: UOp, ranks: UOp) -> UOp:
    row, choice = loops.each(rows_in(choices), choices.shape[1])
    experts = loops.terms(ranks.shape[1])
    is_chosen = ranks[row, experts.index].eq(choice.cast(dtypes.int32))
    return choices[row, choice].store(experts.max(is_chosen.where(experts.index.cast(dtypes.int32), 0)))


def _share(loops: Loops, shares: UOp, scores: UOp, ranks: UOp, choices: UOp, softmax_size: int) -> UOp:
    """A softmax over the best `softmax_size`."""
    row, choice = loops.each(rows_in(shares), shares.shape[1])
    experts = loops.terms(scores.shape[1])
    own, best = (scores[row, as_index(choices[row, each], scores.shape[1])] for each in (choice, 0))
    weight = (ranks[row, experts.index] < softmax_size).where((scores[row, experts.index] - best).exp(), 0.0)
    return shares[row, choice].store((own - best).exp() / experts.sum(weight))


def combine(outputs: Tensor, shares: Tensor) -> Tensor:
    return launch(_combine, result_for(outputs, outputs.shape[1] // shares.shape[1]), outputs, shares)


def _combine(loops: Loops, out: UOp, outputs: UOp, shares: UOp) -> UOp:
    row, column = loops.each(rows_in(out), out.shape[1])
    choices = loops.terms(shares.shape[1])
    value = outputs[row, choices.index * out.shape[1] + column]
    return out[row, column].store(choices.sum(shares[row, choices.index] * value))
