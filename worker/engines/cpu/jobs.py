"""How Python describes work to compiled code.

A task is a function `task(job, chunk, thread)`. Its job is a NamedTuple of ints, floats, pointers and other such
tuples, which the task reads by the same names. It is compiled once for each combination of pointer types.
"""

import inspect
import math
import mmap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import numpy as np
from numba import types
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import lower_getattr_generic, models, overload, register_model
from numpy.typing import DTypeLike, NDArray

from shardctl.worker.engines.cpu.compiler import INLINE_OPTIONS, Function, compile_callback
from shardctl.worker.engines.cpu.simd.intrinsics import Builder, IrPointer, PointerType, Value
from shardctl.worker.engines.cpu.simd.layouts import is_quantised

_Job = TypeVar("_Job", bound=tuple[Any, ...])
Task = Callable[[_Job, int, int], None]


@dataclass(frozen=True)
class Pointer:
    """The start of an array, as a field of a job. Compiled code can index it and add to it, and so can Python."""

    array: NDArray[Any]
    element: str = ""  # what it holds, where NumPy has no dtype for that

    def __add__(self, offset: int) -> "Pointer":
        return Pointer(self.array.reshape(-1)[offset:], self.element)

    def __getitem__(self, index: int) -> Any:
        return self.array.flat[index]

    def __setitem__(self, index: int, value: float) -> None:
        self.array.flat[index] = value


def allocate(dtype: DTypeLike, *shape: int) -> NDArray[Any]:
    """Zeros that are aligned to a page, and take no memory until they are written."""
    size = math.prod(shape)
    memory = mmap.mmap(-1, max(1, size * np.dtype(dtype).itemsize), access=mmap.ACCESS_COPY)
    return np.frombuffer(memory, dtype, size).reshape(shape)


def scalar(value: int = 0) -> Pointer:
    """A number that Python can change between steps."""
    return Pointer(np.array([value], np.int64))


def integers(count: int) -> Pointer:
    return Pointer(allocate(np.int64, count))


class PackedJob:
    """A job as compiled code sees it: eight bytes for each field. This keeps all that it points to alive."""

    def __init__(self, job: tuple[Any, ...]) -> None:
        self._fields = [PackedJob(field) if isinstance(field, tuple) else field for field in job]
        kinds, words = zip(*map(_pack_field, self._fields), strict=True)
        self._words = np.array(words, np.int64)
        self.address: int = self._words.ctypes.data
        self.kind = _JobType(dict(zip(job._fields, kinds, strict=True)))  # type: ignore[attr-defined]

    def compile(self, task: Task[Any]) -> int:
        """Return the address of the task's machine code for jobs like this one."""
        return int(compile_callback(task, self.kind, types.int64, types.int64).address)


def by_format(for_floats: Function, for_quantised: Function) -> Function:
    """An inline function that is one of these, depending on what its first argument points to."""
    return by_element(is_quantised, for_quantised, for_floats)


def by_element(test: Callable[[str], bool], if_true: Function, otherwise: Function) -> Function:
    """Likewise, by any test of the element's name."""

    def placeholder(*_: Any) -> Any:
        raise TypeError("Only a kernel can call this.")

    def choose(pointer: PointerType, *_: Any) -> Function:
        return if_true if test(pointer.element) else otherwise

    choose.__signature__ = inspect.signature(otherwise)  # type: ignore[attr-defined]
    overload(placeholder, jit_options=INLINE_OPTIONS, prefer_literal=True, strict=False)(choose)
    return cast(Function, placeholder)


def _pack_field(field: PackedJob | Pointer | float) -> tuple[Any, int]:
    """Its Numba type, and its eight bytes."""
    if isinstance(field, PackedJob):
        return field.kind, field.address
    if isinstance(field, Pointer):
        return PointerType(field.element or field.array.dtype.name), field.array.ctypes.data
    if isinstance(field, float):
        return types.float64, int(np.float64(field).view(np.int64))
    return types.int64, field


class _JobType(types.Type):  # type: ignore[misc]
    """The Numba type of a `PackedJob`."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self.fields = fields
        super().__init__(f"Job({', '.join(f'{name}: {kind}' for name, kind in fields.items())})")


register_model(_JobType)(models.OpaqueModel)


@infer_getattr
class _JobFields(AttributeTemplate):  # type: ignore[misc]
    key = _JobType

    def generic_resolve(self, kind: _JobType, name: str) -> Any:
        return kind.fields.get(name)


def _read_field(context: Any, b: Builder, kind: _JobType, job: Value, name: str) -> Value:
    field = IrPointer(job, "int64").plus(b, list(kind.fields).index(name))
    value = field.read(b, context.get_value_type(kind.fields[name]))
    value.set_metadata("invariant.load", b.module.add_metadata([]))
    return value


lower_getattr_generic(_JobType)(_read_field)
