"""The heads of one attention layer."""

import math
from typing import NamedTuple, Self

from shardctl.shared.models.blocks import Attention, LatentAttention
from shardctl.worker.engines.tinygrad import language as k
from shardctl.worker.engines.tinygrad.language import Array, Index, Value

# Scores are exponents of 2. This stands for the peak of no score at all, since -inf less -inf would be NaN.
NO_PEAK = -1e30


class Heads(NamedTuple):
    """How many there are, and where each finds its key and its value among a token's words in the cache."""

    queries: int
    group: int  # how many share a key and a value
    key_words: int
    value_words: int
    values_start: int
    scale: float  # from a dot product to a score

    @classmethod
    def of(cls, block: Attention | LatentAttention) -> Self:
        if isinstance(block, LatentAttention):  # the latent is the value, and the start of the key
            group, key_dim, value_dim, values_start = block.heads, block.cached_dim, block.latent_dim, 0
        else:
            group, key_dim, value_dim = block.group, block.head_dim, block.head_dim
            values_start = block.kv_heads * block.head_dim
        return cls(
            queries=block.heads,
            group=group,
            key_words=key_dim // 2,
            value_words=value_dim // 2,
            values_start=values_start // 2,
            scale=block.scale * math.log2(math.e),
        )

    def together(self, most: int) -> int:
        """How many to compute at once, so that they all share a key."""
        return max(count for count in range(1, most + 1) if self.group % count == 0)

    def key_start(self, head: Value) -> Value:
        return head // self.group * self.key_words

    def value_start(self, head: Value) -> Value:
        return head // self.group * self.value_words + self.values_start


class Softmax:
    """The state of one query's softmax, which takes its scores a few at a time.

    Several threads may work on one query. All then have the same peak, and each has its own part of the total.
    """

    def __init__(self, sinks: Array | None, head: Index, stretch: Value, is_leader: Value) -> None:
        """A sink is one more score, which the leading thread of the first stretch counts."""
        self.peak = k.Variable(k.where(stretch.eq(0), sinks[head] * math.log2(math.e), NO_PEAK) if sinks else NO_PEAK)
        self.total = k.Variable(k.where(stretch.eq(0) & is_leader, 1.0, 0.0) if sinks else 0.0)

    def rise_to(self, highest: Value) -> Value:
        """Make room for scores up to that one. Returns the factor by which all earlier weights shrink."""
        peak = k.maximum(self.peak.value, highest)
        kept = k.exp2(self.peak.value - peak)
        self.peak.value = peak
        self.total.value *= kept
        return kept

    def weigh(self, score: Value) -> Value:
        weight = k.exp2(score - self.peak.value)
        self.total.value += weight
        return weight
