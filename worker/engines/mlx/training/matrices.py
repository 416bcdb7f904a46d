"""A shard's matrices as training multiplies by them: from float32 to float32, and with the adapter being trained."""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace

import mlx.core as mx
import numpy as np

from shardctl.worker.engines.mlx.matrices import FloatMatrix, JoinedMatrix, Matrix, MlxLowRank, QuantisedMatrix
from shardctl.worker.engines.mlx.weights import MlxWeights
from shardctl.worker.weights.lora import AdaptableModule

Factors = tuple[mx.array, mx.array]  # a module's `A` and `B`

_SMALLEST_PEAK = 1e-30  # so that a row of zeros stays one


class _HalfMatrix(FloatMatrix):
    """A matrix of 16-bit floats. It is not widened, which would take twice its memory again."""

    def multiply(self, inputs: mx.array) -> mx.array:
        product = mx.custom_function(lambda rows: _rescaled_product(rows, self.values.T))
        product.vjp(lambda _rows, gradient, _outputs: _rescaled_product(gradient, self.values))
        outputs: mx.array = product(inputs)
        return outputs


def _rescaled_product(rows: mx.array, matrix: mx.array) -> mx.array:
    """Each row has a largest value of 1 while it is in 16 bits, so that it neither underflows nor overflows."""
    peaks = mx.maximum(mx.abs(rows).max(axis=-1, keepdims=True), _SMALLEST_PEAK)
    return ((rows / peaks).astype(matrix.dtype) @ matrix) * peaks


def for_training(matrix: Matrix) -> Matrix:
    """A view whose products, and their gradients, have the range of float32."""
    if isinstance(matrix, JoinedMatrix):
        return JoinedMatrix([for_training(part) for part in matrix.parts])
    if isinstance(matrix, QuantisedMatrix):
        return replace(matrix, dtype=mx.float32)
    assert isinstance(matrix, FloatMatrix)
    return matrix if matrix.dtype == mx.float32 else _HalfMatrix(matrix.values, mx.float32)


def with_adapter(
    weights: MlxWeights, modules: Sequence[AdaptableModule], factors: Sequence[Factors], scale: float
) -> MlxWeights:
    """A view of a layer's weights, whose products can be differentiated by the factors."""
    view = copy(weights)
    view.matrices = {name: for_training(matrix) for name, matrix in weights.matrices.items()}
    view.low_rank = {}
    for name, matrix in weights.matrices.items():
        if shares := list(_shares(name, matrix.rows, modules, factors)):
            downs, ups = map(list, zip(*shares, strict=True))
            view.low_rank[name] = MlxLowRank(mx.concatenate(downs), scale * mx.concatenate(ups, axis=1))
    return view


def _shares(
    name: str, rows: int, modules: Sequence[AdaptableModule], factors: Sequence[Factors]
) -> Iterator[MlxLowRank]:
    """What each module adds to that matrix. Its `up` is zero in the rows of the others."""
    for module, (a, b) in zip(modules, factors, strict=True):
        if parts := [part for part in module.parts if part.weight == name]:
            places = np.concatenate([part.first_row + np.arange(len(part.rows)) for part in parts])
            up = mx.zeros((rows, len(a)))
            up[mx.array(places)] = b[mx.array(np.concatenate([part.rows for part in parts]))]
            yield MlxLowRank(a, up)
