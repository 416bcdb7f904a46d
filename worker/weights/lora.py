"""A shard's part of a LoRA adapter, as products beside the stacked matrices that engines hold."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.checkpoint.encodings.floats import read_floats
from shardctl.shared.checkpoint.manifest import Manifest
from shardctl.shared.checkpoint.peft.modules import KEY_UP, VALUE_UP, AdaptableModule, ModulePart, layer_modules
from shardctl.shared.checkpoint.peft.pairs import read_pairs
from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.protocol.progress import OnProgress
from shardctl.worker.weights.checkpoint import Checkpoint

__all__ = ["AdaptableModule", "LowRank", "ModulePart", "adaptable_modules", "adapter_tensors", "low_rank_weights"]

_Floats = NDArray[np.float32]


class LowRank(NamedTuple):
    """What an adapter adds to the product of a matrix with `x`: `x @ down.T @ up.T`.

    For `key_up` and `value_up`, which stack a matrix for each head, both have the heads as a first axis.
    """

    down: _Floats  # rank by inputs
    up: _Floats  # outputs by rank, with the adapter's scale


def adaptable_modules(spec: ShardSpec, manifest: Manifest, layer: int) -> dict[str, AdaptableModule]:
    """Those of one layer, by their names within it, such as `self_attn.q_proj`."""
    return layer_modules(spec.model.architecture, manifest.config, layer, spec.own_rank)


def low_rank_weights(spec: ShardSpec, checkpoint: Checkpoint, on_progress: OnProgress) -> dict[int, dict[str, LowRank]]:
    """By layer, and then by the name of a matrix. What the adapter leaves alone is absent.

    Where ranks add up their products, each adds its low-rank product to its own term.
    """
    if spec.model.adapter_source is None:
        return {}
    adapter = checkpoint.open_adapter(spec.model.adapter_source, on_progress)
    adapter.fetch(adapter_tensors(spec, adapter.manifest))
    weights = {}
    for layer, pairs in read_pairs(adapter.manifest).items():
        if spec.start <= layer < spec.end:
            by_module = {
                name: LowRank(read_floats(adapter[pair.a]), read_floats(adapter[pair.b]) * np.float32(pair.scale))
                for name, pair in pairs.items()
            }
            weights[layer] = _by_matrix(adaptable_modules(spec, checkpoint.manifest, layer), by_module)
    return weights


def adapter_tensors(spec: ShardSpec, adapter: Manifest) -> list[str]:
    """The names of all that must be fetched for a shard."""
    own = (pairs for layer, pairs in read_pairs(adapter).items() if spec.start <= layer < spec.end)
    return [tensor for pairs in own for pair in pairs.values() for tensor in (pair.a, pair.b)]


def _by_matrix(modules: Mapping[str, AdaptableModule], by_module: Mapping[str, LowRank]) -> dict[str, LowRank]:
    heights: dict[str, int] = {}
    terms: dict[str, list[tuple[LowRank, list[ModulePart]]]] = {}
    for name, module in modules.items():
        for weight in dict.fromkeys(part.weight for part in module.parts):
            parts = [part for part in module.parts if part.weight == weight]
            heights[weight] = heights.get(weight, 0) + sum(len(part.rows) for part in parts)
            if name in by_module:
                terms.setdefault(weight, []).append((by_module[name], parts))
    return {
        weight: _by_head(*own[0]) if weight in (KEY_UP, VALUE_UP) else _stacked(own, heights[weight])
        for weight, own in terms.items()
    }


def _stacked(terms: list[tuple[LowRank, list[ModulePart]]], height: int) -> LowRank:
    """The modules' ranks follow one another, and each output has zeros for those of other modules."""
    downs = []
    ups = []
    for module, parts in terms:
        downs.append(module.down[:, parts[0].columns])
        up = np.zeros((height, len(module.down)), np.float32)
        for part in parts:
            up[part.first_row : part.first_row + len(part.rows)] = module.up[part.rows]
        ups.append(up)
    return LowRank(np.ascontiguousarray(np.concatenate(downs)), np.concatenate(ups, axis=1))


def _by_head(module: LowRank, heads: list[ModulePart]) -> LowRank:
    down = np.stack([module.down] * len(heads))
    up = np.stack([module.up[head.rows] for head in heads])
    if heads[0].weight == KEY_UP:
        return LowRank(up.swapaxes(1, 2).copy(), down.swapaxes(1, 2).copy())
    return LowRank(down, up)
