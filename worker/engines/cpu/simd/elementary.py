"""Rounding, exp and log on vectors. The C library's versions differ from one machine to the next; these cannot."""

import math

from shardctl.worker.engines.cpu.compiler import inline
from shardctl.worker.engines.cpu.simd.vectors import (
    Floats,
    bits_of,
    fma,
    from_bits,
    maximum,
    minimum,
    select,
    to_floats,
)

# Floats of this size are whole numbers, so adding it rounds, and leaves the integer in the lowest bits.
_ROUNDER = 1.5 * 2**23
_LOG2_E = 1.4426950408889634
# ln 2 in two parts, of which the first times any exponent is exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = -2.1219444005469057e-4
_SQRT_HALF_BITS = 0x3F3504F3
_ONE_BITS = 0x3F800000


@inline
def nearest(x: Floats) -> Floats:
    """The nearest whole number, ties to even, for |x| < 2**22."""
    return (x + _ROUNDER) - _ROUNDER


@inline
def clamp(x: Floats, low: float, high: float) -> Floats:
    """NaN becomes `low`."""
    return minimum(maximum(x, low), high)


@inline
def exp(x: Floats) -> Floats:
    """Within 2 units in the last place. It is 0 below -87, and stops growing at 88."""
    bounded = minimum(88.0, x)
    shifted = fma(bounded, _LOG2_E, _ROUNDER)
    twos = shifted - _ROUNDER
    rest = fma(twos, -_LN2_LOW, fma(twos, -_LN2_HIGH, bounded))
    series = fma(fma(fma(fma(rest, 1 / 5040, 1 / 720), rest, 1 / 120), rest, 1 / 24), rest, 1 / 6)
    series = fma(fma(fma(series, rest, 1 / 2), rest, 1.0), rest, 1.0)
    return select(x < -87.0, 0.0, series * from_bits((bits_of(shifted) << 23) + _ONE_BITS))


@inline
def exp2(x: Floats) -> Floats:
    """2**x for x up to 64, within 4 units in the last place. It stops falling at -64, to keep products normal."""
    bounded = maximum(-64.0, x)
    shifted = bounded + _ROUNDER
    rest = bounded - (shifted - _ROUNDER)
    series = fma(fma(fma(rest, 0.001326475, 0.00967152064), rest, 0.0555073376), rest, 0.24022242)
    series = fma(fma(series, rest, 0.693146978), rest, 1.0)
    return series * from_bits((bits_of(shifted) << 23) + _ONE_BITS)


@inline
def sigmoid(x: Floats) -> Floats:
    return 1.0 / (1.0 + exp(-x))


@inline
def softplus(x: Floats) -> Floats:
    """log(1 + exp(x)), corrected for the rounding of the sum, so that it keeps its precision far below 0."""
    small = exp(-abs(x))
    total = 1.0 + small
    return maximum(0.0, x) + select(total == 1.0, small, log(total) * small / (total - 1.0))


@inline
def log(x: Floats) -> Floats:
    """Within 3 units in the last place, for positive, normal x. It is -inf at 0."""
    # x = mantissa * 2**twos, with the mantissa between sqrt(1/2) and sqrt(2).
    bits = bits_of(x) + (_ONE_BITS - _SQRT_HALF_BITS)
    twos = to_floats((bits >> 23) - 127)
    mantissa = from_bits((bits & 0x7FFFFF) + _SQRT_HALF_BITS)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    square = ratio * ratio
    series = fma(fma(fma(square, 2 / 9, 2 / 7), square, 2 / 5), square, 2 / 3)
    of_mantissa = fma(series * square, ratio, ratio + ratio)
    return select(x == 0.0, -math.inf, fma(twos, _LN2_HIGH, fma(twos, _LN2_LOW, of_mantissa)))
