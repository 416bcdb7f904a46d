"""Where the modules that PEFT adapts lie in the stacked matrices that engines hold."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.checkpoint.manifest import Manifest
from shardctl.shared.checkpoint.tensor_finder import TensorFinder
from shardctl.shared.models.families import families
from shardctl.shared.models.spec import ShardSpec


class ModulePart(NamedTuple):
    """Consecutive rows of an engine's matrix that come from one module.

    With `x` as that matrix's input, an adapter adds `scale * x @ A[:, columns].T @ B[rows].T` to those outputs.
    """

    weight: str  # the matrix's name in its layer, such as `qkv`
    first_row: int  # in that matrix
    rows: NDArray[np.intp]  # of the module, in the order in which the matrix has them
    columns: range  # of the module; all, unless the shard is a rank


class AdaptableModule(NamedTuple):
    """A linear module of transformers' model. PEFT gives it `A`, of rank by inputs, and `B`, of outputs by rank."""

    path: str  # what comes before `.lora_A.weight` in PEFT's files
    inputs: int
    outputs: int
    parts: list[ModulePart]


def adaptable_modules(spec: ShardSpec, manifest: Manifest, layer: int) -> dict[str, AdaptableModule]:
    """Those of one layer, by their names within it, such as `self_attn.q_proj`."""
    architecture = spec.model.architecture
    weights = architecture.layers[layer].weights(architecture.hidden, spec.own_rank)
    finder = TensorFinder(manifest, architecture, weights.values(), layer)
    prefix = families()[architecture.family].layer_prefix.format(layer=layer)
    modules: dict[str, AdaptableModule] = {}
    for name, weight in weights.items():
        first_row = 0
        for tensor in weight.tensors:
            stored = finder.locate(tensor)
            path = stored.tensor.removesuffix(".weight")
            if weight.is_matrix and not tensor.experts and path.startswith(prefix):
                outputs, inputs = stored.shape
                module = AdaptableModule(f"base_model.model.{path}", inputs, outputs, [])
                module = modules.setdefault(path.removeprefix(prefix), module)
                module.parts.append(ModulePart(name, first_row, np.array(stored.rows), stored.stored_columns))
            first_row += stored.size[0]
    return modules
