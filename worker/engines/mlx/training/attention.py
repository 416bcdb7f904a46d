"""Attention within the examples of a micro-batch, a few queries at a time.

MLX's gradient of attention holds every score, and those grow with the square of an example's length.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import mlx.core as mx

from shardctl.shared.models.blocks import Attention

_CHUNK_ROWS = 64


class _Chunk(NamedTuple):
    """Some rows of one example, and the rows that they see."""

    own: slice
    seen: slice


def attend(block: Attention, lengths: Sequence[int], queries: mx.array, kv: mx.array) -> mx.array:
    """Heads come and go as in a `Batch`. `kv` has keys and values on the axis that is otherwise of one."""
    outputs = []
    for chunks in _rounds(block, lengths):
        outputs += [_attend(block, queries[own], kv[seen]) for own, seen in chunks]
        mx.eval(outputs[-len(chunks) :])
    return mx.concatenate(outputs)


def attend_back(
    block: Attention, lengths: Sequence[int], queries: mx.array, kv: mx.array, of_outputs: mx.array
) -> tuple[mx.array, mx.array]:
    """The gradients of the queries and of `kv`."""
    of_queries = mx.zeros_like(queries)
    of_kv = mx.zeros_like(kv)
    for chunks in _rounds(block, lengths):
        for own, seen in chunks:
            _, (of_own, of_seen) = mx.vjp(partial(_attend, block), [queries[own], kv[seen]], [of_outputs[own]])
            of_queries[own] = of_own
            of_kv = of_kv.at[seen].add(of_seen)
        mx.eval(of_queries, of_kv)
    return of_queries, of_kv


def _attend(block: Attention, queries: mx.array, kv: mx.array) -> mx.array:
    keys, values = mx.split(kv.swapaxes(0, 2), 2)
    window = block.window if block.window and len(kv) > block.window else -1
    return mx.fast.scaled_dot_product_attention(
        queries.swapaxes(0, 2), keys, values, scale=block.scale, mask="causal", window_size=window
    ).swapaxes(0, 2)


def _rounds(block: Attention, lengths: Sequence[int]) -> Iterator[list[_Chunk]]:
    """The chunks that are computed together. They have no more scores than one that sees the whole micro-batch."""
    most_scores = _CHUNK_ROWS * sum(lengths)
    chunks: list[_Chunk] = []
    scores = 0
    for first, end in pairwise(accumulate(lengths, initial=0)):
        for start in range(first, end, _CHUNK_ROWS):
            stop = min(start + _CHUNK_ROWS, end)
            oldest = max(start + 1 - block.window, first) if block.window else first
            own_scores = (stop - start) * (stop - oldest)
            if scores + own_scores > most_scores:
                yield chunks
                chunks, scores = [], 0
            chunks.append(_Chunk(slice(start, stop), slice(oldest, stop)))
            scores += own_scores
    yield chunks
