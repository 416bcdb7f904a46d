"""Attention over a paged cache, which for one layer is float16 by keys or values, page, token and dimension.

A visit is one row's look at one page of its sequence. A batch lists them row by row, so the work of attention follows
the lengths of its sequences, whatever the size of the cache.
"""

import math

from tinygrad import Tensor, UOp, dtypes
from tinygrad.uop.ops import smin

from shardctl.worker.engines.common.page_table import PAGE_TOKENS, pages_for
from shardctl.worker.engines.tinygrad.batch import DeviceBatch
from shardctl.worker.engines.tinygrad.kernels.loops import (
    Loops,
    SymbolicCount,
    Terms,
    as_index,
    launch,
    result_for,
    rows_in,
)

_KEYS = 0
_VALUES = 1
_LARGEST_FLOAT16 = 65504.0


class _Row:
    """What a kernel knows of one row of a batch."""

    def __init__(self, places: UOp, visits: UOp, row: UOp) -> None:
        self._most = visits.shape[0]
        self.position = as_index(places[row, 0], self._most * PAGE_TOKENS)
        self.first_visit = as_index(places[row, 1], self._most)

    def seen_visits(self, loops: Loops, longest: SymbolicCount, window: int) -> tuple[Terms, UOp]:
        """Those within the window, and whether the index is still at one of them.

        Every row counts as far as the longest, since tinygrad cannot take the count of an inner loop from a buffer.
        """
        in_window = pages_for(window - 1) + 1
        pages = loops.terms(smin(longest.value, in_window))
        page = (self.position - window + 1).maximum(0) // PAGE_TOKENS + pages.index
        last = self.position // PAGE_TOKENS
        return pages._replace(index=self.first_visit + page.minimum(last)), page <= last

    def sees(self, visit: UOp, token: UOp, window: int) -> UOp:
        age = self.position - ((visit - self.first_visit) * PAGE_TOKENS + token)
        return (age >= 0) & (age < window)


def _page(cache: UOp, visits: UOp, visit: UOp) -> UOp:
    return as_index(visits[visit, 1], cache.shape[1])


def store_kv(cache: Tensor, keys: Tensor, values: Tensor, batch: DeviceBatch) -> Tensor:
    return launch(_store_kv, cache, keys, values, batch.places, batch.visits)


def _store_kv(loops: Loops, cache: UOp, keys: UOp, values: UOp, places: UOp, visits: UOp) -> UOp:
    row, half, column = loops.each(rows_in(keys), 2, keys.shape[1])
    own = _Row(places, visits, row)
    page = _page(cache, visits, own.first_visit + own.position // PAGE_TOKENS)
    value = half.eq(_KEYS).where(keys[row, column], values[row, column]).clip(-_LARGEST_FLOAT16, _LARGEST_FLOAT16)
    return cache[half, page, own.position % PAGE_TOKENS, column].store(value.cast(dtypes.float16))


def attend(queries: Tensor, cache: Tensor, batch: DeviceBatch, heads: int, window: int, scale: float) -> Tensor:
    """The cache already holds the batch's own tokens."""
    tables = batch.places, batch.visits
    scores = launch(_score, batch.scores[heads], queries, cache, *tables, window=window, scale=scale)
    peaks = launch(_peak, result_for(queries, scores.shape[1]), scores, *tables, longest=batch.longest, window=window)
    return launch(_mix, result_for(queries), scores, peaks, cache, *tables, longest=batch.longest, window=window)


def _score(
    loops: Loops, scores: UOp, queries: UOp, cache: UOp, places: UOp, visits: UOp, window: int, scale: float
) -> UOp:
    heads = scores.shape[1]
    head_dim = queries.shape[1] // heads
    group = queries.shape[1] // cache.shape[3]
    visit, head, token = loops.each(SymbolicCount("visits", visits.shape[0]).value, heads, PAGE_TOKENS)
    row = as_index(visits[visit, 0], queries.shape[0])
    is_seen = _Row(places, visits, row).sees(visit, token, window)
    dims = loops.unrolled_terms(head_dim)
    key = cache[_KEYS, _page(cache, visits, visit), token, head // group * head_dim + dims.index]
    score = dims.sum(queries[row, head * head_dim + dims.index] * key.cast(dtypes.float32))
    return scores[visit, head, token].store(is_seen.where(score * scale, -math.inf))


def _peak(loops: Loops, peaks: UOp, scores: UOp, places: UOp, visits: UOp, longest: SymbolicCount, window: int) -> UOp:
    row, head = loops.each_shared(rows_in(peaks), peaks.shape[1])
    seen, _ = _Row(places, visits, row).seen_visits(loops, longest, window)
    tokens = loops.shared_terms(PAGE_TOKENS, run=1)
    return peaks[row, head].store(tokens.max(scores[seen.index, head, tokens.index], seen))


def _mix(
    loops: Loops,
    out: UOp,
    scores: UOp,
    peaks: UOp,
    cache: UOp,
    places: UOp,
    visits: UOp,
    longest: SymbolicCount,
    window: int,
) -> UOp:
    heads = scores.shape[1]
    head_dim = out.shape[1] // heads
    group = out.shape[1] // cache.shape[3]
    # Exponentials are dear on a processor, so there each serves several dimensions.
    width = 1 if loops.is_gpu else math.gcd(head_dim, 8)
    row, head, block = loops.each(rows_in(out), heads, head_dim // width)
    dim = block * width + loops.together(width)
    seen, is_own = _Row(places, visits, row).seen_visits(loops, longest, window)
    tokens = loops.terms(PAGE_TOKENS)
    weight = is_own.where((scores[seen.index, head, tokens.index] - peaks[row, head]).exp(), 0.0)
    value = cache[_VALUES, _page(cache, visits, seen.index), tokens.index, head // group * head_dim + dim]
    # The rest of a page holds anything, and 0 times NaN is not 0.
    weighted = weight.eq(0).where(0.0, weight * value.cast(dtypes.float32))
    return out[row, head * head_dim + dim].store(tokens.sum(weighted, seen) / tokens.sum(weight, seen))


def copy_page(cache: Tensor, source_and_target: Tensor) -> Tensor:
    return launch(_copy_page, cache, source_and_target)


def _copy_page(loops: Loops, cache: UOp, source_and_target: UOp) -> UOp:
    half, token, column = loops.each(2, PAGE_TOKENS, cache.shape[3])
    source, target = (as_index(source_and_target[which], cache.shape[1]) for which in (0, 1))
    return cache[half, target, token, column].store(cache[half, source, token, column])
