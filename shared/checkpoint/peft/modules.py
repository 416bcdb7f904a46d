"""Where the modules that PEFT adapts lie in the stacked matrices that engines hold."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.models.architecture import Architecture
from shardctl.shared.models.blocks import Attention, GatedDelta, Mixer
from shardctl.shared.models.families import families
from shardctl.shared.models.tensor_parallel import WHOLE, Rank
from shardctl.shared.models.tensors import TensorSpec

PEFT_PREFIX = "base_model.model."
# The stacks of latent attention, which hold a matrix for each head. The first holds their transposes.
KEY_UP = "key_up"
VALUE_UP = "value_up"

_Indices = NDArray[np.intp]


class ModulePart(NamedTuple):
    """Consecutive rows of an engine's matrix that come from one module.

    With `x` as that matrix's input, an adapter adds `scale * x @ A[:, columns].T @ B[rows].T` to those outputs.
    """

    weight: str  # the matrix's name in its layer, such as `qkv`
    first_row: int  # in that matrix; in `KEY_UP`, before it is transposed
    rows: _Indices  # of the module, in the order in which the matrix has them
    columns: range | _Indices  # likewise; all, unless the shard is a rank


class AdaptableModule(NamedTuple):
    """A linear module of transformers' model. PEFT gives it `A`, of rank by inputs, and `B`, of outputs by rank."""

    path: str  # what comes before `.lora_A.weight` in PEFT's files
    inputs: int
    outputs: int
    parts: list[ModulePart]


def layer_modules(
    architecture: Architecture, config: Mapping[str, Any], layer: int, rank: Rank = WHOLE
) -> dict[str, AdaptableModule]:
    """Those of one layer, by their names within it. They are the same however a checkpoint stores its tensors."""
    family = families()[architecture.family]
    mixer = architecture.layers[layer].mixer
    weights = architecture.layers[layer].weights(architecture.hidden, rank)
    matrices = {name: weight.tensors for name, weight in weights.items() if _is_linear(name, weight.tensors[0])}
    choice = -1 if architecture.family == "phi3" else 0  # only there does transformers have the fused modules
    heights: dict[str, dict[str, int]] = {}  # by module: its roles in order, with the rows of each
    for tensors in matrices.values():
        for tensor in tensors:
            heights.setdefault(family.layer_tensors[tensor.role][choice], {})[tensor.role] = tensor.shape[0]

    prefix = PEFT_PREFIX + _language_model(config) + family.layer_prefix.format(layer=layer).removeprefix("model.")
    modules: dict[str, AdaptableModule] = {}
    for weight, tensors in matrices.items():
        first_row = 0
        for tensor in tensors:
            name = family.layer_tensors[tensor.role][choice]
            height = sum(heights[name].values())
            roles_before = list(heights[name])[: list(heights[name]).index(tensor.role)]
            start = tensor.expert * height + sum(heights[name][role] for role in roles_before)
            rows = start + _row_order(mixer, tensor)[tensor.rows or range(tensor.shape[0])]
            module = AdaptableModule(prefix + name, tensor.shape[1], height * (tensor.experts or 1), [])
            modules.setdefault(name, module).parts.append(ModulePart(weight, first_row, rows, _columns(mixer, tensor)))
            first_row += len(rows)
    return modules


def _is_linear(weight: str, tensor: TensorSpec) -> bool:
    """Experts, and tensors that all layers share, are no linear modules of a layer."""
    return len(tensor.shape) == 2 and tensor.layer_axis is None and (not tensor.experts or weight in (KEY_UP, VALUE_UP))


def _language_model(config: Mapping[str, Any]) -> str:
    """Its path in the class that transformers has for the whole checkpoint."""
    if not isinstance(config.get("text_config"), dict):
        return "model."
    return "model.text_model." if config.get("model_type") in ("idefics3", "smolvlm") else "model.language_model."


def _row_order(mixer: Mixer, tensor: TensorSpec) -> _Indices:
    """For each row of a role's matrix, the row that transformers has it in. Only GGUF files move any."""
    rows = np.arange(tensor.shape[0])
    if isinstance(mixer, Attention) and mixer.rope.interleaved and tensor.role in ("query", "key"):
        return rows.reshape(-1, 2, mixer.head_dim // 2).swapaxes(1, 2).ravel()
    if isinstance(mixer, GatedDelta) and tensor.role == "delta_qkv":
        first_value = 2 * mixer.key_heads * mixer.key_dim
        return np.concatenate([rows[:first_value], _by_value_head(mixer, rows[first_value:])])
    if isinstance(mixer, GatedDelta) and tensor.role in ("delta_gate", "delta_decay", "delta_beta"):
        return _by_value_head(mixer, rows)
    return rows


def _columns(mixer: Mixer, tensor: TensorSpec) -> range | _Indices:
    columns = tensor.columns or range(tensor.shape[1])
    if isinstance(mixer, GatedDelta) and tensor.role == "delta_output":
        return _by_value_head(mixer, np.arange(tensor.shape[1]))[columns]
    return columns


def _by_value_head(mixer: GatedDelta, indices: _Indices) -> _Indices:
    if not mixer.tiled_heads:
        return indices
    return indices.reshape(mixer.key_heads, mixer.group, -1).swapaxes(0, 1).ravel()
