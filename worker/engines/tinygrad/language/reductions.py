"""Values that a group's threads work out together. All of them must make the call, and all get the result."""

from collections.abc import Callable

from tinygrad.uop.ops import Ops

from shardctl.worker.engines.tinygrad.language.arrays import Array, Variable, shared
from shardctl.worker.engines.tinygrad.language.control import (
    barrier,
    lane,
    lanes,
    loop,
    thread,
    threads,
    warp,
    warps,
    when,
)
from shardctl.worker.engines.tinygrad.language.trace import current, features
from shardctl.worker.engines.tinygrad.language.values import INT, Index, Value, constant, maximum

Combine = Callable[[Value, Value], Value]


def shuffle(value: Value, source: Index) -> Value:
    """The value that another lane of this warp has."""
    if lanes() == 1:
        return value
    if features().has_intrinsics:
        return _from_lane("__shfl_sync", value, source)
    other = _published(value)[warp() * lanes() + source]
    barrier()
    return other


def warp_sum(value: Value, width: int | None = None) -> Value:
    """Over the warp or, with a `width` that is a power of two, over each run of so many of its lanes."""
    return over_warp(Value.__add__, value, width)


def warp_max(value: Value, width: int | None = None) -> Value:
    return over_warp(maximum, value, width)


def group_sum(value: Value) -> Value:
    return over_group(Value.__add__, value)


def group_max(value: Value) -> Value:
    return over_group(maximum, value)


def over_warp(combine: Combine, value: Value, width: int | None = None) -> Value:
    width = min(width or lanes(), lanes())
    if width == 1:
        return value
    if features().has_intrinsics:
        for step in range(1, width.bit_length()):
            value = combine(value, _from_lane("__shfl_xor_sync", value, width >> step))
        return value
    return _combined(combine, _published(value).reshape(-1, width).at(thread() // width))


def over_group(combine: Combine, value: Value) -> Value:
    value = over_warp(combine, value)
    if warps() == 1:
        return value
    of_warps = shared(value.dtype, warps())
    with when(lane().eq(0)):
        of_warps[warp()] = value
    barrier()
    return _combined(combine, of_warps)


def _combined(combine: Combine, values: Array) -> Value:
    """Of an array in shared memory, which is free for other values afterwards."""
    result = Variable(values[0])
    for index in loop(values.size - 1):
        result.value = combine(result.value, values[index + 1])
    barrier()
    return result.value


def _published(value: Value) -> Array:
    """Every thread's value, in shared memory."""
    trace = current()
    if trace.exchange is None:
        trace.exchange = trace.shared(threads())
    values = Array(trace.exchange, value.dtype, (threads(),))
    values[thread()] = value
    barrier()
    return values


def _from_lane(function: str, value: Value, which: Index) -> Value:
    source = function + "(0xffffffffu, {0}, {1})"
    return Value(current().emit(Ops.CUSTOM, value.uop, constant(which, INT).uop, dtype=value.dtype, arg=source))
