"""Arithmetic on vectors of 16 lanes: `Floats` (float32), `Ints` (int32) and the `Mask` that a comparison gives.

The usual operators work lane by lane, and a number stands for a vector full of it. Integers wrap around, and `>>`
shifts zeros in. Nothing is ever fused or reordered: a fused multiply-add is written `fma`.
"""

import operator
from functools import partial, reduce, wraps
from typing import Any, TypeAlias

from numba import types

from shardctl.worker.engines.cpu.simd.intrinsics import (
    F32,
    I1,
    I32,
    LANES,
    Builder,
    Emitter,
    Tile,
    Value,
    VectorType,
    call,
    define_operator,
    filled,
    intrinsic,
    pick,
    repeat,
    vector_of,
)

Floats: TypeAlias = Any
Ints: TypeAlias = Any
Mask: TypeAlias = Any


def _lanewise(emit: Emitter) -> Emitter:
    """Extend what `emit` does with single vectors to tiles and numbers."""

    @wraps(emit)
    def emit_tile(b: Builder, *operands: Tile | Value) -> Tile:
        has_floats = any(_lane_type(operand) == F32 for operand in operands)
        tiles = [_as_tile(b, operand, has_floats) for operand in operands]
        height = max(map(len, tiles))
        broadcast = [tile * (height // len(tile)) for tile in tiles]
        return [emit(b, *row) for row in zip(*broadcast, strict=True)]

    return emit_tile


def _lane_type(operand: Tile | Value) -> Any:
    return operand[0].type.element if isinstance(operand, list) else operand.type


def _as_tile(b: Builder, operand: Tile | Value, among_floats: bool) -> Tile:
    if isinstance(operand, list):
        return operand
    return [repeat(b, _as_lane(b, operand, among_floats))]


def _as_lane(b: Builder, number: Value, among_floats: bool) -> Value:
    if number.type == F32:
        return number
    return b.sitofp(number, F32) if among_floats else b.trunc(number, I32)


def _holds_floats(vector: Value) -> bool:
    return bool(vector.type.element == F32)


def _compare(b: Builder, relation: str, x: Value, y: Value) -> Value:
    if not _holds_floats(x):
        return b.icmp_signed(relation, x, y)
    return b.fcmp_unordered(relation, x, y) if relation == "!=" else b.fcmp_ordered(relation, x, y)


def _add(b: Builder, x: Value, y: Value) -> Value:
    return b.fadd(x, y) if _holds_floats(x) else b.add(x, y)


# Each instruction set has its own idea of max(NaN, y) and max(0, -0). These give y.
def _larger(b: Builder, x: Value, y: Value) -> Value:
    return b.select(_compare(b, ">", x, y), x, y)


def _smaller(b: Builder, x: Value, y: Value) -> Value:
    return b.select(_compare(b, "<", x, y), x, y)


def _define_operators() -> None:
    binary: dict[str, Emitter] = {
        "add": _add,
        "sub": lambda b, x, y: b.fsub(x, y) if _holds_floats(x) else b.sub(x, y),
        "mul": lambda b, x, y: b.fmul(x, y) if _holds_floats(x) else b.mul(x, y),
        "truediv": lambda b, x, y: b.fdiv(x, y),
        "and": lambda b, x, y: b.and_(x, y),
        "or": lambda b, x, y: b.or_(x, y),
        "xor": lambda b, x, y: b.xor(x, y),
        "lshift": lambda b, x, y: b.shl(x, y),
        "rshift": lambda b, x, y: b.lshr(x, y),
    }
    binary |= {f"i{name}": emit for name, emit in binary.items()}  # the in-place forms, such as +=
    for name, relation in {"lt": "<", "le": "<=", "eq": "==", "ne": "!=", "ge": ">=", "gt": ">"}.items():
        binary[name] = lambda b, x, y, relation=relation: _compare(b, relation, x, y)
    patterns = (VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)
    for name, emit in binary.items():
        define_operator(getattr(operator, f"__{name}__"), _lanewise(emit), *patterns)

    unary: dict[Emitter, Emitter] = {
        operator.neg: lambda b, x: b.fneg(x) if _holds_floats(x) else b.sub(filled(x.type, 0), x),
        operator.invert: lambda b, x: b.not_(x),
        abs: lambda b, x: call(b, f"llvm.fabs.v{LANES}f32", x.type, x),
    }
    for function, emit in unary.items():
        define_operator(function, _lanewise(emit), (VectorType,))


_define_operators()

maximum = intrinsic(_lanewise(_larger))
minimum = intrinsic(_lanewise(_smaller))


@intrinsic
@_lanewise
def splat(b: Builder, number: Value) -> Value:
    """`Floats` full of a float, or `Ints` full of an integer."""
    return number


@intrinsic
def zeros(b: Builder, height: Value) -> Tile:
    """A tile of `Floats`. A height is always a constant."""
    return [filled(vector_of(F32), 0.0)] * int(height.constant)


@intrinsic
def lane_numbers(b: Builder) -> Tile:
    """0, 1, ... 15."""
    return [vector_of(I32)(list(range(LANES)))]


@intrinsic
@_lanewise
def fma(b: Builder, x: Value, y: Value, z: Value) -> Value:
    """x * y + z, rounded once."""
    return call(b, f"llvm.fma.v{LANES}f32", x.type, x, y, z)


@intrinsic
@_lanewise
def select(b: Builder, mask: Value, if_set: Value, otherwise: Value) -> Value:
    return b.select(mask, if_set, otherwise)


@intrinsic
@_lanewise
def to_floats(b: Builder, ints: Value) -> Value:
    return b.sitofp(ints, vector_of(F32))


@intrinsic
@_lanewise
def to_ints(b: Builder, floats: Value) -> Value:
    """Round towards zero. The values must fit."""
    return b.fptosi(floats, vector_of(I32))


@intrinsic
@_lanewise
def bits_of(b: Builder, floats: Value) -> Value:
    return b.bitcast(floats, vector_of(I32))


@intrinsic
@_lanewise
def from_bits(b: Builder, ints: Value) -> Value:
    return b.bitcast(ints, vector_of(F32))


@intrinsic
def lane(b: Builder, vector: Tile, index: Value) -> Value:
    (only,) = vector
    return b.extract_element(only, index)


@intrinsic
@_lanewise
def neighbours(b: Builder, vector: Value) -> Value:
    """Lanes 0 and 1 change places, as do 2 and 3, and so on."""
    return pick(b, vector, [index ^ 1 for index in range(LANES)])


def fold(b: Builder, vector: Tile, combine: Emitter) -> Value:
    """Combine the upper half of the lanes with the lower half until one is left."""
    (rest,) = vector
    while (half := rest.type.count // 2) > 0:
        rest = combine(b, pick(b, rest, range(half)), pick(b, rest, range(half, 2 * half)))
    return b.extract_element(rest, I32(0))


@intrinsic
def sum_of(b: Builder, vector: Tile) -> Value:
    return fold(b, vector, _add)


@intrinsic
def add_vectors(b: Builder, tile: Tile) -> Tile:
    """The sum of a tile's vectors, from first to last."""
    return [reduce(partial(_add, b), tile)]


@intrinsic
def max_of(b: Builder, vector: Tile) -> Value:
    return fold(b, vector, _larger)


@intrinsic
def min_of(b: Builder, vector: Tile) -> Value:
    return fold(b, vector, _smaller)


@intrinsic
def any_of(b: Builder, mask: Tile) -> Value:
    (only,) = mask
    return call(b, f"llvm.vector.reduce.or.v{LANES}i1", I1, only)
