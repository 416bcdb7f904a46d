"""Attention over a paged float16 cache, in which a page holds its tokens one after another.

A token has the keys of all heads and then their values or, in latent attention, its latent and then its rotated key.
"""

import math
from typing import NamedTuple, Self

from shardctl.shared.models.blocks import Attention, LatentAttention
from shardctl.worker.engines.tinygrad import language as k
from shardctl.worker.engines.tinygrad.kernels.spans import Visibility
from shardctl.worker.engines.tinygrad.language import Array
from shardctl.worker.engines.tinygrad.memory import result_for


class _Heads(NamedTuple):
    """Where in a token's words of the cache each head finds its key and its value."""

    number: int
    group: int  # how many share a key and a value
    key_words: int
    value_words: int
    values_start: int

    @classmethod
    def of(cls, block: Attention | LatentAttention) -> Self:
        if isinstance(block, LatentAttention):  # the latent is the value, and the start of the key
            return cls(block.heads, block.heads, block.cached_dim // 2, block.latent_dim // 2, values_start=0)
        words = block.head_dim // 2
        return cls(block.heads, block.group, words, words, values_start=block.kv_heads * words)


@k.kernel
def store_kv(cache: Array, first: Array, second: Array, seen: Visibility) -> None:
    """Cache the two parts of each row's token."""
    (row,) = k.grid_of_rows(first, threads=128)
    token = seen.token(cache, seen.spans.of_row(row).sequence, seen.positions[row])
    for start, part in (0, first), (first.shape[1] // 2, second):
        for word in k.spread(part.shape[1] // 2):
            token[start + word] = k.pack_halves(*part.load((row, 2 * word), 2))


def attend(
    queries: Array, cache: Array, seen: Visibility, block: Attention | LatentAttention, sinks: Array | None = None
) -> Array:
    """The cache already holds the batch's own tokens."""
    heads = _Heads.of(block)
    out = result_for(queries, heads.number * 2 * heads.value_words)
    _attend(out, queries, cache, seen, sinks, heads, block.scale)
    return out


@k.kernel
def _attend(
    out: Array, queries: Array, cache: Array, seen: Visibility, sinks: Array | None, heads: _Heads, scale: float
) -> None:
    row, head = k.grid_of_rows(out, heads.number, threads=32)
    query = queries.reshape(out.shape[0], heads.number, -1, 2).at(row, head)
    sequence = seen.spans.of_row(row).sequence
    first = seen.first_seen(row)
    peak = k.Variable(sinks[head] if sinks else -math.inf)
    total = k.Variable(1.0 if sinks else 0.0)
    mixed = k.registers(k.FLOAT, -(-heads.value_words // k.lanes()), 2, fill=0.0)
    for age in k.loop(seen.last_seen[row] + 1 - first):
        token = seen.token(cache, sequence, first + age)
        dot = k.Variable(0.0)
        for word in k.spread(heads.key_words):
            key = k.unpack_halves(token[head // heads.group * heads.key_words + word])
            dot.value += query[word, 0] * key[0] + query[word, 1] * key[1]
        score = k.warp_sum(dot.value) * scale
        higher = k.maximum(score, peak.value)
        kept, weight = k.exp(peak.value - higher), k.exp(score - higher)
        peak.value = higher
        total.value = total.value * kept + weight
        for word in k.spread(heads.value_words):
            values = k.unpack_halves(token[heads.values_start + head // heads.group * heads.value_words + word])
            for half, value in enumerate(values):
                mixed[word // k.lanes(), half] = mixed[word // k.lanes(), half] * kept + weight * value
    for word in k.spread(heads.value_words):
        results = [mixed[word // k.lanes(), half] / total.value for half in range(2)]
        out.store((row, 2 * (head * heads.value_words + word)), results)
