"""A matrix on the device, and the products that blocks ask of it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, TypedDict

import mlx.core as mx


class Packing(TypedDict):
    """A quantised form, as the arguments that MLX's functions take."""

    mode: str
    bits: int
    group_size: int


class Matrix(Protocol):
    """Outputs by inputs. Its rows may also be `count` matrices one after another, of experts or of heads."""

    @property
    def rows(self) -> int: ...

    def multiply(self, inputs: mx.array) -> mx.array:
        """Each row of `inputs` by all of it."""

    def multiply_each(self, inputs: mx.array) -> mx.array:
        """`inputs[i]` by its matrix number `i`."""

    def multiply_chosen(self, inputs: mx.array, chosen: mx.array, count: int, is_sorted: bool) -> mx.array:
        """`inputs[i]` by its matrix number `chosen[i]`. The last two axes of `inputs` are one row."""


@dataclass(frozen=True)
class FloatMatrix:
    """A matrix of floats."""

    values: mx.array
    dtype: mx.Dtype  # of its products

    @property
    def rows(self) -> int:
        return len(self.values)

    def multiply(self, inputs: mx.array) -> mx.array:
        return inputs.astype(self.dtype) @ self.values.T

    def multiply_each(self, inputs: mx.array) -> mx.array:
        return inputs.astype(self.dtype) @ _divided(self.values, len(inputs)).swapaxes(1, 2)

    def multiply_chosen(self, inputs: mx.array, chosen: mx.array, count: int, is_sorted: bool) -> mx.array:
        matrices = _divided(self.values, count).swapaxes(1, 2)
        return mx.gather_mm(inputs.astype(self.dtype), matrices, rhs_indices=chosen, sorted_indices=is_sorted)


@dataclass(frozen=True)
class QuantisedMatrix:
    """A matrix in one of MLX's quantised forms."""

    arrays: Sequence[mx.array]  # its levels, its scales and, if it is affine, its biases
    packing: Packing
    dtype: mx.Dtype  # of its products

    @property
    def rows(self) -> int:
        return len(self.arrays[0])

    def multiply(self, inputs: mx.array) -> mx.array:
        return mx.quantized_matmul(inputs.astype(self.dtype), *self.arrays, **self.packing)

    def multiply_each(self, inputs: mx.array) -> mx.array:
        arrays = (_divided(array, len(inputs)) for array in self.arrays)
        return mx.quantized_matmul(inputs.astype(self.dtype), *arrays, **self.packing)

    def multiply_chosen(self, inputs: mx.array, chosen: mx.array, count: int, is_sorted: bool) -> mx.array:
        arrays = (_divided(array, count) for array in self.arrays)
        inputs = inputs.astype(self.dtype)
        return mx.gather_qmm(inputs, *arrays, rhs_indices=chosen, sorted_indices=is_sorted, **self.packing)


@dataclass(frozen=True)
class JoinedMatrix:
    """Matrices in different forms, whose outputs follow each other: a GGUF file may hold values finer than keys."""

    parts: Sequence[Matrix]

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)

    def multiply(self, inputs: mx.array) -> mx.array:
        return mx.concatenate([part.multiply(inputs) for part in self.parts], axis=-1)

    def multiply_each(self, inputs: mx.array) -> mx.array:
        return mx.concatenate([part.multiply_each(inputs) for part in self.parts], axis=-1)

    def multiply_chosen(self, inputs: mx.array, chosen: mx.array, count: int, is_sorted: bool) -> mx.array:
        return mx.concatenate([part.multiply_chosen(inputs, chosen, count, is_sorted) for part in self.parts], axis=-1)


class MlxLowRank(NamedTuple):
    """What an adapter adds to a matrix, as two factors in float32. A stack of heads' matrices has two for each."""

    down: mx.array  # rank by inputs
    up: mx.array  # outputs by rank

    def added_to(self, outputs: mx.array, inputs: mx.array) -> mx.array:
        """`outputs` are the matrix's own, and keep their type."""
        reduced = inputs @ self.down.swapaxes(-1, -2)
        return (outputs + reduced @ self.up.swapaxes(-1, -2)).astype(outputs.dtype)


def rows_of(table: Matrix, rows: slice) -> Matrix:
    """A view of a matrix that is one tensor."""
    if isinstance(table, FloatMatrix):
        return replace(table, values=table.values[rows])
    assert isinstance(table, QuantisedMatrix)
    return replace(table, arrays=[array[rows] for array in table.arrays])


def look_up(table: Matrix, rows: mx.array) -> mx.array:
    """Those rows of a matrix that is one tensor, in float32."""
    if isinstance(table, FloatMatrix):
        return table.values[rows].astype(mx.float32)
    assert isinstance(table, QuantisedMatrix)
    levels, *factors = (array[rows] for array in table.arrays)
    if table.packing["mode"] == "affine":  # or MLX would round the rows to the scales' 16 bits
        factors = [factor.astype(mx.float32) for factor in factors]
    return mx.dequantize(levels, *factors, dtype=mx.float32, **table.packing)


def _divided(array: mx.array, count: int) -> mx.array:
    return array.reshape(count, -1, array.shape[-1])
