"""How a kernel finds a row's sequence, and that sequence's part of the cache."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from shardctl.worker.engines.common.page_table import PAGE_TOKENS
from shardctl.worker.engines.tinygrad import language as k
from shardctl.worker.engines.tinygrad.language import Array, Index, Value


class DeviceSpan(NamedTuple):
    """One span of a batch, as a kernel reads it."""

    first_row: Value
    rows: Value
    start: Value  # the position of its first row
    sequence: Value  # its row in the lists of pages
    slot: Value  # of its recurrent state


@dataclass(frozen=True)
class DeviceSpans:
    """The spans of a batch. A span is the consecutive rows of one sequence."""

    FIELDS: ClassVar[int] = len(DeviceSpan._fields)

    table: Array  # a row for each span
    of_rows: Array  # for each row of the batch, the number of its span

    @staticmethod
    def entry(*, first_row: int, rows: int, start: int, sequence: int, slot: int) -> tuple[int, ...]:
        return first_row, rows, start, sequence, slot

    def __getitem__(self, number: Index) -> DeviceSpan:
        return DeviceSpan(*(self.table[number, field] for field in range(self.FIELDS)))

    def of_row(self, row: Index) -> DeviceSpan:
        return self[self.of_rows[row]]


@dataclass(frozen=True)
class Visibility:
    """The tokens that the rows of a batch attend to in one layer, and where those are cached."""

    spans: DeviceSpans
    pages: Array  # for each sequence, its page at each place; those that no row sees hold anything
    positions: Array
    last_seen: Array  # each row's own position or, in a picture whose rows see each other, that of its last row
    window: int  # the most tokens that a row sees up to its own

    def first_seen(self, row: Index) -> Value:
        return k.maximum(self.positions[row] + 1 - self.window, 0)

    def page(self, cache: Array, sequence: Value, position: Value) -> Array:
        """The one that holds that token, in a layer's cache."""
        return cache.at(self.pages[sequence, position // PAGE_TOKENS])

    def token(self, cache: Array, sequence: Value, position: Value) -> Array:
        """That token's words."""
        return self.page(cache, sequence, position).at(position % PAGE_TOKENS)
