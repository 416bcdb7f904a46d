"""Fills the parameters of one of mlx-lm's models from a checkpoint."""

from typing import Any

import mlx.core as mx
from mlx import nn

from shardctl.shared.checkpoint.encodings.mlx_affine import affine_names
from shardctl.shared.checkpoint.tensor_finder import TensorSlice
from shardctl.shared.models.dtypes import Dtype
from shardctl.shared.protocol.progress import OnProgress
from shardctl.worker.engines.mlx.weights import fetch_in_turn, packing_of, read_arrays
from shardctl.worker.weights.checkpoint import Checkpoint
from shardctl.worker.weights.layout import WeightGroup
from shardctl.worker.weights.stacked import Weight


def load_parameters(network: Any, dtype: str, floats: Dtype, checkpoint: Checkpoint, on_progress: OnProgress) -> None:
    """The network's own parameters say which tensors are wanted, and in what shape."""
    modules = dict(reversed(network.named_modules()))
    groups = {path: _own_weights(path, module, checkpoint) for path, module in modules.items()}
    packings = {
        path: packing
        for path, module in modules.items()
        if hasattr(module, "to_quantized") and (packing := packing_of(groups[path]["weight"], dtype))
    }
    # This only swaps modules for their quantised kind. MLX is lazy, and their values are replaced unseen.
    nn.quantize(network, class_predicate=lambda path, _: dict(packings.get(path, {})) or False)
    for path in fetch_in_turn(groups, checkpoint, on_progress):
        for name, weight in groups[path].items():
            packing = packings.get(path) if name == "weight" else None
            arrays = read_arrays(weight, dtype, packing, floats)
            if packing:
                network.load_weights(list(zip(affine_names(weight.name), arrays, strict=False)), strict=False)
            else:
                network.load_weights([(weight.name, arrays[0].reshape(modules[path][name].shape))], strict=False)


def _own_weights(path: str, module: Any, checkpoint: Checkpoint) -> WeightGroup:
    return {
        name: Weight(checkpoint, [TensorSlice.whole(f"{path}.{name}", value.shape)])
        for name, value in module.items()
        if isinstance(value, mx.array) and not name.startswith("_")
    }
