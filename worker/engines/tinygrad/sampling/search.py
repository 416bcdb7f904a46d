"""How one group searches a vocabulary: it lists the blocks that can matter, and reads only those.

All threads of the group make each call, and all get its result.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from shardctl.worker.engines.tinygrad import language as k
from shardctl.worker.engines.tinygrad.language import FLOAT, INT, Array, Number, Value
from shardctl.worker.engines.tinygrad.sampling.race import NO_TOKEN, Leader
from shardctl.worker.engines.tinygrad.sampling.summary import BLOCK, logit_of
from shardctl.worker.sampling.rules import LARGEST

OfToken = Callable[[Value, Value], Value]  # a function of a token and its logit

_MOST_PROBES = 33  # the lower end, and a halving for each bit


class Cut(NamedTuple):
    """A place in the order of tokens, which is by falling logit and then by rising id."""

    logit: Number
    last_token: Number = NO_TOKEN  # of those that have just that logit

    def admits(self, token: Value, logit: Value) -> Value:
        """Whether the token comes before the cut."""
        return (logit > self.logit) | (logit.eq(self.logit) & (token <= self.last_token))

    def excludes(self, token: Value, logit: Value) -> Value:
        return ~self.admits(token, logit)


class BlockList:
    """Some of a row's blocks, listed in shared memory."""

    def __init__(self, blocks: int) -> None:
        self._numbers = k.shared(INT, blocks)
        self._count = k.Variable(0)

    def select(self, is_wanted: Callable[[Value], Value]) -> None:
        """List the blocks anew."""
        own = k.Variable(0)
        for block in k.spread(self._numbers.size, unroll=4):
            own.value += is_wanted(block).cast(INT)
        earlier, self._count.value = _running_sum(own.value)
        place = k.Variable(earlier)
        for block in k.spread(self._numbers.size, unroll=4):
            with k.when(is_wanted(block)):
                self._numbers[place.value] = block
                place.value += 1
        k.barrier()

    def total(self, logits: Array, term: OfToken) -> Value:
        """Over the tokens of the listed blocks."""
        total = k.Variable(0.0)
        for tokens in self._blocks(logits):
            of_block = k.Variable(0.0)  # a thread that reads a whole row would lose small terms in one sum
            for token, logit in tokens:
                of_block.value += term(token, logit)
            total.value += of_block.value
        return k.group_sum(total.value)

    def count(self, logits: Array, cut: Cut) -> Value:
        return self.total(logits, lambda token, logit: k.where(cut.admits(token, logit), 1.0, 0.0))

    def leader(self, logits: Array, score: OfToken, is_eligible: OfToken) -> tuple[Value, Value]:
        """The eligible token that scores highest, and its score."""
        leader = Leader()
        for tokens in self._blocks(logits):
            for token, logit in tokens:
                leader.consider(token, score(token, logit), (token < logits.size) & is_eligible(token, logit))
        return leader.among(k.over_group)

    def _blocks(self, logits: Array) -> Iterator[Iterator[tuple[Value, Value]]]:
        """The warps take turns. Nothing branches, so that the loads of several blocks can be in flight at once."""
        count = self._count.value
        for turn in k.loop((count + k.warps() - 1) // k.warps(), unroll=2):
            index = turn * k.warps() + k.warp()
            block = self._numbers[k.minimum(index, count - 1)]
            yield _tokens(logits, k.where(index < count, block * BLOCK, logits.size))


def _tokens(logits: Array, first: Value) -> Iterator[tuple[Value, Value]]:
    """This lane's part of a block."""
    for place in k.spread_over_warp(BLOCK, unroll=4):
        token = first + place
        yield token, logit_of(logits, token)


def floor_of_highest(peaks: Array, peak: Value, wanted: Value) -> Value:
    """A finite logit that so many blocks reach, and therefore so many tokens. If too few do, it is the lowest."""

    def reaching(key: Value) -> Value:
        count = k.Variable(0.0)
        for block in k.spread(peaks.size, unroll=4):
            count.value += k.where(peaks[block] >= _from_key(key), 1.0, 0.0)
        return k.group_sum(count.value)

    floor, _ = _bisect(_to_key(k.constant(-LARGEST)), _to_key(peak), reaching, wanted)
    return _from_key(floor)


def cut_after(blocks: BlockList, logits: Array, peaks: Array, peak: Value, wanted: Value) -> Cut:
    """The cut that admits so many tokens, or all that are not ruled out. It leaves their blocks listed."""
    floor = floor_of_highest(peaks, peak, wanted)
    blocks.select(lambda block: peaks[block] >= floor)
    key, count = _bisect(_to_key(floor), _to_key(peak), lambda key: blocks.count(logits, Cut(_from_key(key))), wanted)
    logit = _from_key(key)
    last_token = k.Variable(NO_TOKEN)
    with k.when(count > wanted.cast(FLOAT)):  # the cut divides equal logits
        ends = k.constant(-logits.size), k.constant(0)
        negated, _ = _bisect(*ends, lambda negated: blocks.count(logits, Cut(logit, -negated)), wanted)
        last_token.value = -negated
    return Cut(logit, last_token.value)


def _bisect(lowest: Value, highest: Value, count_at: Callable[[Value], Value], wanted: Value) -> tuple[Value, Value]:
    """An integer at which a falling count is as wanted, or else the last at which it is more, or else the lowest.

    The count there is returned with it.
    """
    low = k.Variable(lowest)
    high = k.Variable(highest)
    count = k.Variable(math.inf)
    target = wanted.cast(FLOAT)
    for turn in k.loop(_MOST_PROBES, unroll=1):
        is_first = turn.eq(0)
        with k.when(is_first | ((count.value > target) & (low.value < high.value))):
            middle = (low.value | high.value) - ((low.value ^ high.value) >> 1)  # rounded up, with no overflow
            probe = k.where(is_first, lowest, middle)
            found = count_at(probe)
            is_enough = is_first | (found >= target)
            low.value = k.where(is_enough, probe, low.value)
            high.value = k.where(is_enough, high.value, probe - 1)
            count.value = k.where(is_enough, found, count.value)
    return low.value, count.value


def _to_key(number: Value) -> Value:
    """An integer, in the order of the floats."""
    return _mirrored(number.bitcast(INT))


def _from_key(key: Value) -> Value:
    return _mirrored(key).bitcast(FLOAT)


def _mirrored(bits: Value) -> Value:
    return k.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


def _running_sum(value: Value) -> tuple[Value, Value]:
    """The sum over the threads before this one, and that over all."""
    within = value
    for step in range(k.lanes().bit_length() - 1):
        source = k.lane() - (1 << step)
        within = within + k.where(source >= 0, k.shuffle(within, k.maximum(source, 0)), 0)
    of_warps = k.shared(INT, k.warps())
    with k.when(k.lane().eq(k.lanes() - 1)):
        of_warps[k.warp()] = within
    k.barrier()
    earlier = k.Variable(within - value)
    total = k.Variable(0)
    for warp in k.loop(k.warps()):
        earlier.value += k.where(warp < k.warp(), of_warps[warp], 0)
        total.value += of_warps[warp]
    return earlier.value, total.value
