"""Attention over a paged float16 cache, in which a page holds its tokens one after another.

A token has the keys of all heads and then their values or, in latent attention, its latent and then its rotated key.
The work is a list of visits (`PageVisits`), so it follows the lengths of the sequences, whatever the size of the cache.
"""

import math
from dataclasses import dataclass
from typing import Self

from tinygrad import Tensor, UOp, dtypes

from shardctl.shared.models.blocks import Attention, LatentAttention
from shardctl.worker.engines.common.page_table import PAGE_TOKENS
from shardctl.worker.engines.tinygrad.batch import PageVisits
from shardctl.worker.engines.tinygrad.kernels.loops import (
    Loops,
    SymbolicCount,
    Terms,
    as_index,
    launch,
    result_for,
    rows_in,
)
from shardctl.worker.engines.tinygrad.kernels.rowwise import joined
from shardctl.worker.weights.stacked import LARGEST_FLOAT16


@dataclass(frozen=True)
class _Heads:
    """Where in a token's part of the cache each head finds its key and its value."""

    count: int
    group: int  # how many share a key and a value
    key_dim: int
    value_dim: int
    values_start: int

    @classmethod
    def of(cls, block: Attention | LatentAttention) -> Self:
        if isinstance(block, LatentAttention):  # the latent is the value, and the start of the key
            return cls(block.heads, block.heads, key_dim=block.cached_dim, value_dim=block.latent_dim, values_start=0)
        size = block.head_dim
        return cls(block.heads, block.group, key_dim=size, value_dim=size, values_start=block.kv_heads * size)


class _Visit:
    """What a kernel knows of one visit: its row of `PageVisits.visits`."""

    def __init__(self, visits: UOp, index: UOp) -> None:
        self.row, self._page, self.first_token, self.last_token = (visits[index, field] for field in range(4))

    def cached(self, cache: UOp, token: UOp, column: UOp) -> UOp:
        return _cached(cache, self._page, token, column)


def _cached(cache: UOp, page: UOp, token: UOp, column: UOp) -> UOp:
    return cache[as_index(page, cache.shape[0]), token * (cache.shape[1] // PAGE_TOKENS) + column]


def _visits_of(loops: Loops, rows: UOp, row: UOp, longest: SymbolicCount, total: int) -> tuple[Terms, UOp]:
    """Those of one row, and whether the index is still at one of them.

    Every row counts as far as the longest, since tinygrad cannot take the count of an inner loop from a buffer.
    """
    first, last = (as_index(rows[row, field], total) for field in range(2))
    steps = loops.terms(longest.value)
    visit = first + steps.index
    return steps._replace(index=visit.minimum(last)), visit <= last


def store_kv(cache: Tensor, first: Tensor, second: Tensor, table: PageVisits) -> None:
    """Cache the two parts of each row's token."""
    launch(_store_kv, cache, first, second, table.rows)


def _store_kv(loops: Loops, cache: UOp, first: UOp, second: UOp, rows: UOp) -> UOp:
    row, column = loops.each(rows_in(first), first.shape[1] + second.shape[1])
    page, token = rows[row, 2], as_index(rows[row, 3], PAGE_TOKENS)
    value = joined(first, second, row, column).clip(-LARGEST_FLOAT16, LARGEST_FLOAT16)
    return _cached(cache, page, token, column).store(value.cast(dtypes.float16))


def attend(
    queries: Tensor, cache: Tensor, table: PageVisits, block: Attention | LatentAttention, sinks: Tensor | None = None
) -> Tensor:
    """The cache already holds the batch's own tokens."""
    heads = _Heads.of(block)
    any_sinks = [] if sinks is None else [sinks]
    scores = launch(
        _score, table.scores, queries, cache, table.visits, heads=heads, total=table.total, scale=block.scale
    )
    peaks = launch(_peak, result_for(queries, heads.count), scores, table.rows, longest=table.longest)
    out = result_for(queries, heads.count * heads.value_dim)
    tables = table.rows, table.visits
    return launch(_mix, out, scores, peaks, cache, *tables, *any_sinks, heads=heads, longest=table.longest)


def _score(
    loops: Loops, scores: UOp, queries: UOp, cache: UOp, visits: UOp, heads: _Heads, total: SymbolicCount, scale: float
) -> UOp:
    index, head, token = loops.each(total.value, heads.count, PAGE_TOKENS)
    visit = _Visit(visits, index)
    dims = loops.unrolled_terms(heads.key_dim)
    query = queries[as_index(visit.row, queries.shape[0]), head * heads.key_dim + dims.index]
    key = visit.cached(cache, token, head // heads.group * heads.key_dim + dims.index)
    score = dims.sum(query * key.cast(dtypes.float32))
    is_seen = (visit.first_token <= token.cast(dtypes.int32)) & (token.cast(dtypes.int32) <= visit.last_token)
    return scores[index, head, token].store(is_seen.where(score * scale, -math.inf))


def _peak(loops: Loops, peaks: UOp, scores: UOp, rows: UOp, longest: SymbolicCount) -> UOp:
    row, head = loops.each_shared(rows_in(peaks), peaks.shape[1])
    seen, _ = _visits_of(loops, rows, row, longest, scores.shape[0])
    tokens = loops.shared_terms(PAGE_TOKENS, run=1)
    return peaks[row, head].store(tokens.max(scores[seen.index, head, tokens.index], seen))


def _mix(
    loops: Loops,
    out: UOp,
    scores: UOp,
    peaks: UOp,
    cache: UOp,
    rows: UOp,
    visits: UOp,
    sinks: UOp | None = None,
    *,
    heads: _Heads,
    longest: SymbolicCount,
) -> UOp:
    # Exponentials are dear on a processor, so there each serves several dimensions.
    width = 1 if loops.is_gpu else math.gcd(heads.value_dim, 8)
    row, head, block = loops.each(rows_in(out), heads.count, heads.value_dim // width)
    dim = block * width + loops.together(width)
    seen, is_own = _visits_of(loops, rows, row, longest, scores.shape[0])
    tokens = loops.terms(PAGE_TOKENS)
    weight = is_own.where((scores[seen.index, head, tokens.index] - peaks[row, head]).exp(), 0.0)
    column = heads.values_start + head // heads.group * heads.value_dim + dim
    value = _Visit(visits, seen.index).cached(cache, tokens.index, column)
    # The rest of a page holds anything, and 0 times NaN is not 0.
    weighted = weight.eq(0).where(0.0, weight * value.cast(dtypes.float32))
    total = tokens.sum(weight, seen)
    if sinks is not None:  # one far above the peak makes the total infinite, and the result rightly 0
        total = total + (sinks[head] - peaks[row, head]).exp()
    return out[row, head * heads.value_dim + dim].store(tokens.sum(weighted, seen) / total)
