"""Conversion between float32 and the two 16-bit formats. Narrowing rounds to nearest, ties to even."""

from llvmlite import ir

from shardctl.worker.engines.cpu.simd.intrinsics import (
    F32,
    I16,
    I32,
    LANES,
    Builder,
    Value,
    filled,
    join,
    pick,
    vector_of,
)
from shardctl.worker.engines.cpu.simd.target import CONVERTS_HALVES

_FLOATS = vector_of(F32)
_INTS = vector_of(I32)
_SHORTS = vector_of(I16)
_HALVES = vector_of(ir.HalfType())
_PAIRS = vector_of(I32, LANES // 2)
_REBIAS = (127 - 15) << 23
_SMALLEST_NORMAL = 2.0**-14


def widen_float16(b: Builder, shorts: Value) -> Value:
    """For finite values only."""
    if CONVERTS_HALVES:
        return b.fpext(b.bitcast(shorts, _HALVES), _FLOATS)
    bits = b.zext(shorts, _INTS)
    size = b.and_(bits, _ints(0x7FFF))
    normal = b.add(b.shl(size, _ints(13)), _ints(_REBIAS))
    subnormal = b.bitcast(b.fmul(b.sitofp(size, _FLOATS), filled(_FLOATS, 2.0**-24)), _INTS)
    magnitude = b.select(b.icmp_signed("<", size, _ints(0x400)), subnormal, normal)
    return b.bitcast(b.or_(magnitude, b.shl(b.xor(bits, size), _ints(16))), _FLOATS)


def narrow_float16(b: Builder, floats: Value) -> Value:
    """For values that fit."""
    if CONVERTS_HALVES:
        return b.bitcast(b.fptrunc(floats, _HALVES), _SHORTS)
    bits = b.bitcast(floats, _INTS)
    size = b.and_(bits, _ints(0x7FFF_FFFF))
    normal = _round_off(b, b.sub(size, _ints(_REBIAS)), 13)
    # Floats next to 0.5 lie as far apart as float16's subnormals, so the addition does the rounding.
    half = filled(_FLOATS, 0.5)
    absolute = b.bitcast(size, _FLOATS)
    subnormal = b.sub(b.bitcast(b.fadd(absolute, half), _INTS), b.bitcast(half, _INTS))
    magnitude = b.select(b.fcmp_ordered("<", absolute, filled(_FLOATS, _SMALLEST_NORMAL)), subnormal, normal)
    return b.trunc(b.or_(magnitude, b.lshr(b.xor(bits, size), _ints(16))), _SHORTS)


def widen_bfloat16(b: Builder, shorts: Value) -> Value:
    """Lanes i and i + 8 share 32 bits, so that a shift and a mask part them without a shuffle."""
    pairs = b.bitcast(shorts, _PAIRS)
    return b.bitcast(join(b, [b.shl(pairs, filled(_PAIRS, 16)), b.and_(pairs, filled(_PAIRS, -0x10000))]), _FLOATS)


def narrow_bfloat16(b: Builder, floats: Value) -> Value:
    shorts = b.trunc(_round_off(b, b.bitcast(floats, _INTS), 16), _SHORTS)
    return pick(b, shorts, [i // 2 + i % 2 * LANES // 2 for i in range(LANES)])


def widen_exponent(b: Builder, octets: Value) -> Value:
    """A byte that is the exponent of a float32, and so a power of two."""
    return b.bitcast(b.shl(b.zext(octets, _INTS), _ints(23)), _FLOATS)


def _round_off(b: Builder, bits: Value, places: int) -> Value:
    odd = b.and_(b.lshr(bits, _ints(places)), _ints(1))
    return b.lshr(b.add(b.add(bits, _ints(2 ** (places - 1) - 1)), odd), _ints(places))


def _ints(number: int) -> Value:
    return filled(_INTS, number)
