"""Memory as kernels see it: on the device, shared by a group of threads, or in one thread's registers.

Every element has 32 bits. Narrower numbers are packed into words: see `packed.py`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tinygrad import UOp, dtypes
from tinygrad.dtype import AddrSpace, DType
from tinygrad.uop.ops import Ops

from shardctl.worker.engines.tinygrad.language.trace import current
from shardctl.worker.engines.tinygrad.language.values import INT, WORD, Index, Number, Value, constant

_Indices = Index | tuple[Index, ...]


@dataclass(frozen=True, eq=False)
class Array:
    """Consecutive elements of a buffer, row after row. Only a kernel can index it, and nothing checks the bounds."""

    buffer: UOp
    dtype: DType
    shape: tuple[int, ...]
    offset: Index = 0  # of its first element in the buffer
    count: "Array | None" = None  # one integer, which says how many rows are in use; without it, all are

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def device(self) -> str:
        return str(self.buffer.device)

    def rows_in_use(self) -> Value:
        return constant(self.shape[0]) if self.count is None else self.count[0]

    def reshape(self, *shape: int) -> "Array":
        """Its first elements in another shape. One size may be -1, for all that the others leave."""
        return replace(self, shape=tuple(self.size // -math.prod(shape) if size == -1 else size for size in shape))

    def viewed_as(self, dtype: DType) -> "Array":
        return replace(self, dtype=dtype)

    def at(self, *indices: Index) -> "Array":
        """The part that has these first indices."""
        return Array(self.buffer, self.dtype, self.shape[len(indices) :], self._place(indices))

    def __getitem__(self, indices: _Indices) -> Value:
        trace = current()
        element = self._element(indices)
        sources = [self.address(element)]
        if trace.features.is_emulated and trace.conditions:  # the emulator holds back only the stores of a `when`
            sources += [constant(0, self.buffer.dtype).uop, trace.conditions[-1]]
        loaded = trace.emit(Ops.LOAD, *sources)
        if self.buffer.addrspace == AddrSpace.REG:
            trace.emit(Ops.GROUP, loaded)  # with only one use, it would be read there, perhaps after a later store
        return Value(loaded).bitcast(self.dtype)

    def __setitem__(self, indices: _Indices, value: Number) -> None:
        stored = constant(value, self.dtype).bitcast(self.buffer.dtype)
        current().emit(Ops.STORE, self.address(self._element(indices), is_written=True), stored.uop)

    def load(self, indices: _Indices, count: int) -> list[Value]:
        """1, 2 or 4 consecutive elements in one access. Their place in the buffer must be a multiple of `count`."""
        element = self._element(indices)
        if count == 1 or not current().features.has_intrinsics:
            return [self._flat[element + each] for each in range(count)]
        words = registers(WORD, count)
        statement(f"load{count}({{0}}, {{1}});", words.address(), self.address(element))
        return [words[each].bitcast(self.dtype) for each in range(count)]

    def store(self, indices: _Indices, values: Sequence[Number]) -> None:
        """The reverse of `load`."""
        element = self._element(indices)
        if len(values) == 1 or not current().features.has_intrinsics:
            for each, value in enumerate(values):
                self._flat[element + each] = value
            return
        words = [constant(value, self.dtype).bitcast(WORD).uop for value in values]
        operands = ", ".join(f"{{{each}}}" for each in range(1 + len(words)))
        statement(f"store{len(words)}({operands});", self.address(element, is_written=True), *words)

    def address(self, element: Index = 0, is_written: bool = False) -> UOp:
        """A pointer to the element that is so many after its first."""
        trace = current()
        is_on_device = self.buffer.addrspace == AddrSpace.GLOBAL
        if is_written and is_on_device:
            trace.written.add(self.buffer)
        memory = trace.parameter(self.buffer) if is_on_device else self.buffer
        return trace.compute(Ops.INDEX, memory, constant(element + self.offset, INT).uop)

    @property
    def _flat(self) -> "Array":
        return self.reshape(self.size)

    def _element(self, indices: _Indices) -> Index:
        indices = indices if isinstance(indices, tuple) else (indices,)
        if len(indices) != len(self.shape):
            raise IndexError(f"An array of shape {self.shape} takes {len(self.shape)} indices, not {len(indices)}.")
        return self._distance(indices)

    def _place(self, indices: Sequence[Index]) -> Index:
        return self._distance(indices) + self.offset

    def _distance(self, indices: Sequence[Index]) -> Index:
        distance: Index = 0
        for axis, index in enumerate(indices):
            distance = distance + index * math.prod(self.shape[axis + 1 :])
        return distance


class Variable:
    """A number of one thread's that loops and conditions can change."""

    def __init__(self, initial: Number, dtype: DType | None = None) -> None:
        first = constant(initial, dtype)
        self._register = registers(first.dtype, 1)
        self.value = first

    @property
    def value(self) -> Value:
        return self._register[0]

    @value.setter
    def value(self, value: Number) -> None:
        self._register[0] = value


def registers(dtype: DType, *shape: int, fill: Number | None = None) -> Array:
    """An array of one thread's. It stays in registers only if each index is known once loops are unrolled."""
    size = math.prod(shape)
    array = Array(current().registers(dtype, size), dtype, (size,))
    if fill is not None:
        for index in range(size):
            array[index] = fill
    return array.reshape(*shape)


def shared(dtype: DType, *shape: int) -> Array:
    """An array that a group's threads have in common. A `barrier` must stand between a store and another's load."""
    return Array(current().shared(math.prod(shape)), dtype, shape)


def statement(source: str, *operands: UOp) -> None:
    """A line in the device's own language, with `{0}` for its first operand."""
    current().emit(Ops.CUSTOM, *operands, dtype=dtypes.void, arg=source)
