"""Fills a model's parameters from a checkpoint, a few rows at a time, so that loading needs little else in memory."""

import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx import nn

from shardctl.shared.checkpoint.encodings.mlx_affine import Affine
from shardctl.shared.errors import ModelError
from shardctl.shared.models.spec import ServedDtype
from shardctl.shared.protocol.progress import OnProgress, Progress
from shardctl.worker.weights.checkpoint import Checkpoint
from shardctl.worker.weights.stacked import TensorSlice, Weight, affine_names

_WEIGHTS_AT_ONCE = 1 << 20
_BITS: dict[ServedDtype, int] = {"q4": 4, "q8": 8}
_MIXTRAL_NAMES = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


@dataclass(frozen=True)
class _Parameter:
    """`packing` is how MLX is to hold it, if quantised. With `is_packed`, that is how the checkpoint has it."""

    name: str
    shape: tuple[int, ...]
    part: Weight
    packing: dict[str, Any]
    is_packed: bool

    @property
    def layer(self) -> int | None:
        match = re.match(r"model\.layers\.(\d+)\.", self.name)
        return int(match[1]) if match else None


def load_weights(
    model: Any,
    dtype: ServedDtype,
    floats: mx.Dtype,
    checkpoint: Checkpoint,
    on_progress: OnProgress,
    on_layer: Callable[[int], None] | None,
) -> None:
    """The model's own parameters say which tensors are wanted, and in what shape.

    `on_layer` is called as soon as a layer is complete, so that a rank can drop most of it before the next is read.
    """
    parameters = [
        _plan(f"{path}.{name}", module, value.shape, dtype, checkpoint)
        for path, module in reversed(model.named_modules())
        for name, value in module.items()
        if isinstance(value, mx.array) and not name.startswith("_")
    ]
    tensors = [tensor for parameter in parameters for tensor in parameter.part.tensors]
    checkpoint.fetch(tensors)
    done, total = 0, sum(checkpoint.info(tensor).size for tensor in tensors)
    for layer, together in itertools.groupby(parameters, lambda parameter: parameter.layer):
        unit = list(together)
        _quantise(model, {parameter.name: parameter.packing for parameter in unit})
        for parameter in unit:
            on_progress(Progress("loading", done, total))
            names = affine_names(parameter.name) if parameter.packing else [parameter.name]
            model.load_weights(list(zip(names, _read(parameter, floats), strict=True)), strict=False)
            done += sum(checkpoint.info(tensor).size for tensor in parameter.part.tensors)
        if on_layer and layer is not None:
            on_layer(layer)
    on_progress(Progress("loading", total, total))


def _plan(name: str, module: Any, shape: tuple[int, ...], dtype: ServedDtype, checkpoint: Checkpoint) -> _Parameter:
    part = Weight(checkpoint, _pieces(name, shape, checkpoint))
    format, packing = part.format(dtype), {}
    if hasattr(module, "to_quantized"):
        if isinstance(format, Affine):
            return _Parameter(name, shape, part, {"bits": format.bits, "group_size": format.group}, is_packed=True)
        # A router is tiny, and its errors send a token to other experts.
        if format in _BITS and part.columns % 32 == 0 and not name.endswith(".gate.weight"):
            packing = {"bits": _BITS[format], "group_size": 32 if part.columns % 64 else 64}
    return _Parameter(name, shape, part, packing, is_packed=False)


def _pieces(name: str, shape: tuple[int, ...], checkpoint: Checkpoint) -> list[TensorSlice]:
    """MLX stacks the experts of a layer, where other checkpoints have a tensor for each."""
    block, is_stacked, rest = name.partition(".switch_mlp.")
    if not is_stacked or name in checkpoint.manifest.tensors:
        return [TensorSlice.whole(name, *shape)]
    matrix = rest.removesuffix(".weight")
    matrix = _MIXTRAL_NAMES[matrix] if block.endswith("block_sparse_moe") else matrix
    return [TensorSlice.whole(f"{block}.experts.{expert}.{matrix}.weight", *shape[1:]) for expert in range(shape[0])]


def _quantise(model: Any, packings: dict[str, dict[str, Any]]) -> None:
    """Only swaps the modules for their quantised kind. MLX is lazy, and their values are replaced unseen."""
    if any(packings.values()):
        nn.quantize(model, class_predicate=lambda path, _: packings.get(f"{path}.weight", False))


def _read(parameter: _Parameter, floats: mx.Dtype) -> list[mx.array]:
    """Its values, or else its levels, scales and biases."""
    rows, step = parameter.part.rows, 1 + _WEIGHTS_AT_ONCE // max(parameter.part.columns, 1)
    wholes: list[mx.array] = []
    for start in range(0, rows, step):
        runs = _read_rows(parameter, start, min(start + step, rows), floats)
        wholes = wholes or [mx.zeros((rows, *run.shape[1:]), run.dtype) for run in runs]
        for whole, run in zip(wholes, runs, strict=True):
            whole[start : start + step] = run
        mx.eval(wholes)
    wholes = [whole.reshape(*parameter.shape[:-1], -1) for whole in wholes]
    mx.eval(wholes)
    return wholes


def _read_rows(parameter: _Parameter, start: int, end: int, floats: mx.Dtype) -> list[mx.array]:
    def fitted(values: Any) -> mx.array:
        if (largest := max(values.max(), -values.min())) > mx.finfo(floats).max:
            raise ModelError(
                f"The tensor {parameter.name} holds a value of size {largest:g}, too large for 16 bits. "
                "Use --dtype f32."
            )
        return mx.array(values).astype(floats)

    if parameter.is_packed:
        words, scales, biases = parameter.part.affine(start, end)
        return [mx.array(words), fitted(scales), fitted(biases)]
    values = fitted(parameter.part.floats(start, end))
    return list(mx.quantize(values, **parameter.packing)) if parameter.packing else [values]
