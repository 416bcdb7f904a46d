"""Attention for devices without tensor cores."""

import math

from shardctl.worker.engines.common.page_table import PAGE_TOKENS
from shardctl.worker.engines.tinygrad import language as k
from shardctl.worker.engines.tinygrad.kernels.attention.heads import Heads, Softmax
from shardctl.worker.engines.tinygrad.kernels.attention.stretches import Results, Stretch
from shardctl.worker.engines.tinygrad.kernels.spans import Visibility
from shardctl.worker.engines.tinygrad.language import Array, Value

_MOST_HEADS = 4


@k.kernel
def attend_rows(
    results: Results, queries: Array, cache: Array, seen: Visibility, sinks: Array | None, heads: Heads
) -> None:
    """A group takes a few heads of one row, a page at a time. Its threads divide the tokens, and then the values."""
    together = heads.together(_MOST_HEADS)
    row, bundle, number = k.grid_of_rows(queries, heads.queries // together, results.stretches, threads=PAGE_TOKENS)
    first_head = bundle * together
    first, last = seen.first_seen(row), seen.last_seen[row]
    sequence = seen.spans.of_row(row).sequence
    stretch = Stretch.of(number, results.stretches, first, last)
    k.only_if(number < stretch.used)
    own_queries = queries.at(row).reshape(-1, together, heads.key_words, 2).at(bundle)
    softmaxes = [Softmax(sinks, first_head + head, number, k.thread().eq(0)) for head in range(together)]
    turns = -(-heads.value_words // k.threads())
    sums = k.registers(k.FLOAT, turns, together, 2, fill=0.0)
    weights = k.shared(k.FLOAT, together, PAGE_TOKENS)

    for block in k.loop(stretch.blocks(PAGE_TOKENS)):
        start = stretch.start + block * PAGE_TOKENS
        page = seen.page(cache, sequence, start)
        # The rest of a page holds anything, even NaN.
        first_token, last_token = k.maximum(first - start, 0), k.minimum(last - start, PAGE_TOKENS - 1)
        for token in k.spread(PAGE_TOKENS):
            dots = _dots(own_queries, page.at(token), heads.key_start(first_head))
            is_seen = (token >= first_token) & (token <= last_token)
            for head, dot in enumerate(dots):
                weights[head, token] = k.where(is_seen, dot * heads.scale, -math.inf)
        kept = [_into_weights(weights.at(head), softmax) for head, softmax in enumerate(softmaxes)]
        k.barrier()
        for turn in k.loop(turns, unroll=turns):
            word = heads.value_start(first_head) + k.minimum(turn * k.threads() + k.thread(), heads.value_words - 1)
            _mix(sums.at(turn), kept, weights, page, word, first_token, last_token)
        k.barrier()

    for head, softmax in enumerate(softmaxes):
        place = row, first_head + head, number
        total = k.group_sum(softmax.total.value)
        results.store_softmax(place, softmax.peak.value, total, stretch.used)
        for turn in k.loop(turns, unroll=turns):
            word = turn * k.threads() + k.thread()
            with k.when(word < heads.value_words):
                results.store_values(place, 2 * word, [sums[turn, head, 0], sums[turn, head, 1]], total)


def _dots(queries: Array, token: Array, key_start: Value) -> list[Value]:
    """Of each query with the token's key."""
    count, words, _ = queries.shape
    at_once = math.gcd(words, token.size, 4)
    dots = [k.Variable(0.0) for _ in range(count)]
    for load in k.loop(words // at_once):
        for index, word in enumerate(token.load(key_start + load * at_once, at_once)):
            key = k.unpack_halves(word)
            for head, dot in enumerate(dots):
                query = queries.load((head, load * at_once + index, 0), 2)
                dot.value += query[0] * key[0] + query[1] * key[1]
    return [dot.value for dot in dots]


def _into_weights(scores: Array, softmax: Softmax) -> Value:
    """In place. Returns what `Softmax.rise_to` does."""
    highest = k.Variable(-math.inf)
    for token in k.spread(scores.size):
        highest.value = k.maximum(highest.value, scores[token])
    kept = softmax.rise_to(k.group_max(highest.value))
    for token in k.spread(scores.size):
        scores[token] = softmax.weigh(scores[token])
    return kept


def _mix(sums: Array, kept: list[Value], weights: Array, page: Array, word: Value, first: Value, last: Value) -> None:
    """Add one word of the values of the tokens from `first` to `last` to each head's two sums."""
    for head, factor in enumerate(kept):
        for half in range(2):
            sums[head, half] *= factor
    for step in k.loop(last + 1 - first, unroll=8):
        values = k.unpack_halves(page[first + step, word])
        for head in range(len(kept)):
            weight = weights[head, first + step]
            for half, value in enumerate(values):
                sums[head, half] += weight * value
