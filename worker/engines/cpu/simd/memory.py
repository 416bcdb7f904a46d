"""Moving vectors to and from memory, which is a contiguous array or a pointer. Nothing checks bounds.

Indices count elements. The element type decides the conversion: 16-bit floats are widened and narrowed on the way.
A pointer also takes `pointer[index]` and `pointer + offset`.
"""

import operator

from numba import types

from shardctl.worker.engines.cpu.simd.halves import (
    narrow_bfloat16,
    narrow_float16,
    widen_bfloat16,
    widen_exponent,
    widen_float16,
)
from shardctl.worker.engines.cpu.simd.intrinsics import (
    I32,
    I64,
    LANES,
    VOID,
    Builder,
    IrPointer,
    PointerType,
    Tile,
    Value,
    call,
    define_operator,
    intrinsic,
    repeat,
    vector_of,
)

CACHE_LINE = 64

_WIDEN = {"float16": widen_float16, "bfloat16": widen_bfloat16, "exponent": widen_exponent}
_NARROW = {"float16": narrow_float16, "bfloat16": narrow_bfloat16}


def read_vector(b: Builder, source: IrPointer) -> Value:
    stored = source.read(b, vector_of(source.element_type))
    return _WIDEN[source.element](b, stored) if source.element in _WIDEN else stored


def _write(b: Builder, target: IrPointer, vector: Value) -> None:
    target.write(b, _NARROW[target.element](b, vector) if target.element in _NARROW else vector)


def rows_of(b: Builder, first: IrPointer, stride: Value, height: int) -> list[IrPointer]:
    return [first.plus(b, b.mul(stride, I64(row))) for row in range(height)]


@intrinsic
def load(b: Builder, memory: IrPointer, index: Value) -> Tile:
    return [read_vector(b, memory.plus(b, index))]


@intrinsic
def store(b: Builder, memory: IrPointer, index: Value, vector: Tile) -> None:
    (only,) = vector
    _write(b, memory.plus(b, index), only)


@intrinsic
def load_tile(b: Builder, memory: IrPointer, stride: Value, height: Value) -> Tile:
    """A vector from each of `height` rows."""
    return [read_vector(b, row) for row in rows_of(b, memory, stride, height.constant)]


@intrinsic
def store_tile(b: Builder, memory: IrPointer, stride: Value, tile: Tile) -> None:
    for row, vector in zip(rows_of(b, memory, stride, len(tile)), tile, strict=True):
        _write(b, row, vector)


@intrinsic
def splat_column(b: Builder, memory: IrPointer, stride: Value, height: Value) -> Tile:
    """One element from each of `height` rows, each filling a vector."""
    return [repeat(b, row.read(b, row.element_type)) for row in rows_of(b, memory, stride, height.constant)]


@intrinsic
def gather(b: Builder, memory: IrPointer, stride: Value) -> Tile:
    """One element from each of 16 rows."""
    vector = vector_of(memory.element_type)(None)
    for index, row in enumerate(rows_of(b, memory, stride, LANES)):
        vector = b.insert_element(vector, row.read(b, row.element_type), I32(index))
    return [vector]


@intrinsic
def scatter_halves(b: Builder, memory: IrPointer, stride: Value, vector: Tile) -> None:
    """One float16 to each of 16 rows."""
    halves = narrow_float16(b, *vector)
    for index, row in enumerate(rows_of(b, memory, stride, LANES)):
        row.write(b, b.extract_element(halves, I32(index)))


@intrinsic
def prefetch(b: Builder, memory: IrPointer, index: Value) -> None:
    """Start fetching a cache line. Any address will do, even one that is not mapped.

    It goes to the second level of cache, which can wait for more lines at once than the first, and does so while the
    core computes.
    """
    call(b, "llvm.prefetch.p0", VOID, memory.plus(b, index).pointer, I32(0), I32(2), I32(1))


def _get_element(b: Builder, memory: IrPointer, index: Value) -> Value:
    return memory.plus(b, index).read(b, memory.element_type)


def _set_element(b: Builder, memory: IrPointer, index: Value, value: Value) -> None:
    memory.plus(b, index).write(b, value)


define_operator(operator.add, lambda b, memory, offset: memory.plus(b, offset), (PointerType, types.Integer))
define_operator(operator.getitem, _get_element, (PointerType, types.Integer))
define_operator(operator.setitem, _set_element, (PointerType, types.Integer, types.Number))
