"""Which rows of inputs meet which matrix, where a `DeviceMatrix` stacks several: one for each head or expert.

A slot is one row's product with one matrix of the stack. Slots are numbered as they lie in the result. A block is some
slots that have the same matrix, so that a group of threads reads its weights once for all of them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from shardctl.worker.engines.tinygrad import language as k
from shardctl.worker.engines.tinygrad.language import Array, Index, Value
from shardctl.worker.engines.tinygrad.memory import temporary

_THREADS = 128


class RowBlock(NamedTuple):
    """Inside a kernel."""

    used: Value  # how many of its slots
    matrix: Index  # in the stack
    slot: Callable[[Index], Value]  # by its place in the block; beyond those in use, the last again


@dataclass(frozen=True)
class AllRows:
    """Every row meets every matrix."""

    x: Array
    size: int  # of a block
    matrices: int = 1

    @property
    def blocks(self) -> int:
        return -(-self.x.shape[0] // self.size) * self.matrices

    def begin(self, index: Value) -> RowBlock:
        """That block. The kernel ends here if it is empty."""
        first, matrix = index // self.matrices * self.size, index % self.matrices if self.matrices > 1 else 0
        if self.x.shape[0] == 1:  # no load of weights then waits for that of the count
            return RowBlock(k.constant(1), matrix, lambda _: index)
        count = k.minimum(self.x.rows_in_use() - first, self.size)
        k.only_if(count > 0)
        return RowBlock(count, matrix, lambda place: (first + _within(place, count)) * self.matrices + matrix)


@dataclass(frozen=True)
class ChosenRows:
    """Each row meets the experts that it chose, and each choice is a block."""

    choices: Array
    matrices: int

    size = 1

    @property
    def blocks(self) -> int:
        return self.choices.size

    def begin(self, index: Value) -> RowBlock:
        k.only_if(index < self.choices.rows_in_use() * self.choices.shape[1])
        return RowBlock(k.constant(1), self.choices.reshape(-1)[index], lambda _: index)


@dataclass(frozen=True)
class GroupedRows:
    """Each row meets the experts that it chose, and the choices of an expert are gathered into blocks."""

    slots: Array  # a row for each expert
    table: Array  # for each block in use: its expert, its first place in that expert's row, and its count
    size: int

    @property
    def matrices(self) -> int:
        return self.slots.shape[0]

    @property
    def blocks(self) -> int:
        return self.table.shape[0]

    def begin(self, index: Value) -> RowBlock:
        k.only_if(index < self.table.rows_in_use())
        expert, first, count = (self.table[index, field] for field in range(3))
        return RowBlock(count, expert, lambda place: self.slots[expert, first + _within(place, count)])


Rows = AllRows | ChosenRows | GroupedRows


def group_by_expert(choices: Array, experts: int, size: int) -> GroupedRows:
    """The table has room for the worst case, in which the last block of every expert has one slot."""
    device = choices.device
    counts, slots = temporary(device, k.INT, experts), temporary(device, k.INT, experts, choices.shape[0])
    blocks = min(choices.size, (choices.size + experts * (size - 1)) // size)
    table = temporary(device, k.INT, blocks, 3, count=temporary(device, k.INT, 1))
    _list_slots(slots, counts, choices)
    _list_blocks(table, counts, size)
    return GroupedRows(slots, table, size)


@k.kernel
def _list_slots(slots: Array, counts: Array, choices: Array) -> None:
    """A group serves one expert. A row chooses it at most once."""
    (expert,) = k.grid(counts.size, threads=_THREADS)
    rows, active = choices.rows_in_use(), choices.shape[1]
    listed = k.Variable(0)
    for turn in k.loop((rows + k.threads() - 1) // k.threads()):
        row = turn * k.threads() + k.thread()
        slot = k.Variable(-1)
        for choice in k.loop(active, unroll=active):
            is_chosen = choices[k.minimum(row, rows - 1), choice].eq(expert) & (row < rows)
            slot.value = k.where(is_chosen, row * active + choice, slot.value)
        place = _take_places(listed, (slot.value >= 0).cast(k.INT))
        with k.when(slot.value >= 0):
            slots[expert, place] = slot.value
    counts[expert] = listed.value


@k.kernel
def _list_blocks(table: Array, counts: Array, size: int) -> None:
    assert table.count
    k.grid(1, threads=_THREADS)
    listed = k.Variable(0)
    for turn in k.loop(-(-counts.size // k.threads())):
        expert = turn * k.threads() + k.thread()
        count = k.where(expert < counts.size, counts[k.minimum(expert, counts.size - 1)], 0)
        blocks = (count + size - 1) // size
        place = _take_places(listed, blocks)
        for block in k.loop(k.group_max(blocks)):
            with k.when(block < blocks):
                for field, value in enumerate((expert, block * size, k.minimum(count - block * size, size))):
                    table[place + block, field] = value
    table.count[0] = listed.value


def _take_places(listed: k.Variable, wanted: Value) -> Value:
    """Each thread gets so many places in a list, after those of the threads before it. Returns its first."""
    through_own = wanted
    for step in range(k.lanes().bit_length() - 1):
        earlier = k.lane() - (1 << step)
        through_own += k.where(earlier >= 0, k.shuffle(through_own, k.maximum(earlier, 0)), 0)
    of_warps = k.shared(k.INT, k.warps())
    with k.when(k.lane().eq(k.lanes() - 1)):
        of_warps[k.warp()] = through_own
    k.barrier()
    first = listed.value + through_own - wanted
    for warp in range(k.warps()):
        first += k.where(k.warp() > warp, of_warps[warp], 0)
        listed.value += of_warps[warp]
    k.barrier()
    return first


def _within(place: Index, count: Value) -> Index:
    return 0 if isinstance(place, int) and place == 0 else k.minimum(count - 1, place)
