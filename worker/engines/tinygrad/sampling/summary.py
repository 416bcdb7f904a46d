"""The sampler's pass over the whole vocabulary, which leaves a few numbers for each block of tokens."""

import math
from typing import NamedTuple

from shardctl.worker.engines.tinygrad import language as k
from shardctl.worker.engines.tinygrad.language import FLOAT, INT, Array, Value
from shardctl.worker.engines.tinygrad.memory import result_for
from shardctl.worker.engines.tinygrad.sampling.adjustments import adjust
from shardctl.worker.engines.tinygrad.sampling.layout import DeviceTasks, Settings
from shardctl.worker.engines.tinygrad.sampling.race import Leader, below, speed, weight

BLOCK = 128  # tokens, which one warp reads at once
_BLOCKS_FOR_A_GROUP = 8  # so a single row of 128k has a group for nearly each multiprocessor of the largest cards


class Summary(NamedTuple):
    """The blocks of one task's logits. Weights and speeds are relative to the block's own peak."""

    adjusted: Array  # each token's logit after the mask, the bias and the penalties
    raw_peaks: Array  # of the model's own logits
    raw_totals: Array  # of exp(logit - peak); NaN if any logit is
    peaks: Array  # of the adjusted logits
    totals: Array  # of the weights
    winners: Array  # the fastest token
    winner_logits: Array
    winner_speeds: Array


class Summaries(NamedTuple):
    """A `Summary` for each task."""

    adjusted: Array
    blocks: Array  # by task, by field of the `Summary`, and by block

    def of(self, row: Value) -> Summary:
        summary = Summary(self.adjusted.at(row), *(self.blocks.at(row, field) for field in range(self.blocks.shape[1])))
        return summary._replace(winners=summary.winners.viewed_as(INT))


def padded(vocabulary: int) -> int:
    """That many tokens, rounded up to what whole groups read."""
    size = _tokens_for_a_group(vocabulary)
    return -(-vocabulary // size) * size


def logit_of(logits: Array, token: Value) -> Value:
    """Beyond the row's end it is -inf. The load has no condition, so that several can be in flight at once."""
    return k.minimum(logits[k.minimum(token, logits.size - 1)], k.where(token < logits.size, math.inf, -math.inf))


def summarise(logits: Array, tasks: DeviceTasks) -> Summaries:
    tokens = padded(logits.shape[1])
    blocks = result_for(tasks.settings, len(Summary._fields) - 1, tokens // BLOCK)
    summaries = Summaries(result_for(tasks.settings, tokens), blocks)
    _summarise_logits(summaries, logits, tasks)
    return summaries


def _tokens_for_a_group(vocabulary: int) -> int:
    return min(-(-vocabulary // BLOCK), _BLOCKS_FOR_A_GROUP) * BLOCK


@k.kernel
def _summarise_logits(summaries: Summaries, logits: Array, tasks: DeviceTasks) -> None:
    vocabulary = logits.shape[1]
    size = _tokens_for_a_group(vocabulary)
    blocks = size // BLOCK
    row, stretch = k.grid_of_rows(tasks.settings, padded(vocabulary) // size, threads=32 * blocks)
    settings = tasks.settings_of(row)
    first_token = stretch * size
    raw = k.shared(FLOAT, size)
    adjusted = k.shared(FLOAT, size)
    for place in k.spread(size, unroll=4):
        logit = logit_of(logits.at(row), first_token + place)
        raw[place] = logit
        adjusted[place] = logit
    k.barrier()
    with k.when(settings.extras > 0):
        adjust(adjusted, first_token, tasks, tasks.extras_of(settings))
    for turn in k.loop(blocks // k.warps()):
        own = turn * k.warps() + k.warp()
        own_raw, own_adjusted = (each.reshape(blocks, BLOCK).at(own) for each in (raw, adjusted))
        _summarise_block(summaries.of(row), stretch * blocks + own, own_raw, own_adjusted, settings)


def _summarise_block(summary: Summary, block: Value, raw: Array, adjusted: Array, settings: Settings) -> None:
    """By one warp."""
    raw_peak = _peak(raw)
    peak = _peak(adjusted)
    raw_total = k.Variable(0.0)
    total = k.Variable(0.0)
    leader = Leader()
    for place in k.spread_over_warp(BLOCK, unroll=4):
        token = block * BLOCK + place
        logit = adjusted[place]
        summary.adjusted[token] = logit
        own_weight = weight(logit, peak, settings)
        raw_total.value += k.exp(below(raw[place], raw_peak))
        total.value += own_weight
        leader.consider(token, speed(token, own_weight, settings), is_eligible=own_weight > 0)
    winner, winner_speed = leader.among(k.over_warp)
    fields = (
        (summary.raw_peaks, raw_peak),
        (summary.raw_totals, k.warp_sum(raw_total.value)),
        (summary.peaks, peak),
        (summary.totals, k.warp_sum(total.value)),
        (summary.winners, winner),
        (summary.winner_logits, adjusted[winner % BLOCK]),
        (summary.winner_speeds, k.maximum(winner_speed, 0.0)),
    )
    with k.when(k.lane().eq(0)):
        for array, value in fields:
            array[block] = value


def _peak(logits: Array) -> Value:
    """NaN is passed over."""
    peak = k.Variable(-math.inf)
    for place in k.spread_over_warp(BLOCK, unroll=4):
        peak.value = k.maximum(peak.value, logits[place])
    return k.warp_max(peak.value)
