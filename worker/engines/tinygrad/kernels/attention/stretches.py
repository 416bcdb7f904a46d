"""Splitting the tokens that a row sees among several groups of threads, and merging what those find."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple, Self

from shardctl.worker.engines.common.page_table import PAGE_TOKENS
from shardctl.worker.engines.tinygrad import language as k
from shardctl.worker.engines.tinygrad.kernels.attention.heads import NO_PEAK
from shardctl.worker.engines.tinygrad.language import Array, Index, Value
from shardctl.worker.engines.tinygrad.memory import result_for

_MOST_STRETCHES = 64
# For all the rows of a batch. So many fill a GPU, and their results take no more memory than those of a prompt.
_STRETCHES_IN_ALL = 512


class Stretch(NamedTuple):
    """The positions that one group goes through. It begins at the start of a page."""

    start: Value
    end: Value
    used: Value  # how many of the stretches have any

    @classmethod
    def of(cls, number: Value, stretches: int, first: Value, last: Value) -> Self:
        """One of so many that cover the positions from `first` to `last`."""
        first_page = first // PAGE_TOKENS
        pages = last // PAGE_TOKENS + 1 - first_page
        pages_each = (pages + stretches - 1) // stretches
        used = (pages + pages_each - 1) // pages_each
        start = (first_page + number * pages_each) * PAGE_TOKENS
        return cls(start, k.minimum(start + pages_each * PAGE_TOKENS, last + 1), used)

    def blocks(self, tokens: int) -> Value:
        """How many of that length cover it."""
        return (k.maximum(self.end - self.start, 0) + tokens - 1) // tokens


class Results(NamedTuple):
    """What attention gives for each row, head and stretch. With one stretch, the values are final."""

    values: Array
    softmaxes: Array  # the peak and the total of each
    used: Array  # for each row, how many stretches have results

    @classmethod
    def for_batch(cls, queries: Array, value_dim: int, window: int) -> Self:
        rows, heads, _ = queries.shape
        wanted = min(_STRETCHES_IN_ALL // rows, _MOST_STRETCHES, window // PAGE_TOKENS)
        stretches = max(wanted, 1) if k.features_of(queries.device).has_threads else 1
        return cls(
            values=result_for(queries, heads, stretches, value_dim),
            softmaxes=result_for(queries, heads, stretches, 2),
            used=result_for(queries, 1, dtype=k.INT),
        )

    @property
    def stretches(self) -> int:
        return self.values.shape[2]

    def store_softmax(self, place: tuple[Value, Value, Value], peak: Value, total: Value, used: Value) -> None:
        """`place` is the row, the head and the stretch."""
        if self.stretches > 1:
            self.softmaxes.store((*place, 0), [peak, total])
            self.used[place[0], 0] = used

    def store_values(self, place: tuple[Value, Value, Value], dim: Index, sums: Sequence[Value], total: Value) -> None:
        """Consecutive sums of weighted values."""
        self.values.store((*place, dim), sums if self.stretches > 1 else [each / total for each in sums])

    def merged(self, row: Value, head: Value, dim: Value) -> Value:
        """One final value, by one thread. Every stretch must have results, as suits a few."""
        softmaxes = [self.softmaxes.load((row, head, stretch, 0), 2) for stretch in range(self.stretches)]
        highest = reduce(k.maximum, (peak for peak, _ in softmaxes))
        factors = [k.exp2(peak - highest) for peak, _ in softmaxes]
        weighted = k.total_of(factor * self.values[row, head, stretch, dim] for stretch, factor in enumerate(factors))
        return weighted / k.total_of(factor * total for factor, (_, total) in zip(factors, softmaxes, strict=True))


def merge(results: Results) -> Array:
    """Each row's values, head after head."""
    rows, heads, stretches, value_dim = results.values.shape
    if stretches == 1:
        return results.values.reshape(rows, -1)
    out = result_for(results.values, heads * value_dim)
    _merge(out, results)
    return out


@k.kernel
def _merge(out: Array, results: Results) -> None:
    _, heads, stretches, value_dim = results.values.shape
    row, head = k.grid_of_rows(out, heads, threads=max(_MOST_STRETCHES, min(value_dim // 32 * 32, 256)))
    used = results.used[row, 0]
    is_used = k.thread() < used
    peak, total = results.softmaxes.load((row, head, k.minimum(k.thread(), used - 1), 0), 2)
    factor = k.where(is_used, k.exp2(peak - k.group_max(k.where(is_used, peak, NO_PEAK))), 0.0)
    share = factor / k.group_sum(factor * total)
    shares = k.shared(k.FLOAT, stretches)
    with k.when(is_used):
        shares[k.thread()] = share
    k.barrier()
    for dim in k.spread(value_dim):
        merged = k.Variable(0.0)
        for stretch in k.loop(used, unroll=8):
            merged.value += shares[stretch] * results.values[row, head, stretch, dim]
        out[row, head * value_dim + dim] = merged.value
