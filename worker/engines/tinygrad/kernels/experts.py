"""Kernels that choose each token's experts, and add up what they give."""

import math

from shardctl.shared.models.blocks import Experts
from shardctl.worker.engines.tinygrad import language as k
from shardctl.worker.engines.tinygrad.language import Array, Value
from shardctl.worker.engines.tinygrad.memory import result_for


def route(logits: Array, block: Experts, choice_bias: Array | None, expert_scales: Array | None) -> tuple[Array, Array]:
    """Each row's choices, best first, and their shares of the result."""
    choices, shares = result_for(logits, block.active, dtype=k.INT), result_for(logits, block.active)
    _route(choices, shares, logits, choice_bias, expert_scales, block)
    return choices, shares


@k.kernel
def _route(
    choices: Array, shares: Array, logits: Array, choice_bias: Array | None, scales: Array | None, block: Experts
) -> None:
    (row,) = k.grid_of_rows(logits, threads=128)
    scores, merits = k.shared(k.FLOAT, block.count), k.shared(k.FLOAT, block.count)
    for expert in k.spread(block.count):
        score = k.sigmoid(logits[row, expert]) if block.scoring == "sigmoid" else _softmax(logits.at(row), expert)
        scores[expert] = score
        merit = score + choice_bias[expert] if choice_bias else score
        merits[expert] = k.where(merit.ne(merit), -math.inf, merit)  # NaN has no rank, and would leave a choice unset
    k.barrier()
    if block.active_groups < block.groups:
        _drop_groups(merits.reshape(block.groups, -1), block.active_groups)

    chosen = k.shared(k.INT, block.active)
    for expert in k.spread(block.count):
        rank = _rank(merits, expert)
        with k.when(rank < block.active):
            chosen[rank] = expert
    k.barrier()
    for choice in k.spread(block.active):
        share = scores[chosen[choice]] * block.scale
        if block.normalised:
            share = share / k.total_of(scores[chosen[other]] for other in range(block.active))
        choices[row, choice] = chosen[choice]
        shares[row, choice] = share * scales[chosen[choice]] if scales else share


def _softmax(logits: Array, expert: Value) -> Value:
    """As a reciprocal, which needs no maximum: a term that overflows makes the result rightly 0."""
    total = k.Variable(0.0)
    for other in k.loop(logits.size):
        total.value += k.exp(logits[other] - logits[expert])
    return 1 / total.value


def _drop_groups(merits: Array, active: int) -> None:
    """Rule out the experts of all but the best groups. A group is rated by the sum of its best two."""
    groups, size = merits.shape
    ratings = k.shared(k.FLOAT, groups)
    for group in k.spread(groups):
        best, second = k.Variable(-math.inf), k.Variable(-math.inf)
        for member in k.loop(size):
            second.value = k.maximum(second.value, k.minimum(best.value, merits[group, member]))
            best.value = k.maximum(best.value, merits[group, member])
        ratings[group] = best.value + second.value if size > 1 else best.value
    k.barrier()
    for expert in k.spread(merits.size):
        with k.when(_rank(ratings, expert // size) >= active):
            merits[expert // size, expert % size] = -math.inf
    k.barrier()


def _rank(values: Array, index: Value) -> Value:
    """How many are ahead of that value. Ties go to the lower index."""
    own = values[index]
    ahead = k.Variable(0)
    for other in k.loop(values.size):
        ahead.value += ((values[other] > own) | (values[other].eq(own) & (other < index))).cast(k.INT)
    return ahead.value


def combine(outputs: Array, shares: Array) -> Array:
    out = result_for(outputs, outputs.shape[1] // shares.shape[1])
    _combine(out, outputs.reshape(*shares.shape, -1), shares)
    return out


@k.kernel
def _combine(out: Array, outputs: Array, shares: Array) -> None:
    row, column = k.each(out, out.shape[1])
    out[row, column] = k.total_of(shares[row, each] * outputs[row, each, column] for each in range(shares.shape[1]))
