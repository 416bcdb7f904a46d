"""Numbers that are packed into words, with the first in the lowest bits: two 16-bit floats, or four bytes.

With CUDA each function is an instruction from `intrinsics.cuh`. What stands here defines it for other devices.
"""

from collections.abc import Sequence

from tinygrad import dtypes
from tinygrad.uop.ops import Ops

from shardctl.worker.engines.tinygrad.language.arrays import Array, statement
from shardctl.worker.engines.tinygrad.language.trace import current, features
from shardctl.worker.engines.tinygrad.language.values import (
    FLOAT,
    INT,
    WORD,
    Index,
    Number,
    Value,
    constant,
    intrinsic,
    total_of,
    where,
)

_LARGEST_HALF = 65504.0
_SMALLEST_NORMAL_HALF = 2.0**-14
_EXPONENT_GAP = (127 - 15) << 23  # between the exponents' biases, in a float32's bits
_EXTRA_BITS = 13  # of a float32's fraction


def unpack_halves(word: Value) -> tuple[Value, Value]:
    """Two float16s. An infinite one may become NaN."""
    if features().has_intrinsics:
        return intrinsic("low_half({0})", FLOAT, word), intrinsic("high_half({0})", FLOAT, word)
    return _widened(word & 0xFFFF), _widened(word >> 16)


def pack_halves(first: Value, second: Value) -> Value:
    """Each is rounded to the nearest float16, and the largest stands for all beyond it."""
    first, second = (each.clip(-_LARGEST_HALF, _LARGEST_HALF) for each in (first, second))
    if features().has_intrinsics:
        return intrinsic("pack_halves({0}, {1})", WORD, first, second)
    return _narrowed(first) | _narrowed(second) << 16


def pack_small_halves(first: Value, second: Value) -> Value:
    """`pack_halves` in one instruction, for numbers within the range of a float16. Others may become infinite."""
    if features().has_intrinsics:
        return intrinsic("pack_halves({0}, {1})", WORD, first, second)
    return pack_halves(first, second)


def multiply_add_halves(first: Value, second: Index, addend: Index) -> Value:
    """`first * second + addend`, for each of the two float16s in these words."""
    words = [constant(word, WORD) for word in (first, second, addend)]
    if features().has_intrinsics:
        return intrinsic("multiply_add_halves({0}, {1}, {2})", WORD, *words)
    return pack_halves(*(x * y + z for x, y, z in zip(*map(unpack_halves, words), strict=True)))


def unpack_bfloats(word: Value) -> tuple[Value, Value]:
    return (word << 16).bitcast(FLOAT), (word & 0xFFFF0000).bitcast(FLOAT)


def dot_bytes(first: Value, second: Value, total: Number = 0) -> Value:
    """An `INT` total, plus the dot product of two words of signed bytes."""
    if features().has_intrinsics:
        return intrinsic("dot_bytes({0}, {1}, {2})", INT, first, second, constant(total, INT))
    return total_of(_signed_byte(first, index) * _signed_byte(second, index) for index in range(4)) + total


def permute_bytes(first: Index, second: Index, selector: Index) -> Value:
    """Four of the eight bytes of two words. Each of the selector's lowest four nibbles names one, from 0 to 7."""
    low, high, nibbles = (constant(word, WORD) for word in (first, second, selector))
    if features().has_intrinsics:
        return intrinsic("permute_bytes({0}, {1}, {2})", WORD, low, high, nibbles)
    places = [nibbles >> 4 * index & 7 for index in range(4)]
    octets = [where(place < 4, low, high) >> place % 4 * 8 & 255 for place in places]
    return total_of(octet << 8 * index for index, octet in enumerate(octets))


def multiply_tiles(totals: Array, left: Sequence[Value], right: Sequence[Value]) -> None:
    """On a warp's tensor cores, add the product of 16 x 16 and 16 x 8 float16s to 16 x 8 floats in four registers.

    Let g be lane // 4, and t be lane % 4 * 2. A lane holds these, and the next column or, of `right`, the next row:
    `left[g, t]`, `left[g + 8, t]`, `left[g, t + 8]` and `left[g + 8, t + 8]`; `right[t, g]` and `right[t + 8, g]`;
    `totals[g, t]` and `totals[g + 8, t]`.
    """
    trace = current()
    if trace.features.has_intrinsics:
        words = (word.uop for word in (*left, *right))
        statement("multiply_tiles({0}, {1}, {2}, {3}, {4}, {5}, {6});", totals.address(), *words)
        return
    halves = ([half.cast(dtypes.half) for word in tile for half in unpack_halves(word)] for tile in (left, right))
    tiles = (*halves, [totals[index] for index in range(4)])
    stacks = [trace.emit(Ops.STACK, *(value.uop for value in tile)) for tile in tiles]
    product = trace.emit(Ops.WMMA, *stacks, arg=((8, 16, 16), dtypes.half, "CUDA", 32, None))
    for index in range(4):
        totals[index] = Value(trace.emit(Ops.INDEX, product, constant(index).uop))


def _signed_byte(word: Value, index: int) -> Value:
    return (word << 24 - 8 * index).bitcast(INT) >> 24


def _widened(bits: Value) -> Value:
    """By hand, since not every device has float16."""
    magnitude = bits & 0x7FFF
    normal = ((magnitude << _EXTRA_BITS) + _EXPONENT_GAP).bitcast(FLOAT)
    size = where(magnitude < 0x400, magnitude.cast(FLOAT) * 2.0**-24, normal)
    size = where(magnitude < 0x7C00, size, float("nan"))
    return where(bits < 0x8000, size, -size)


def _narrowed(value: Value) -> Value:
    bits = value.bitcast(WORD)
    magnitude = bits & 0x7FFFFFFF
    size = magnitude.bitcast(FLOAT)
    to_nearest_even = (1 << _EXTRA_BITS - 1) - 1 + (magnitude >> _EXTRA_BITS & 1)
    normal = magnitude - _EXPONENT_GAP + to_nearest_even >> _EXTRA_BITS
    subnormal = (size + 0.5).bitcast(WORD) & 0x7FF  # the last bit of a float near 0.5 is worth the smallest float16
    half = where(size < _SMALLEST_NORMAL_HALF, subnormal, normal)
    return where(size.ne(size), 0x7E00, half) | bits >> 16 & 0x8000
