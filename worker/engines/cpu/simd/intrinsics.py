"""How an intrinsic is defined: as a function that emits LLVM instructions.

Kernels call an intrinsic without its first parameter, `b`, which is llvmlite's builder. A number arrives as an i64 or a
float, an array or a pointer as an `IrPointer`, and a vector as a `Tile`. What it returns decides its Numba type.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer, infer_global
from numba.extending import lower_builtin, models, register_model

# The same on every target, so that layouts and the order of sums are too. LLVM spreads a vector over several registers.
LANES = 16

Builder: TypeAlias = Any
Value: TypeAlias = Any
Tile: TypeAlias = list[Value]
Emitter: TypeAlias = Callable[..., Any]

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F32 = ir.FloatType()
VOID = ir.VoidType()

_LANE_TYPES = {"float32": F32, "int32": I32, "bool": I1}
_NUMBER_TYPES = {"float": types.float32, "i1": types.boolean, "i32": types.int32, "i64": types.int64}
# Any other element, such as quantised blocks, is counted in bytes.
_ELEMENT_TYPES = {
    "float32": F32,
    "float16": I16,
    "bfloat16": I16,
    "int16": I16,
    "int32": I32,
    "uint32": I32,
    "int64": I64,
}


class VectorType(types.Type):  # type: ignore[misc]
    """The Numba type of a tile: some vectors that are worked on together."""

    def __init__(self, element: str, height: int) -> None:
        self.element = element
        self.height = height  # the number of vectors; a height of 1 combines with any other, as in NumPy
        super().__init__(f"Vector({element}, {height})")


class PointerType(types.Type):  # type: ignore[misc]
    """The Numba type of a `Pointer`."""

    def __init__(self, element: str) -> None:
        self.element = element
        super().__init__(f"Pointer({element})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, ir.ArrayType(ir.VectorType(_LANE_TYPES[kind.element], LANES), kind.height))


register_model(PointerType)(models.OpaqueModel)


@dataclass(frozen=True)
class IrPointer:
    """A pointer in the LLVM code that is being emitted, with the type of its elements."""

    pointer: Value  # to bytes, whatever the element
    element: str  # the name of what it points to, such as float16 or q4

    @property
    def element_type(self) -> Any:
        return _ELEMENT_TYPES.get(self.element, I8)

    def plus(self, b: Builder, index: Value | int) -> "IrPointer":
        index = I64(index) if isinstance(index, int) else index
        typed = b.bitcast(self.pointer, self.element_type.as_pointer())
        return IrPointer(b.bitcast(b.gep(typed, [index]), I8.as_pointer()), self.element)

    def typed(self, b: Builder, kind: Any) -> Value:
        return b.bitcast(self.pointer, kind.as_pointer())

    def read(self, b: Builder, kind: Any) -> Value:
        return b.load(self.typed(b, kind), align=1)

    def write(self, b: Builder, value: Value) -> None:
        b.store(value, self.typed(b, value.type), align=1)


def intrinsic(emit: Emitter) -> Emitter:
    """Let kernels call `emit`."""

    @wraps(emit)
    def placeholder(*_: Any) -> Any:
        raise TypeError(f"Only a kernel can call {emit.__name__}.")

    _define(placeholder, emit, lambda _: True, [(types.VarArg(types.Any),)])
    return placeholder


def define_operator(operator: Emitter, emit: Emitter, *patterns: tuple[type, ...]) -> None:
    """Give a Python operator a meaning for operands of these classes of Numba type."""

    def accepts(kinds: Sequence[Any]) -> bool:
        return any(len(kinds) == len(pattern) and all(map(isinstance, kinds, pattern)) for pattern in patterns)

    _define(operator, emit, accepts, patterns)


def call(b: Builder, name: str, result: Any, *arguments: Value) -> Value:
    """Call an LLVM intrinsic or a C function by name."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return b.call(cgutils.get_or_insert_function(b.module, kind, name), arguments)


def vector_of(element: Any, lanes: int = LANES) -> Any:
    return ir.VectorType(element, lanes)


def filled(kind: Any, number: float) -> Value:
    """A constant vector of that type, with `number` in every lane."""
    return kind([number] * kind.count)


def pick(b: Builder, vector: Value, lanes: Sequence[int], second: Value | None = None) -> Value:
    """Return these lanes of `vector`, counting on into `second`."""
    order = vector_of(I32, len(lanes))(list(lanes))
    return b.shuffle_vector(vector, vector if second is None else second, order)


def repeat(b: Builder, number: Value, lanes: int = LANES) -> Value:
    """A vector with a computed `number` in every lane."""
    single = b.insert_element(vector_of(number.type, 1)(ir.Undefined), number, I32(0))
    return pick(b, single, [0] * lanes)


def join(b: Builder, parts: Sequence[Value]) -> Value:
    """Concatenate vectors, of which there must be a power of two."""
    while len(parts) > 1:
        parts = [
            pick(b, low, range(2 * low.type.count), high) for low, high in zip(parts[::2], parts[1::2], strict=True)
        ]
    return parts[0]


def _define(
    function: Emitter, emit: Emitter, accepts: Callable[[Sequence[Any]], bool], patterns: Sequence[Any]
) -> None:
    """Tell Numba how to type and how to lower a call of `function`."""
    signatures: dict[tuple[Any, ...], Any] = {}

    class Template(AbstractTemplate):  # type: ignore[misc]
        key = staticmethod(function)
        prefer_literal = True

        def generic(self, kinds: tuple[Any, ...], keywords: Any) -> Any:
            if keywords or not accepts(kinds):
                return None
            if kinds not in signatures:
                signatures[kinds] = _result_type(emit, kinds)(*kinds)
            return signatures[kinds]

    def lower(context: Any, b: Builder, signature: Any, values: Sequence[Value]) -> Value:
        result = emit(b, *(_unwrap(context, b, *pair) for pair in zip(signature.args, values, strict=True)))
        if result is None:
            return context.get_dummy_value()
        if isinstance(result, list):
            return cgutils.pack_array(b, result)
        return result.pointer if isinstance(result, IrPointer) else result

    infer_global(function, types.Function(infer(Template)))
    for pattern in patterns:
        lower_builtin(function, *pattern)(lower)


def _unwrap(context: Any, b: Builder, kind: Any, value: Value) -> Any:
    """An argument as an emitter takes it."""
    if isinstance(kind, VectorType):
        return cgutils.unpack_tuple(b, value, kind.height)
    if isinstance(kind, PointerType):
        return IrPointer(value, kind.element)
    if isinstance(kind, types.Array):
        if kind.layout != "C":
            raise TypeError("Vectors need a contiguous array.")
        return IrPointer(b.bitcast(context.make_array(kind)(context, b, value).data, I8.as_pointer()), str(kind.dtype))
    if isinstance(kind, types.IntegerLiteral):
        return I64(kind.literal_value)
    return context.cast(b, value, kind, types.float32 if isinstance(kind, types.Float) else types.int64)


def _result_type(emit: Emitter, kinds: Sequence[Any]) -> Any:
    """Emit the intrinsic into a function that is thrown away, and see what comes out."""
    context = cpu_target.target_context
    parameters = ir.FunctionType(VOID, [context.get_value_type(kind) for kind in kinds])
    trial = ir.Function(ir.Module(), parameters, "trial")
    b = ir.IRBuilder(trial.append_basic_block())
    result = emit(b, *(_unwrap(context, b, *pair) for pair in zip(kinds, trial.args, strict=True)))
    if result is None:
        return types.void
    if isinstance(result, IrPointer):
        return PointerType(result.element)
    if isinstance(result, list):
        element = next(name for name, lane in _LANE_TYPES.items() if lane == result[0].type.element)
        return VectorType(element, len(result))
    return _NUMBER_TYPES[str(result.type)]
