"""How a kernel's work is divided among threads, and its loops and conditions.

All threads of a group must make the same number of turns in a loop, and reach the same barriers.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from tinygrad import dtypes
from tinygrad.uop.ops import AxisType, Ops

from shardctl.worker.engines.tinygrad.language.arrays import Array, Variable, statement
from shardctl.worker.engines.tinygrad.language.trace import current
from shardctl.worker.engines.tinygrad.language.values import INT, Index, Value, constant, maximum

_WARP_LANES = 32
_THREADS_FOR_OUTPUTS = 128
_MOST_GROUPS = 2**31 - 1


def grid(*sizes: int, threads: int) -> list[Value]:
    """Begin a kernel that has a group of `threads` at each place in a grid, and return this group's place."""
    trace = current()
    if not trace.features.has_threads:
        return [trace.until_the_end.enter_context(_counted(size)) for size in sizes]
    trace.groups = math.prod(sizes)
    trace.threads = threads
    # The true number of groups would only show in a comment, and keep batches of different sizes from sharing code.
    group = Value(trace.emit(Ops.SPECIAL, constant(_MOST_GROUPS).uop, arg="gidx0"))
    if threads > 1:
        trace.thread = trace.emit(Ops.SPECIAL, constant(threads).uop, arg="lidx0")
    inner = [group // math.prod(sizes[axis + 1 :]) % sizes[axis] for axis in range(1, len(sizes))]
    return [group // math.prod(sizes[1:]), *inner]


def grid_of_rows(x: Array, *sizes: int, threads: int) -> list[Value]:
    """A `grid` whose first axis is the rows of `x` that are in use."""
    trace = current()
    if not trace.features.has_threads:
        return [trace.until_the_end.enter_context(_counted(x.rows_in_use())), *grid(*sizes, threads=threads)]
    row, *others = grid(x.shape[0], *sizes, threads=threads)
    if x.count is not None:
        only_if(row < x.rows_in_use())
    return [row, *others]


def each(x: Array, width: int) -> tuple[Value, Value]:
    """Begin a kernel that has a thread for each of so many columns in each row of `x`, and return its two indices."""
    trace = current()
    size = _THREADS_FOR_OUTPUTS if trace.features.has_threads else 1
    row, stretch = grid_of_rows(x, -(-width // size), threads=size)
    column = stretch * size + thread()
    if width % size:
        trace.until_the_end.enter_context(when(column < width))
    return row, column


def threads() -> int:
    """How many a group has."""
    return current().threads


def thread() -> Value:
    """This thread's number in its group."""
    number = current().thread
    return constant(0) if number is None else Value(number)


def lanes() -> int:
    """How many threads a warp has."""
    return min(threads(), _WARP_LANES)


def lane() -> Value:
    """This thread's number in its warp."""
    return thread() % lanes()


def warps() -> int:
    """How many a group has."""
    return threads() // lanes()


def warp() -> Value:
    """The number of this thread's warp in its group."""
    return thread() // lanes()


def loop(count: Index, unroll: int | None = None) -> Iterator[Value]:
    """Like `range`. `unroll` tells CUDA's compiler how many turns to write out together."""
    if isinstance(count, int) and count <= 1:
        yield from map(constant, range(count))
        return
    with _counted(count, unroll) as index:
        yield index


def spread(count: Index, unroll: int | None = None) -> Iterator[Value]:
    """Like `range`, with the group's threads taking turns. Its body may not have a barrier or a reduction."""
    return _in_turns(count, thread(), threads(), unroll)


def spread_over_warp(count: Index, unroll: int | None = None) -> Iterator[Value]:
    """Like `spread`, with each warp going through all of them."""
    return _in_turns(count, lane(), lanes(), unroll)


@contextmanager
def repeat_while(condition: Variable) -> Iterator[None]:
    """A block that runs once, and again for as long as it leaves the condition true."""
    trace = current()
    start = trace.emit(Ops.RANGE, trace.emit(Ops.NOOP), dtype=dtypes.void, arg=(trace.length, AxisType.WEAK))
    with trace.scope():
        yield
        trace.emit(Ops.END, trace.emit(Ops.GROUP), start, condition.value.uop)


@contextmanager
def when(condition: Value) -> Iterator[None]:
    """A block that only the threads run for which the condition holds."""
    trace = current()
    if trace.features.is_emulated and trace.conditions:
        condition = condition & Value(trace.conditions[-1])
    start = trace.emit(Ops.IF, condition.uop)
    trace.conditions.append(condition.uop)
    with trace.scope():
        yield
    trace.conditions.pop()
    trace.emit(Ops.ENDIF, start)


def only_if(condition: Value) -> None:
    """End the kernel here unless the condition holds. It must be the same for all threads of a group."""
    trace = current()
    # The emulator would go through the rest with its stores held back, which takes as long as doing it.
    block = _counted(condition.cast(INT)) if trace.features.is_emulated else when(condition)
    trace.until_the_end.enter_context(block)


def barrier() -> None:
    """Wait until all threads of the group are here."""
    if threads() > 1:
        current().emit(Ops.BARRIER)


def keep_order() -> None:
    """Keep NVIDIA's assembler from moving accesses to memory past this place. A whole warp must come here."""
    if current().features.has_intrinsics:
        statement("__syncwarp();")


def _in_turns(count: Index, own: Value, takers: int, unroll: int | None) -> Iterator[Value]:
    for turn in loop((count + takers - 1) // takers, unroll):
        index = turn * takers + own
        if takers == 1 or (isinstance(count, int) and count % takers == 0):
            yield index
        else:
            with when(index < count):
                yield index


@contextmanager
def _counted(count: Index, unroll: int | None = None) -> Iterator[Value]:
    trace = current()
    turns = constant(count, INT)
    if trace.features.is_emulated:  # it counts until the two are equal
        turns = maximum(turns, 0)
    if unroll and trace.features.has_intrinsics:
        statement(f"#pragma unroll {unroll}")
    index = trace.emit(Ops.RANGE, turns.uop, arg=(trace.length, AxisType.LOOP))
    with trace.scope():
        yield Value(index)
    trace.emit(Ops.END, trace.emit(Ops.GROUP), index)
