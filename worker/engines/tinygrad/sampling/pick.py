"""The kernel in which one group picks a task's token, from the summary of its logits."""

import math
from dataclasses import dataclass

from shardctl.worker.engines.tinygrad import language as k
from shardctl.worker.engines.tinygrad.language import INT, Array, Value
from shardctl.worker.engines.tinygrad.sampling.layout import DeviceTasks, Result, Settings
from shardctl.worker.engines.tinygrad.sampling.race import NO_TOKEN, below, speed, weight
from shardctl.worker.engines.tinygrad.sampling.search import BlockList, Cut, cut_after, floor_of_highest
from shardctl.worker.engines.tinygrad.sampling.summary import BLOCK, Summaries, Summary
from shardctl.worker.sampling.rules import LARGEST, RULED_OUT

_MOST_WARPS = 16
# A nucleus takes about 1 + ln(1 / top_p) races, and at worst 1 + ln(vocabulary). This many have a chance below 1e-20.
_MOST_RACES = 64


@k.kernel
def pick_tokens(tasks: DeviceTasks, logits: Array, summaries: Summaries) -> None:
    """Write each task's `Result`. Whatever the logits, its token is one of the vocabulary or `RULED_OUT`."""
    block_count = summaries.blocks.shape[2]
    (row,) = k.grid_of_rows(tasks.settings, threads=32 * min(block_count, _MOST_WARPS))
    settings = tasks.settings_of(row)
    extras = tasks.extras_of(settings)
    summary = summaries.of(row)
    blocks = BlockList(block_count)
    raw_peak = _highest(summary.raw_peaks)
    raw_total = k.Variable(0.0)
    for block in k.spread(block_count, unroll=4):
        raw_total.value += summary.raw_totals[block] * k.exp(below(summary.raw_peaks[block], raw_peak))
    total = k.group_sum(raw_total.value)
    is_distribution = (total > 0) & (total < math.inf)

    peak = _highest(summary.peaks)
    chosen = k.Variable(extras.given)
    with k.when(is_distribution & (extras.given < 0) & (peak > -math.inf)):
        chosen.value = _Draw(summary, settings, peak, blocks).token()
    token = k.where((chosen.value >= 0) & (chosen.value < logits.shape[1]), chosen.value, RULED_OUT)
    with k.when(k.thread().eq(0)):
        tasks.set_result(settings, Result(token, logits[row, k.maximum(token, 0)], raw_peak, total))

    with k.when(is_distribution & (extras.top_logprobs > 0)):
        floor = floor_of_highest(summary.raw_peaks, raw_peak, extras.top_logprobs)
        blocks.select(lambda block: (summary.raw_peaks[block] >= floor) | floor.eq(-LARGEST))
        _report_top(tasks, settings, extras.top_logprobs, logits.at(row), blocks)


@dataclass(frozen=True)
class _Draw:
    """The drawing of one token, from adjusted logits of which the highest is `peak`."""

    summary: Summary
    settings: Settings
    peak: Value
    blocks: BlockList

    def token(self) -> Value:
        """If the fastest token is outside the nucleus, so is all behind it, and those ahead of it race again."""
        top_k, total = self._top_k()
        cut_logit = k.Variable(top_k.logit)
        cut_token = k.Variable(top_k.last_token)
        winner = k.Variable(RULED_OUT)
        races_left = k.Variable(_MOST_RACES)
        goes_on = k.Variable(races_left.value > 0)
        with k.repeat_while(goes_on):
            winner.value = self._fastest(Cut(cut_logit.value, cut_token.value))
            is_outside = k.Variable(0)
            with k.when((self.settings.top_p < 1) & winner.value.ne(NO_TOKEN)):
                ahead = Cut(self.summary.adjusted[winner.value], winner.value - 1)
                self.blocks.select(lambda block: ahead.admits(block * BLOCK, self.summary.peaks[block]))
                mass = self._mass(ahead)
                is_outside.value = ((mass > 0) & (mass >= self.settings.top_p * total)).cast(INT)
                cut_logit.value, cut_token.value = ahead
            races_left.value -= 1
            goes_on.value = (is_outside.value > 0) & (races_left.value > 0)
        return winner.value

    def _top_k(self) -> tuple[Cut, Value]:
        """Where top-k cuts, and what the tokens before that weigh."""
        summary = self.summary
        own = k.Variable(0.0)
        for block in k.spread(summary.peaks.size, unroll=4):
            own.value += summary.totals[block] * self._weight(summary.peaks[block])
        total = k.Variable(k.group_sum(own.value))
        logit = k.Variable(-LARGEST)
        last_token = k.Variable(NO_TOKEN)
        with k.when(self.settings.top_k > 0):
            cut = cut_after(self.blocks, summary.adjusted, summary.peaks, self.peak, self.settings.top_k)
            logit.value, last_token.value = cut
            total.value = self._mass(cut)
        return Cut(logit.value, last_token.value), total.value

    def _fastest(self, cut: Cut) -> Value:
        """Among the tokens that the cut and min-p admit. A block whose winner is slower than one of them has none."""
        summary = self.summary

        def is_eligible(token: Value, logit: Value) -> Value:
            return cut.admits(token, logit) & (self._weight(logit) >= self.settings.min_p)

        def speed_of_block(block: Value) -> Value:
            return summary.winner_speeds[block] * self._weight(summary.peaks[block])

        own = k.Variable(0.0)
        for block in k.spread(summary.peaks.size, unroll=4):
            is_in = is_eligible(summary.winners[block], summary.winner_logits[block])
            own.value = k.maximum(own.value, k.where(is_in, speed_of_block(block), 0.0))
        to_beat = k.group_max(own.value)
        self.blocks.select(
            lambda block: (speed_of_block(block) >= to_beat) & is_eligible(block * BLOCK, summary.peaks[block])
        )
        winner, _ = self.blocks.leader(
            summary.adjusted, lambda token, logit: speed(token, self._weight(logit), self.settings), is_eligible
        )
        return winner

    def _mass(self, cut: Cut) -> Value:
        """Of the tokens before the cut, whose blocks must be listed."""
        return self.blocks.total(
            self.summary.adjusted, lambda token, logit: k.where(cut.admits(token, logit), self._weight(logit), 0.0)
        )

    def _weight(self, logit: Value) -> Value:
        return weight(logit, self.peak, self.settings)


def _report_top(tasks: DeviceTasks, settings: Settings, count: Value, logits: Array, blocks: BlockList) -> None:
    """The highest logits of the listed blocks, one after another."""
    last_logit = k.Variable(math.inf)
    last_token = k.Variable(NO_TOKEN)
    for rank in k.loop(count):
        reported = Cut(last_logit.value, last_token.value)
        token, logit = blocks.leader(logits, lambda _, logit: logit, reported.excludes)
        with k.when(k.thread().eq(0)):
            tasks.set_top(settings, rank, token, logit)
        last_logit.value = logit
        last_token.value = token


def _highest(peaks: Array) -> Value:
    peak = k.Variable(-math.inf)
    for block in k.spread(peaks.size, unroll=4):
        peak.value = k.maximum(peak.value, peaks[block])
    return k.group_max(peak.value)
