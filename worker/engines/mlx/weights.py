"""Fills a model's parameters from a checkpoint, a few rows at a time, so that loading needs little else in memory."""

import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn
from numpy.typing import NDArray

from shardctl.shared.checkpoint.encodings.mlx_affine import Affine, affine_names
from shardctl.shared.checkpoint.tensor_finder import TensorSlice
from shardctl.shared.models.dtypes import Dtype
from shardctl.shared.models.families import families
from shardctl.shared.models.spec import Model
from shardctl.shared.protocol.progress import OnProgress, Progress
from shardctl.worker.weights.checkpoint import Checkpoint
from shardctl.worker.weights.stacked import Weight

_WEIGHTS_AT_ONCE = 1 << 20
_DTYPES: dict[mx.Dtype, Dtype] = {mx.float32: "f32", mx.float16: "f16", mx.bfloat16: "bf16"}
_BITS = {"q4": 4, "q8": 8}


@dataclass(frozen=True)
class _Parameter:
    """One parameter of mlx-lm's model, and where its values come from."""

    name: str
    shape: tuple[int, ...]
    weight: Weight
    packing: dict[str, Any]  # the arguments of `mx.quantize`, if MLX is to hold it quantised
    is_packed: bool  # the checkpoint has it so already

    @property
    def layer(self) -> int | None:
        match = re.match(r"model\.layers\.(\d+)\.", self.name)
        return int(match[1]) if match else None


def load_weights(
    network: Any,
    model: Model,
    floats: mx.Dtype,
    checkpoint: Checkpoint,
    on_progress: OnProgress,
    on_layer: Callable[[int], None] | None,
) -> None:
    """The network's own parameters say which tensors are wanted, and in what shape.

    `on_layer` is called as soon as a layer is complete, so that a rank can drop most of it before the next is read.
    """
    parameters = [
        _plan(f"{path}.{name}", module, value.shape, model, checkpoint)
        for path, module in reversed(network.named_modules())
        for name, value in module.items()
        if isinstance(value, mx.array) and not name.startswith("_")
    ]
    tensors = [tensor for parameter in parameters for tensor in parameter.weight.tensors]
    checkpoint.fetch(tensors)
    done = 0
    total = sum(checkpoint.manifest.find(tensor).size for tensor in tensors)
    for layer, members in itertools.groupby(parameters, lambda parameter: parameter.layer):
        group = list(members)
        _quantise(network, {parameter.name: parameter.packing for parameter in group})
        for parameter in group:
            on_progress(Progress("loading", done, total))
            names = affine_names(parameter.name) if parameter.packing else [parameter.name]
            network.load_weights(list(zip(names, _read(parameter, floats), strict=True)), strict=False)
            done += sum(checkpoint.manifest.find(tensor).size for tensor in parameter.weight.tensors)
        if on_layer and layer is not None:
            on_layer(layer)
    on_progress(Progress("loading", total, total))


def _plan(name: str, module: Any, shape: tuple[int, ...], model: Model, checkpoint: Checkpoint) -> _Parameter:
    weight = Weight(checkpoint, _slices(name, shape, model, checkpoint))
    # A router is tiny, and its errors send a token to other experts.
    is_router = name.endswith(".gate.weight")
    if hasattr(module, "to_quantized"):
        match format := weight.format(model.dtype):
            case Affine():
                packing = {"bits": format.bits, "group_size": format.group}
                return _Parameter(name, shape, weight, packing, is_packed=True)
            case "q4" | "q8" if weight.columns % 32 == 0 and not is_router:
                packing = {"bits": _BITS[format], "group_size": 32 if weight.columns % 64 else 64}
                return _Parameter(name, shape, weight, packing, is_packed=False)
    return _Parameter(name, shape, weight, packing={}, is_packed=False)


def _slices(name: str, shape: tuple[int, ...], model: Model, checkpoint: Checkpoint) -> list[TensorSlice]:
    """MLX stacks the experts of a layer, where other checkpoints have a tensor for each."""
    if name not in checkpoint.manifest.tensors:
        for spellings in families()[model.architecture.family].layer_tensors.values():
            stacked = next((each for each in spellings if name.endswith(f".{each}.weight")), None)
            if stacked and "{expert}" in spellings[0]:
                each_expert = name.replace(stacked, spellings[0])
                return [TensorSlice.whole(each_expert.format(expert=expert), shape[1:]) for expert in range(shape[0])]
    return [TensorSlice.whole(name, shape)]


def _quantise(network: Any, packings: dict[str, dict[str, Any]]) -> None:
    """Only swaps the modules for their quantised kind. MLX is lazy, and their values are replaced unseen."""
    if any(packings.values()):
        nn.quantize(network, class_predicate=lambda path, _: packings.get(f"{path}.weight", False))


def _read(parameter: _Parameter, floats: mx.Dtype) -> list[mx.array]:
    """Its values, or else its levels, scales and biases."""
    rows = parameter.weight.rows
    step = 1 + _WEIGHTS_AT_ONCE // parameter.weight.columns
    arrays: list[mx.array] = []
    for start in range(0, rows, step):
        runs = _read_rows(parameter, start, min(start + step, rows), floats)
        if not arrays:
            arrays = [mx.zeros((rows, *run.shape[1:]), run.dtype) for run in runs]
        for array, run in zip(arrays, runs, strict=True):
            array[start : start + step] = run
        mx.eval(arrays)
    arrays = [array.reshape(*parameter.shape[:-1], -1) for array in arrays]
    mx.eval(arrays)
    return arrays


def _read_rows(parameter: _Parameter, start: int, end: int, floats: mx.Dtype) -> list[mx.array]:
    def fitted(values: NDArray[np.float32]) -> mx.array:
        parameter.weight.check_fits(values, _DTYPES[floats])
        return mx.array(values).astype(floats)

    if parameter.is_packed:
        words, scales, biases = parameter.weight.packed(start, end)
        return [mx.array(words), fitted(scales), fitted(biases)]
    values = fitted(parameter.weight.floats(start, end))
    return list(mx.quantize(values, **parameter.packing)) if parameter.packing else [values]
