"""Kernels that choose each token's experts, and add up what they give."""

import math
from collections.abc import Callable
from typing import NamedTuple

from shardctl.shared.models.blocks import Experts
from shardctl.worker.engines.tinygrad import language as k
from shardctl.worker.engines.tinygrad.kernels.elementwise import Residual
from shardctl.worker.engines.tinygrad.language import Array, Value
from shardctl.worker.engines.tinygrad.memory import result_for

_MOST_THREADS = 512


class SharedExpert(NamedTuple):
    """The outputs of the expert that every token passes through."""

    outputs: Array
    gates: Array | None  # one for each row, whose sigmoid scales them


def route(logits: Array, block: Experts, choice_bias: Array | None, expert_scales: Array | None) -> tuple[Array, Array]:
    """Each row's choices, best first, and their shares of the result."""
    choices, shares = result_for(logits, block.active, dtype=k.INT), result_for(logits, block.active)
    _route(choices, shares, logits, choice_bias, expert_scales, block)
    return choices, shares


@k.kernel
def _route(
    choices: Array, shares: Array, logits: Array, choice_bias: Array | None, scales: Array | None, block: Experts
) -> None:
    (row,) = k.grid_of_rows(logits, threads=min(32 * -(-block.count // 32), _MOST_THREADS))
    scores, merits = k.shared(k.FLOAT, block.count), k.shared(k.FLOAT, block.count)
    score_of = k.sigmoid if block.scoring == "sigmoid" else _softmax(logits.at(row))
    for expert in k.spread(block.count):
        score = score_of(logits[row, expert])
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


def _softmax(logits: Array) -> Callable[[Value], Value]:
    """The function that turns one of these logits into its share."""
    own_greatest, own_total = k.Variable(-math.inf), k.Variable(0.0)
    for expert in k.spread(logits.size):
        own_greatest.value = k.maximum(own_greatest.value, logits[expert])
    greatest = k.group_max(own_greatest.value)
    for expert in k.spread(logits.size):
        own_total.value += k.exp(logits[expert] - greatest)
    total = k.group_sum(own_total.value)
    return lambda logit: k.exp(logit - greatest) / total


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
    for other in k.loop(values.size, unroll=16):
        ahead.value += ((values[other] > own) | (values[other].eq(own) & (other < index))).cast(k.INT)
    return ahead.value


def combine(
    outputs: Array, shares: Array, shared: SharedExpert | None = None, residual: Residual | None = None
) -> Array:
    out = result_for(outputs, outputs.shape[1] // shares.shape[1])
    _combine(out, outputs.reshape(*shares.shape, -1), shares, shared, residual)
    return out


@k.kernel
def _combine(out: Array, outputs: Array, shares: Array, shared: SharedExpert | None, residual: Residual | None) -> None:
    row, column = k.each(out, out.shape[1])
    total = k.total_of(shares[row, each] * outputs[row, each, column] for each in range(shares.shape[1]))
    if shared:
        total += shared.outputs[row, column] * (k.sigmoid(shared.gates[row, 0]) if shared.gates else 1)
    out[row, column] = residual.plus(total, row, column) if residual else total
