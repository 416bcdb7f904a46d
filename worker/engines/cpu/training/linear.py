"""A stored matrix with its bias and its low-rank products."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardctl.worker.engines.cpu.formats import whole_vectors
from shardctl.worker.engines.cpu.training.workspace import Backward, TrainingWorkspace
from shardctl.worker.engines.cpu.weights import MappedWeights
from shardctl.worker.training.backprop import Floats, LoraPair

_Order = Literal["C", "F"]  # by rows or by columns, as NumPy has it


class _Placement(NamedTuple):
    """Where a module's pair lies in the stacked `A` and `B` of a matrix."""

    pair: LoraPair
    ranks: slice
    outputs: slice
    rows: NDArray[np.intp]  # of the pair's own `B`, for those outputs


class Linear:
    """`x @ W.T + bias + scale * x @ A.T @ B.T`, where `A` and `B` stack those of the modules that make up `W`."""

    def __init__(
        self, space: TrainingWorkspace, weights: MappedWeights, name: str, pairs: Sequence[LoraPair], scale: float
    ) -> None:
        self._space = space
        self._scale = scale
        self._inputs = weights.group[name].columns
        self._outputs = weights.group[name].rows
        matrices = weights.matrices(name)
        edges = pairwise([*matrices, self._outputs])
        self._matrices = [(slice(start, end), matrices[start]) for start, end in edges]
        has_bias = f"{name}_bias" in weights.group
        self._bias = weights.vector(f"{name}_bias").array[: self._outputs] if has_bias else None
        self._placements: list[_Placement] = []
        self._rank = 0  # of the stack
        for pair in pairs:
            for part in pair.module.parts:
                if part.weight == name:
                    ranks = slice(self._rank, self._rank + len(pair.a))
                    outputs = slice(part.first_row, part.first_row + len(part.rows))
                    self._placements.append(_Placement(pair, ranks, outputs, part.rows))
                    self._rank = ranks.stop

    def __call__(self, inputs: Floats) -> tuple[Floats, Backward]:
        space = self._space
        outputs = space.floats(len(inputs), self._outputs)
        for columns, matrix in self._matrices:
            space.multiply_forward(inputs, matrix, outputs[:, columns])
        if self._bias is not None:
            outputs += self._bias
        if not self._rank:
            return outputs, self._base_backward
        low = space.multiply(inputs, self._stacked_a("F").T, space.floats(len(inputs), self._rank))
        space.multiply(low, self._stacked_b("F").T, outputs, accumulate=True)
        return outputs, lambda gradient: self._backward(gradient, inputs, low)

    def _base_backward(self, gradient: Floats) -> Floats:
        of_inputs = self._space.floats(len(gradient), self._inputs)
        for columns, matrix in self._matrices:
            self._space.multiply_backward(gradient[:, columns], matrix, of_inputs, accumulate=columns.start > 0)
        return of_inputs

    def _backward(self, gradient: Floats, inputs: Floats, low: Floats) -> Floats:
        space = self._space
        of_low = space.multiply(gradient, self._stacked_b("C"), space.floats(*low.shape))
        of_a = space.multiply(of_low.T, inputs, np.empty((self._rank, self._inputs), np.float32))
        of_b = space.multiply(low.T, gradient, np.empty((self._rank, self._outputs), np.float32)).T
        for pair, ranks, outputs, rows in self._placements:
            pair.a_gradient[:] += of_a[ranks]
            pair.b_gradient[rows] += self._scale * of_b[outputs, ranks]
        return space.multiply(of_low, self._stacked_a("C"), self._base_backward(gradient), accumulate=True)

    def _stacked_a(self, order: _Order) -> Floats:
        """Made for each use, since the optimiser changes the pairs."""
        stack = np.zeros((whole_vectors(self._rank), self._inputs), np.float32, order)
        for pair, ranks, _, _ in self._placements:
            stack[ranks] = pair.a
        return stack

    def _stacked_b(self, order: _Order) -> Floats:
        """With the scale, and with zeros where a module has no part in an output."""
        stack = np.zeros((self._outputs, whole_vectors(self._rank)), np.float32, order)
        for pair, ranks, outputs, rows in self._placements:
            stack[outputs, ranks] = self._scale * pair.b.take(rows, axis=0)
        return stack
