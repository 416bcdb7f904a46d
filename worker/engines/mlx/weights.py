"""Reads weights onto the device a few rows at a time, so that loading needs little else in memory."""

from collections.abc import Iterator, Mapping

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from shardctl.shared.checkpoint.encodings.ggml import PackedGgml
from shardctl.shared.checkpoint.encodings.mlx_affine import Affine
from shardctl.shared.errors import LinkError
from shardctl.shared.models.dtypes import Dtype
from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.protocol.progress import OnProgress, Progress
from shardctl.worker.engines.mlx import ggml_forms
from shardctl.worker.engines.mlx.matrices import FloatMatrix, JoinedMatrix, Matrix, MlxLowRank, Packing, QuantisedMatrix
from shardctl.worker.engines.mlx.precision import FLOATS, Precision
from shardctl.worker.weights.checkpoint import Checkpoint
from shardctl.worker.weights.layout import WeightGroup, shard_weights
from shardctl.worker.weights.lora import low_rank_weights
from shardctl.worker.weights.stacked import Weight

_WEIGHTS_AT_ONCE = 1 << 20
_BITS = {"q4": 4, "q8": 8}
_SMALLEST_GROUP = 32


class MlxWeights:
    """The weights of a layer, or of one end of the model, by the names that blocks give them."""

    def __init__(self, group: WeightGroup, dtype: str, precision: Precision) -> None:
        self.matrices: dict[str, Matrix] = {}
        self.low_rank: dict[str, MlxLowRank] = {}  # for the matrices that an adapter changes
        self._vectors: dict[tuple[str, mx.Dtype], mx.array] = {}
        for name, weight in group.items():
            if weight.is_matrix:
                parts = [_read_matrix(part, dtype, precision) for part in weight.split(dtype)]
                self.matrices[name] = parts[0] if len(parts) == 1 else JoinedMatrix(parts)
            else:
                self._vectors[name, mx.float32] = mx.array(weight.floats(0, weight.rows).ravel())

    def multiply(self, name: str, inputs: mx.array) -> mx.array:
        """The product with that matrix, and with what an adapter adds to it."""
        return self._adapted(name, self.matrices[name].multiply(inputs), inputs)

    def multiply_each(self, name: str, inputs: mx.array) -> mx.array:
        """The same for a stack of matrices, each with its own inputs."""
        return self._adapted(name, self.matrices[name].multiply_each(inputs), inputs)

    def has_vector(self, name: str) -> bool:
        return (name, mx.float32) in self._vectors

    def vector(self, name: str, dtype: mx.Dtype = mx.float32) -> mx.array:
        """A narrower copy is kept, since a float32 vector would widen whatever it meets."""
        if (name, dtype) not in self._vectors:
            self._vectors[name, dtype] = self._vectors[name, mx.float32].astype(dtype)
        return self._vectors[name, dtype]

    def _adapted(self, name: str, outputs: mx.array, inputs: mx.array) -> mx.array:
        return self.low_rank[name].added_to(outputs, inputs) if name in self.low_rank else outputs


def load_weights(
    spec: ShardSpec, checkpoint: Checkpoint, precision: Precision, on_progress: OnProgress
) -> dict[str, MlxWeights]:
    """The groups of `shard_weights`, with any adapter."""
    groups = shard_weights(spec, checkpoint)
    adapter = low_rank_weights(spec, checkpoint, on_progress)
    loaded = {
        name: MlxWeights(groups[name], spec.model.dtype, precision)
        for name in fetch_in_turn(groups, checkpoint, on_progress)
    }
    for index, products in adapter.items():
        for name, (down, up) in products.items():
            loaded[f"layer-{index}"].low_rank[name] = MlxLowRank(mx.array(down), mx.array(up))
    return loaded


def fetch_in_turn(groups: Mapping[str, WeightGroup], checkpoint: Checkpoint, on_progress: OnProgress) -> Iterator[str]:
    """Fetch all their tensors, and then give each group's name, reporting progress as the caller reads them."""
    tensors = {name: {each for weight in group.values() for each in weight.tensors} for name, group in groups.items()}
    checkpoint.fetch(sorted(set().union(*tensors.values())))
    sizes = {name: sum(checkpoint.manifest.find(each).size for each in own) for name, own in tensors.items()}
    done, total = 0, sum(sizes.values())
    for name, size in sizes.items():
        on_progress(Progress("loading", done, total))
        yield name
        done += size
    on_progress(Progress("loading", total, total))


def packing_of(weight: Weight, dtype: str) -> Packing | None:
    """The quantised form in which a model of that dtype holds the matrix. None if it holds floats."""
    match format := weight.format(dtype):
        case Affine() if format.group < _SMALLEST_GROUP:  # a LinkError makes the broker use a pipeline
            raise LinkError(
                f"A rank would get {weight.columns} columns of a quantised matrix, {weight.name}, "
                f"and MLX needs a multiple of {_SMALLEST_GROUP}."
            )
        case Affine():
            return Packing(mode="affine", bits=format.bits, group_size=format.group)
        case PackedGgml(name="MXFP4"):
            return Packing(mode="mxfp4", bits=4, group_size=ggml_forms.GROUP)
        case PackedGgml():
            return Packing(mode="affine", bits=ggml_forms.AFFINE_BITS[format.name], group_size=ggml_forms.GROUP)
        case "q4" | "q8" if weight.columns % _SMALLEST_GROUP == 0:
            return Packing(mode="affine", bits=_BITS[format], group_size=32 if weight.columns % 64 else 64)
    return None


def read_arrays(weight: Weight, dtype: str, packing: Packing | None, floats: Dtype) -> list[mx.array]:
    """Its values, or with a `packing` the arrays of that form. Values, scales and biases are in `floats`."""
    step = 1 + _WEIGHTS_AT_ONCE // weight.columns
    arrays: list[mx.array] = []
    for start in range(0, weight.rows, step):
        runs = _read_rows(weight, range(start, min(start + step, weight.rows)), dtype, packing, floats)
        if not arrays:
            arrays = [mx.zeros((weight.rows, *run.shape[1:]), run.dtype) for run in runs]
        for array, run in zip(arrays, runs, strict=True):
            array[start : start + step] = run
        mx.eval(arrays)
    return arrays


def _read_matrix(weight: Weight, dtype: str, precision: Precision) -> Matrix:
    if weight.format(dtype) == "f32":
        return FloatMatrix(read_arrays(weight, dtype, None, "f32")[0], mx.float32)
    packing = packing_of(weight, dtype)
    arrays = read_arrays(weight, dtype, packing, precision.weights)
    if packing:
        return QuantisedMatrix(arrays, packing, precision.activations)
    return FloatMatrix(arrays[0], precision.activations)


def _read_rows(weight: Weight, rows: range, dtype: str, packing: Packing | None, floats: Dtype) -> list[mx.array]:
    def fitted(values: NDArray[np.float32]) -> mx.array:
        weight.check_fits(values, floats)
        return mx.array(values).astype(FLOATS[floats])

    match format := weight.format(dtype) if packing else None:
        case Affine():
            words, scales, biases = weight.packed(rows.start, rows.stop)
        case PackedGgml(name="MXFP4"):
            return list(map(mx.array, ggml_forms.to_mxfp4(format, *weight.packed(rows.start, rows.stop))))
        case PackedGgml():
            words, scales, biases = ggml_forms.to_affine(format, *weight.packed(rows.start, rows.stop))
        case _:
            values = fitted(weight.floats(rows.start, rows.stop))
            return list(mx.quantize(values, **packing)) if packing else [values]
    return [mx.array(words), fitted(scales), fitted(biases)]
