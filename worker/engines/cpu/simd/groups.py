"""Exact integer dot products of 32 quantised weights with 32 quantised inputs, for 16 outputs at once.

A group of inputs is a float32 scale, four bytes that cancel the weights' zero level, the float32 sum of the inputs, and
32 levels within +-127, in the form that this CPU multiplies fastest. For weights with a sub-scale for each half of a
group, the second half's correction takes the place of the sum.
"""

from collections.abc import Iterator
from functools import reduce
from itertools import islice

from llvmlite import ir

from shardctl.worker.engines.cpu.simd.blocks import WeightGroup, look_up
from shardctl.worker.engines.cpu.simd.intrinsics import (
    F32,
    I8,
    I16,
    I32,
    I64,
    LANES,
    Builder,
    IrPointer,
    Tile,
    Value,
    call,
    filled,
    intrinsic,
    join,
    pick,
    repeat,
    vector_of,
)
from shardctl.worker.engines.cpu.simd.layouts import GROUP, LEVELS, QUAD_BYTES, Levels
from shardctl.worker.engines.cpu.simd.memory import rows_of
from shardctl.worker.engines.cpu.simd.target import AVX2, AVX512, NEON, NEON_DOT, REGISTER_BITS, VNNI, X86
from shardctl.worker.engines.cpu.simd.vectors import fold

_CORRECTIONS_AT = 4
_SUM_AT = 8
_LEVELS_AT = 12
# One register, seen as lanes of three widths.
_BYTES, _SHORTS, _INTS = (vector_of(lane, REGISTER_BITS // lane.width) for lane in (I8, I16, I32))
_REGISTERS = LANES // _INTS.count  # of a vector
_EVEN_SIGN, _ODD_SIGN = 0x0080, -0x8000  # in a pair of bytes
_X86_NAME = "llvm.x86.avx512.{}.512" if AVX512 else "llvm.x86.avx2.{}"


def group_bytes(inputs: str) -> int:
    """The size of a group of inputs of that kind."""
    return _LEVELS_AT + GROUP * (2 if _needs_shorts(inputs) else 1)


def _needs_shorts(inputs: str) -> bool:
    """Without a byte dot product the factors are widened. AVX2's would saturate on 8-bit weights."""
    return not (VNNI or NEON or (AVX2 and inputs != "q8"))


def _sums_in_shorts(inputs: str) -> bool:
    """AVX2 adds products of bytes into two int16 for each row. They may wrap around, since the corrected sums fit.

    The largest are those of q5 and of half a group of q6: 16 * 16 * 127 = 8 * 32 * 127 < 2**15.
    """
    return AVX2 and not VNNI and not _is_wide(inputs)


def _is_wide(inputs: str) -> bool:
    """Whether its weights fill a byte."""
    return LEVELS[inputs].zero == 128


@intrinsic
def group_size(b: Builder, inputs: IrPointer) -> Value:
    return I64(group_bytes(inputs.element))


@intrinsic
def pair_limit(b: Builder, inputs: IrPointer) -> Value:
    return I64(LEVELS[inputs.element].pair_limit)


@intrinsic
def store_group(b: Builder, group: IrPointer, scale: Value, first_levels: Tile, last_levels: Tile) -> None:
    """Write a group of inputs, given its scale and the two halves of its levels."""
    halves = first_levels + last_levels
    whole = b.add(*halves)
    group.write(b, scale)
    group.plus(b, _SUM_AT).write(b, b.fmul(scale, b.sitofp(_total(b, whole), F32)))
    for part, inputs in enumerate(halves if LEVELS[group.element].parts == 2 else [whole]):
        group.plus(b, _CORRECTIONS_AT + 4 * part).write(b, _correction(b, group.element, inputs))
    levels = join(b, halves)
    if _needs_shorts(group.element):
        # `(even + 256 * odd) * x + odd * (y - 256 * x)` spares masking the even weights. It fits: 257 * 127 < 2**15.
        evens, odds = (pick(b, levels, range(first, GROUP, 2)) for first in (0, 1))
        both = join(b, [evens, b.sub(odds, b.shl(evens, filled(evens.type, 8)))])
        order = [pair + offset for pair in range(0, GROUP // 2, 2) for offset in (0, 1, GROUP // 2, GROUP // 2 + 1)]
        levels = pick(b, b.trunc(both, vector_of(I16, GROUP)), order)
    else:
        levels = b.trunc(levels, vector_of(I8, GROUP))
    group.plus(b, _LEVELS_AT).write(b, levels)


def _correction(b: Builder, kind: str, inputs: Value) -> Value:
    """What a row's sum starts from, so that the weights' zero level adds nothing to it."""

    def of_columns(*places: int) -> Value:
        """Of those in every four."""
        total = _total(b, pick(b, inputs, [lane for lane in range(LANES) if lane % 4 in places]))
        return b.mul(total, I32(-_added_level(LEVELS[kind])))

    if _sums_in_shorts(kind):
        return b.or_(b.and_(of_columns(0, 1), I32(0xFFFF)), b.shl(of_columns(2, 3), I32(16)))
    if _needs_shorts(kind) and _is_wide(kind):  # its odd weights are signed
        return of_columns(0, 2)
    return of_columns(0, 1, 2, 3)


@intrinsic
def group_scales(b: Builder, groups: IrPointer, stride: Value, height: Value) -> Tile:
    return [repeat(b, group.read(b, F32)) for group in rows_of(b, groups, stride, height.constant)]


@intrinsic
def group_sums(b: Builder, groups: IrPointer, stride: Value, height: Value) -> Tile:
    return [repeat(b, group.plus(b, _SUM_AT).read(b, F32)) for group in rows_of(b, groups, stride, height.constant)]


@intrinsic
def group_dots(b: Builder, panel: IrPointer, index: Value, groups: IrPointer, stride: Value, height: Value) -> Tile:
    """For a group from each of `height` rows of inputs, its dot product with the values of each row of the panel's."""
    weights = WeightGroup(b, panel, index)
    levels = weights.layout.levels
    rows = rows_of(b, groups, stride, height.constant)
    add_products = _add_short_products if _needs_shorts(levels.inputs) else _add_byte_products
    steps = enumerate(_factors(b, weights))
    steps_in_part = (group_bytes(levels.inputs) - _LEVELS_AT) // 4 // levels.parts
    parts = []
    for part in range(levels.parts):
        sums = [[_first_sum(b, levels, row, part)] * _REGISTERS for row in rows]
        for step, factors in islice(steps, steps_in_part):
            for registers, row in zip(sums, rows, strict=True):
                inputs = repeat(b, row.plus(b, _LEVELS_AT + 4 * step).read(b, I32), _INTS.count)
                pairs = zip(registers, factors, strict=True)
                registers[:] = [_pinned(b, add_products(b, *pair, inputs)) for pair in pairs]
        multipliers = weights.sub_factor(part) if levels.parts > 1 else filled(vector_of(I32), 1)
        parts.append([_multiplied(b, registers, multipliers) for registers in sums])
    return [reduce(b.add, of_row) for of_row in zip(*parts, strict=True)]


def _first_sum(b: Builder, levels: Levels, inputs: IrPointer, part: int) -> Value:
    correction = inputs.plus(b, _CORRECTIONS_AT + 4 * part).read(b, I32) if levels.zero else I32(0)
    return b.bitcast(repeat(b, correction, _INTS.count), _SHORTS if _sums_in_shorts(levels.inputs) else _INTS)


def _multiplied(b: Builder, sums: list[Value], multipliers: Value) -> Value:
    """A vector of int32, from the registers of sums. The multipliers fit in 16 bits."""
    if sums[0].type == _INTS:
        return b.mul(join(b, sums), multipliers)
    kind = multipliers.type
    twice = b.or_(b.and_(multipliers, filled(kind, 0xFFFF)), b.shl(multipliers, filled(kind, 16)))
    registers = [pick(b, twice, range(first, first + _INTS.count)) for first in range(0, LANES, _INTS.count)]
    return join(b, [_add_short_products(b, filled(_INTS, 0), *pair) for pair in zip(sums, registers, strict=True)])


def _total(b: Builder, ints: Value) -> Value:
    return fold(b, [ints], lambda b, x, y: b.add(x, y))


def _pinned(b: Builder, register: Value) -> Value:
    """An empty instruction that pins a sum in place. Left free, LLVM regroups the sums and runs out of registers."""
    if not (X86 or NEON):
        return register
    constraint = "=w,0" if NEON else "=v,0"
    return b.asm(ir.FunctionType(register.type, [register.type]), "", constraint, [register], side_effect=True)


def _added_level(levels: Levels) -> int:
    """What weights are multiplied with, above their values. Arm multiplies only signed bytes, so 128 is too much."""
    return 0 if NEON and _is_wide(levels.inputs) else levels.zero


def _factors(b: Builder, weights: WeightGroup) -> Iterator[list[Value]]:
    """The registers of weights that meet each successive four bytes of inputs."""
    levels = weights.layout.levels
    by_register = [weights.quads(I64(offset), _BYTES.count) for offset in range(0, QUAD_BYTES, _BYTES.count)]
    for quad in zip(*by_register, strict=True):
        registers = [_as_multiplied(b, levels, register) for register in quad]
        yield registers
        if _needs_shorts(levels.inputs):
            yield [b.ashr(register, filled(_SHORTS, 8)) for register in registers]


def _as_multiplied(b: Builder, levels: Levels, stored: Value) -> Value:
    """Byte products want 8-bit weights all signed on Arm, and all unsigned with VNNI. Others want them as q8 is."""
    flipped_signs = 0
    if levels.table:
        stored = look_up(b, [value + _added_level(levels) for value in levels.table], stored)
        if _is_wide(levels.inputs) and _needs_shorts(levels.inputs):
            flipped_signs = _ODD_SIGN
    elif levels.bits == 8 and not _needs_shorts(levels.inputs):
        flipped_signs = _EVEN_SIGN if NEON else _ODD_SIGN
    return b.xor(b.bitcast(stored, _SHORTS), filled(_SHORTS, flipped_signs))


def _add_short_products(b: Builder, sums: Value, weights: Value, inputs: Value) -> Value:
    """Add two products of int16 to each int32."""
    inputs = b.bitcast(inputs, _SHORTS)
    if AVX2:
        return b.add(sums, call(b, _X86_NAME.format("pmaddw.d" if AVX512 else "pmadd.wd"), _INTS, weights, inputs))
    wide = vector_of(I32, _SHORTS.count)
    return b.add(sums, _add_neighbours(b, b.mul(b.sext(weights, wide), b.sext(inputs, wide))))


def _add_byte_products(b: Builder, sums: Value, weights: Value, inputs: Value) -> Value:
    """Add four products of bytes to each 32 bits."""
    weights = b.bitcast(weights, _BYTES)
    inputs = b.bitcast(inputs, _BYTES)
    if VNNI:
        return call(b, f"llvm.x86.avx512.vpdpbusd.{REGISTER_BITS}", _INTS, sums, weights, inputs)
    if AVX2:
        name = _X86_NAME.format("pmaddubs.w" if AVX512 else "pmadd.ub.sw")
        pairs = call(b, name, _SHORTS, weights, inputs)
        return b.add(sums, pairs) if sums.type == _SHORTS else _add_short_products(b, sums, pairs, filled(_SHORTS, 1))
    if NEON_DOT:
        return call(b, "llvm.aarch64.neon.sdot.v4i32.v16i8", _INTS, sums, weights, inputs)
    # Two products still fit in 16 bits: 2 * 128 * 127 < 2**15.
    wide = vector_of(I16, _BYTES.count)
    pairs = _add_neighbours(b, b.mul(b.sext(weights, wide), b.sext(inputs, wide)))
    return b.add(sums, call(b, "llvm.aarch64.neon.saddlp.v4i32.v8i16", _INTS, pairs))


def _add_neighbours(b: Builder, vector: Value) -> Value:
    return b.add(*(pick(b, vector, range(first, vector.type.count, 2)) for first in (0, 1)))
