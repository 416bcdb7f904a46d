"""Elementary functions of floats."""

import math

from tinygrad.uop.ops import Ops

from shardctl.worker.engines.tinygrad.language.trace import current
from shardctl.worker.engines.tinygrad.language.values import FLOAT, INT, Value, intrinsic, where

# Nearly a quarter turn, in parts so short that their products with a count of up to 2 ** 19 are exact.
_QUARTER_TURN = (25 / 2**4, 17 / 2**11, -19 / 2**22)
_TAYLOR_TERMS = 6


def exp2(x: Value) -> Value:
    return _built_in(Ops.EXP2, "__builtin_exp2f({0})", x)


def exp(x: Value) -> Value:
    return exp2(x * math.log2(math.e))


def log(x: Value) -> Value:
    return _built_in(Ops.LOG2, "__builtin_log2f({0})", x) * math.log(2)


def sqrt(x: Value) -> Value:
    return Value(current().compute(Ops.SQRT, x.uop))


def reciprocal(x: Value) -> Value:
    """`1 / x` for a normal float. With CUDA it may be off in its last bit, and has no branch."""
    return intrinsic("reciprocal({0})", FLOAT, x) if current().features.has_intrinsics else 1 / x


def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


def tanh(x: Value) -> Value:
    return 2 * sigmoid(2 * x) - 1


def cosine_and_sine(radians: Value) -> tuple[Value, Value]:
    """Of an angle that is not negative. A GPU's own functions are coarse far from 0, where most positions are."""
    quarters = (radians * (2 / math.pi) + 0.5).cast(INT)
    rest = radians
    for part in (*_QUARTER_TURN, math.pi / 2 - sum(_QUARTER_TURN)):
        rest = rest - quarters.cast(FLOAT) * part
    cosine = _taylor(rest * rest, first_power=0)
    sine = _taylor(rest * rest, first_power=1) * rest
    is_odd = (quarters & 1).ne(0)
    sign = where((quarters & 2).ne(0), -1.0, 1.0)
    return where(is_odd, -sine, cosine) * sign, where(is_odd, cosine, sine) * sign


def _taylor(square: Value, first_power: int) -> Value:
    """The alternating series of the cosine, or that of the sine divided by its argument."""
    first, *others = ((-1) ** term / math.factorial(2 * term + first_power) for term in reversed(range(_TAYLOR_TERMS)))
    result: Value = square * first + others[0]
    for coefficient in others[1:]:
        result = result * square + coefficient
    return result


def _built_in(op: Ops, in_clang: str, x: Value) -> Value:
    """tinygrad's renderer for the processor has none, and takes them from the C library here."""
    trace = current()
    return Value(trace.compute(op, x.uop)) if op in trace.renderer.code_for_op else intrinsic(in_clang, FLOAT, x)
