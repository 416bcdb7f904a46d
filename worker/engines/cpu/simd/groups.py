"""Exact integer dot products of 32 quantised weights with 32 quantised inputs, for 16 outputs at once.

A block of weights is a run of quads and then 16 float16 scales. A quad is 64 bytes: four consecutive columns of each
of 16 rows. Weights are stored unsigned, above their zero level, and q4 keeps the next quad in the high nibbles. The
odd columns of q8 are signed instead, so that two neighbours read as one int16 are `even + 256 * odd`.

A group of inputs is a float32 scale, an int32 that cancels the weights' zero level, the float32 sum of the inputs, and
32 levels within +-127, in the form that this CPU multiplies fastest.
"""

from collections.abc import Iterator

from llvmlite import ir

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
from shardctl.worker.engines.cpu.simd.memory import rows_of
from shardctl.worker.engines.cpu.simd.target import AVX2, AVX512, NEON, NEON_DOT, REGISTER_BITS, VNNI, X86
from shardctl.worker.engines.cpu.simd.vectors import fold

GROUP = 32
BITS = {"q8": 8, "q4": 4}

_QUAD_BYTES = 4 * LANES
_CORRECTION_AT = 4
_SUM_AT = 8
_LEVELS_AT = 12
# One register, seen as lanes of three widths.
_BYTES, _SHORTS, _INTS = (vector_of(lane, REGISTER_BITS // lane.width) for lane in (I8, I16, I32))
_X86_NAME = "llvm.x86.avx512.{}.512" if AVX512 else "llvm.x86.avx2.{}"


def block_shape(element: str) -> tuple[str, int, int]:
    """Its levels, its columns, and the bytes that follow the levels for each row. See affine.py for the long names."""
    if element in BITS:
        return element, GROUP, 2
    levels, columns, factors = element.split("/")
    return levels, int(columns), 8 if factors == "float32" else 4


def block_bytes(element: str) -> int:
    levels, columns, factor_bytes = block_shape(element)
    return LANES * (columns * BITS[levels] // 8 + factor_bytes)


def group_bytes(element: str) -> int:
    """The size of a group of inputs for weights of that type."""
    return _LEVELS_AT + GROUP * (2 if _needs_shorts(element) else 1)


def _needs_shorts(element: str) -> bool:
    """Without a byte dot product the factors are widened. AVX2's would saturate on 8-bit weights."""
    return not (VNNI or NEON or (AVX2 and element == "q4"))


@intrinsic
def weight_bits(b: Builder, weights: IrPointer) -> Value:
    return I64(BITS[block_shape(weights.element)[0]])


@intrinsic
def block_size(b: Builder, weights: IrPointer) -> Value:
    return I64(block_bytes(weights.element))


@intrinsic
def block_columns(b: Builder, weights: IrPointer) -> Value:
    return I64(block_shape(weights.element)[1])


@intrinsic
def group_size(b: Builder, inputs: IrPointer) -> Value:
    return I64(group_bytes(inputs.element))


@intrinsic
def quads_of(b: Builder, block: IrPointer) -> IrPointer:
    """The block's weights as int32, one for each row of each quad."""
    return IrPointer(block.pointer, "int32")


@intrinsic
def scales_of(b: Builder, block: IrPointer) -> IrPointer:
    return IrPointer(block.plus(b, block_bytes(block.element) - 2 * LANES).pointer, "float16")


@intrinsic
def store_group(b: Builder, group: IrPointer, scale: Value, first_levels: Tile, last_levels: Tile) -> None:
    """Write a group of inputs, given its scale and the two halves of its levels."""
    levels = join(b, first_levels + last_levels)
    folded = b.add(*first_levels, *last_levels)
    group.plus(b, _SUM_AT).write(b, b.fmul(scale, b.sitofp(_total(b, folded), F32)))
    if _needs_shorts(group.element):
        # `(even + 256 * odd) * x + odd * (y - 256 * x)` spares masking the even weights. It fits: 257 * 127 < 2**15.
        evens, odds = (pick(b, levels, range(first, GROUP, 2)) for first in (0, 1))
        both = join(b, [evens, b.sub(odds, b.shl(evens, filled(evens.type, 8)))])
        order = [pair + offset for pair in range(0, GROUP // 2, 2) for offset in (0, 1, GROUP // 2, GROUP // 2 + 1)]
        levels = pick(b, b.trunc(both, vector_of(I16, GROUP)), order)
        if group.element == "q8":  # only its even weights have a zero level
            folded = evens
    else:
        levels = b.trunc(levels, vector_of(I8, GROUP))
    zero_level = 0 if _signs_weights(group.element) else 2 ** (BITS[group.element] - 1)
    group.write(b, scale)
    group.plus(b, _CORRECTION_AT).write(b, b.mul(_total(b, folded), I32(-zero_level)))
    group.plus(b, _LEVELS_AT).write(b, levels)


@intrinsic
def group_scales(b: Builder, groups: IrPointer, stride: Value, height: Value) -> Tile:
    return [repeat(b, group.read(b, F32)) for group in rows_of(b, groups, stride, height.constant)]


@intrinsic
def group_sums(b: Builder, groups: IrPointer, stride: Value, height: Value) -> Tile:
    return [repeat(b, group.plus(b, _SUM_AT).read(b, F32)) for group in rows_of(b, groups, stride, height.constant)]


@intrinsic
def group_dots(b: Builder, block: IrPointer, groups: IrPointer, stride: Value, height: Value) -> Tile:
    """For a group from each of `height` rows of inputs, its dot product with each row of the block."""
    rows = rows_of(b, groups, stride, height.constant)
    corrections = [repeat(b, row.plus(b, _CORRECTION_AT).read(b, I32), _INTS.count) for row in rows]
    # On AVX2 the products of a q4 group are summed in 16 bits, which is exact: 16 * 15 * 127 < 2**15.
    sums_in_shorts = AVX2 and not VNNI and block.element == "q4"
    sums = [[filled(_SHORTS, 0) if sums_in_shorts else start] * (LANES // _INTS.count) for start in corrections]
    add_products = _add_short_products if _needs_shorts(block.element) else _add_byte_products
    for index, factors in enumerate(_factors(b, block)):
        for registers, row in zip(sums, rows, strict=True):
            inputs = repeat(b, row.plus(b, _LEVELS_AT + 4 * index).read(b, I32), _INTS.count)
            registers[:] = [_pinned(b, add_products(b, *pair, inputs)) for pair in zip(registers, factors, strict=True)]
    if sums_in_shorts:
        ones = filled(_SHORTS, 1)
        sums = [
            [_add_short_products(b, start, part, ones) for part in parts]
            for start, parts in zip(corrections, sums, strict=True)
        ]
    return [join(b, registers) for registers in sums]


def _total(b: Builder, ints: Value) -> Value:
    return fold(b, [ints], lambda b, x, y: b.add(x, y))


def _pinned(b: Builder, register: Value) -> Value:
    """An empty instruction that pins a sum in place. Left free, LLVM regroups the sums and runs out of registers."""
    if not (X86 or NEON):
        return register
    constraint = "=w,0" if NEON else "=v,0"
    return b.asm(ir.FunctionType(register.type, [register.type]), "", constraint, [register], side_effect=True)


def _signs_weights(element: str) -> bool:
    """Arm multiplies signed bytes only, so there the zero level is taken off the weights themselves."""
    return NEON and element == "q8"


def _factors(b: Builder, block: IrPointer) -> Iterator[list[Value]]:
    """The registers of weights that meet each successive four bytes of inputs."""
    for quad in _quads(b, block):
        yield quad
        if _needs_shorts(block.element):
            yield [b.ashr(register, filled(_SHORTS, 8)) for register in quad]


def _quads(b: Builder, block: IrPointer) -> Iterator[list[Value]]:
    for start in range(0, block_bytes(block.element) - 2 * LANES, _QUAD_BYTES):
        stored = [block.plus(b, start + offset).read(b, _BYTES) for offset in range(0, _QUAD_BYTES, _BYTES.count)]
        if block.element == "q4":
            yield [b.bitcast(b.and_(register, filled(_BYTES, 15)), _SHORTS) for register in stored]
            yield [b.bitcast(b.lshr(register, filled(_BYTES, 4)), _SHORTS) for register in stored]
        else:
            flip = filled(_SHORTS, _sign_bits_to_flip())
            yield [b.xor(b.bitcast(register, _SHORTS), flip) for register in stored]


def _sign_bits_to_flip() -> int:
    """In each pair of q8 weights. Byte products want all weights signed on Arm, and all unsigned with VNNI."""
    if NEON:
        return 0x0080
    if VNNI:
        return -0x8000
    return 0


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
        return b.add(sums, call(b, name, _SHORTS, weights, inputs))
    if NEON_DOT:
        return call(b, "llvm.aarch64.neon.sdot.v4i32.v16i8", _INTS, sums, weights, inputs)
    # Two products still fit in 16 bits: 2 * 128 * 127 < 2**15.
    wide = vector_of(I16, _BYTES.count)
    pairs = _add_neighbours(b, b.mul(b.sext(weights, wide), b.sext(inputs, wide)))
    return b.add(sums, call(b, "llvm.aarch64.neon.saddlp.v4i32.v8i16", _INTS, pairs))


def _add_neighbours(b: Builder, vector: Value) -> Value:
    return b.add(*(pick(b, vector, range(first, vector.type.count, 2)) for first in (0, 1)))
