"""The numbers that a kernel computes with."""

from collections.abc import Iterable
from functools import reduce
from typing import NoReturn

from tinygrad import UOp, dtypes
from tinygrad.dtype import DType
from tinygrad.uop.ops import Ops

from shardctl.worker.engines.tinygrad.language.trace import current

FLOAT: DType = dtypes.float32
INT: DType = dtypes.int32
WORD: DType = dtypes.uint32  # 32 bits, whose arithmetic wraps around


class Value:
    """A number that is known only on the device. It lasts until the end of the `loop` or `when` that computed it.

    Both sides of an operator have one type, or one is a Python number. `//` and `%` are for numbers that are not
    negative. The compiler may regroup a sum or a product of floats that is written as one expression.
    """

    def __init__(self, uop: UOp) -> None:
        self.uop = uop

    @property
    def dtype(self) -> DType:
        return self.uop.dtype

    def cast(self, dtype: DType) -> "Value":
        """A float becomes an integer by dropping its fraction."""
        return self if dtype == self.dtype else Value(current().compute(Ops.CAST, self.uop, arg=dtype))

    def bitcast(self, dtype: DType) -> "Value":
        return self if dtype == self.dtype else Value(current().compute(Ops.BITCAST, self.uop, arg=dtype))

    def clip(self, least: "Number", most: "Number") -> "Value":
        return minimum(maximum(self, least), most)

    def eq(self, other: "Number") -> "Value":
        return ~self.ne(other)

    def ne(self, other: "Number") -> "Value":
        return _apply(Ops.CMPNE, self, other)

    def __lt__(self, other: "Number") -> "Value":
        return _apply(Ops.CMPLT, self, other)

    def __gt__(self, other: "Number") -> "Value":
        return _apply(Ops.CMPLT, other, self)

    def __le__(self, other: "Number") -> "Value":
        """True if either is NaN."""
        return ~(self > other)

    def __ge__(self, other: "Number") -> "Value":
        """True if either is NaN."""
        return ~(self < other)

    def __add__(self, other: "Number") -> "Value":
        return self if _is(other, 0) else _apply(Ops.ADD, self, other)

    def __sub__(self, other: "Number") -> "Value":
        return self + -other

    def __rsub__(self, other: float) -> "Value":
        return -self + other

    def __neg__(self) -> "Value":
        return self * -1

    def __abs__(self) -> "Value":
        return maximum(self, -self)

    def __mul__(self, other: "Number") -> "Value":
        return self if _is(other, 1) else _apply(Ops.MUL, self, other)

    def __truediv__(self, other: "Number") -> "Value":
        return self * (1 / other)

    def __rtruediv__(self, other: float) -> "Value":
        if Ops.FDIV in current().renderer.code_for_op:
            return _apply(Ops.FDIV, other, self)
        return _apply(Ops.RECIPROCAL, self) * other

    def __floordiv__(self, other: "Index") -> "Value":
        if isinstance(other, int) and other.bit_count() == 1:
            return self >> other.bit_length() - 1
        return _apply(Ops.CDIV, self, other)

    def __mod__(self, other: "Index") -> "Value":
        if isinstance(other, int) and other.bit_count() == 1:
            return self & other - 1
        return _apply(Ops.CMOD, self, other)

    def __lshift__(self, bits: "Index") -> "Value":
        return self._shifted(Ops.SHL, bits)

    def __rshift__(self, bits: "Index") -> "Value":
        """An `INT` keeps its sign."""
        return self._shifted(Ops.SHR, bits)

    def __and__(self, other: "Index") -> "Value":
        return _apply(Ops.AND, self, other)

    def __or__(self, other: "Index") -> "Value":
        return _apply(Ops.OR, self, other)

    def __xor__(self, other: "Index") -> "Value":
        return _apply(Ops.XOR, self, other)

    def __invert__(self) -> "Value":
        return self.ne(True) if self.dtype == dtypes.bool else self ^ -1

    __radd__ = __add__
    __rmul__ = __mul__

    def __bool__(self) -> NoReturn:
        raise TypeError("A kernel's value is not known while it is built. Use `when` or `where`.")

    def _shifted(self, op: Ops, bits: "Index") -> "Value":
        if _is(bits, 0):
            return self
        return _apply(op, self, bits.cast(self.dtype) if isinstance(bits, Value) else bits)


Number = Value | float
Index = Value | int


def constant(number: Number, dtype: DType | None = None) -> Value:
    """A Python number as a value, by default a `FLOAT` or an `INT`. A value is only checked for its type."""
    if isinstance(number, Value):
        if dtype not in (None, number.dtype):
            raise TypeError(f"A value is {number.dtype}, where {dtype} is needed. Cast it.")
        return number
    dtype = dtype or dtypes.from_py(number)
    dtype = {dtypes.weakint: INT, dtypes.weakfloat: FLOAT}.get(dtype, dtype)
    if isinstance(number, float) and not dtypes.is_float(dtype):
        raise TypeError(f"{number} is a float, where {dtype} is needed.")
    literal = UOp.const(float(number) if dtype == FLOAT else int(number) % 2**32 if dtype == WORD else number)
    trace = current()
    return Value(trace.compute(Ops.CAST, trace.compute(Ops.CONST, arg=literal.arg), arg=dtype))


def where(condition: Value, chosen: Number, otherwise: Number) -> Value:
    """Both are computed, so both must be safe to compute."""
    return Value(current().compute(Ops.WHERE, condition.uop, *_alike(chosen, otherwise)))


def maximum(first: Value, second: Number) -> Value:
    """The first, if either is NaN."""
    return where(first < second, second, first)


def minimum(first: Value, second: Number) -> Value:
    """The first, if either is NaN."""
    return where(first > second, second, first)


def total_of(terms: Iterable[Value]) -> Value:
    return reduce(Value.__add__, terms)


def intrinsic(source: str, dtype: DType, *operands: Value) -> Value:
    """An expression in the device's own language, with `{0}` for its first operand."""
    return Value(current().compute(Ops.CUSTOM, *(each.uop for each in operands), dtype=dtype, arg=source))


def _apply(op: Ops, *operands: Number) -> Value:
    return Value(current().compute(op, *_alike(*operands)))


def _alike(*operands: Number) -> list[UOp]:
    """Python's numbers take the type of the values beside them."""
    first = next((each for each in operands if isinstance(each, Value)), operands[0])
    dtype = constant(first).dtype
    return [constant(each, dtype).uop for each in operands]


def _is(operand: Number, number: int) -> bool:
    return not isinstance(operand, Value) and operand == number
