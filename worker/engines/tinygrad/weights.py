"""The way of a shard's weights from a checkpoint to the device, a few rows at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.models.blocks import Attention, Block, Experts, ExpertsBesideMlp, LatentAttention, Mlp
from shardctl.shared.models.blocks.experts import SHARED
from shardctl.shared.models.layers import Layer
from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.protocol.progress import OnProgress, Progress
from shardctl.worker.engines.tinygrad.backend import wait_for
from shardctl.worker.engines.tinygrad.formats import held_format, in_words, planes_of
from shardctl.worker.engines.tinygrad.kernels.matrices import DeviceMatrix, Linear
from shardctl.worker.engines.tinygrad.kernels.norms import Normalised
from shardctl.worker.engines.tinygrad.language import FLOAT, WORD, Array
from shardctl.worker.engines.tinygrad.memory import allocate, has_views, upload, write
from shardctl.worker.weights.checkpoint import Checkpoint
from shardctl.worker.weights.layout import WeightGroup, shard_weights, tensors_of
from shardctl.worker.weights.lora import LowRank, low_rank_weights
from shardctl.worker.weights.stacked import Weight

_WEIGHTS_AT_ONCE = 1 << 22

# The parts of a stack in order, with the rows of each. They repeat for each expert or head.
_Parts = dict[str, int]


@dataclass(frozen=True)
class DeviceWeights:
    """One group of weights on the device, by name. Stacks such as `qkv` are there as their parts: see `_stacks`."""

    norm_eps: float
    matrices: dict[str, DeviceMatrix] = field(default_factory=dict)
    vectors: dict[str, Array] = field(default_factory=dict)
    # For each matrix that an adapter changes, the `down` and `up` of what it adds.
    low_rank: dict[str, tuple[DeviceMatrix, DeviceMatrix]] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Linear:
        return Linear(self.matrices[name], self.vectors.get(f"{name}_bias"), self.low_rank.get(name))

    def norm(self, x: Array, name: str, eps: float | None = None) -> Normalised:
        """An RMS norm with that gain."""
        return Normalised(x, self.vectors[name], self.norm_eps if eps is None else eps)


def load_weights(
    spec: ShardSpec, checkpoint: Checkpoint, device: str, on_progress: OnProgress
) -> dict[str, DeviceWeights]:
    dtype = spec.model.dtype
    groups = shard_weights(spec, checkpoint)
    for index, layer in spec.layers.items():
        groups[f"layer-{index}"] = dict(_unstacked(groups[f"layer-{index}"], layer))
    checkpoint.fetch(tensors_of(groups))
    adapter = low_rank_weights(spec, checkpoint, on_progress)
    total = sum(weight.rows * _row_bytes(weight, dtype) for group in groups.values() for weight in group.values())
    done = 0

    def report(written: int) -> None:
        nonlocal done
        done += written
        on_progress(Progress("loading", done, total))

    report(0)
    loaded = {}
    for group_name, group in groups.items():
        on_device = loaded[group_name] = DeviceWeights(spec.model.architecture.norm_eps)
        for name, weight in group.items():
            planes = _upload(weight, dtype, device, report)
            if weight.is_matrix:
                on_device.matrices[name] = DeviceMatrix(held_format(weight, dtype), weight.columns, planes)
            else:
                on_device.vectors[name] = planes[0].viewed_as(FLOAT).reshape(-1)
    for index, layer in spec.layers.items():
        for name, product in adapter.get(index, {}).items():
            loaded[f"layer-{index}"].low_rank.update(_upload_low_rank(name, product, layer, device))
    return loaded


def _row_bytes(weight: Weight, dtype: str) -> int:
    return sum(plane.nbytes for plane in planes_of(weight, dtype, 0, 1))


def _stacks(block: Block) -> dict[str, _Parts]:
    """Those of its weights that are taken apart, so that each part has its own product and keeps its own encoding."""
    match block:
        case Attention():
            keys = block.kv_heads * block.head_dim if block.kv_layer is None else 0
            return {"qkv": {"query": block.heads * block.head_dim, "key": keys, "value": keys}}
        case LatentAttention():
            return {
                "latent": {"latent": block.latent_dim, "rope_key": block.rope_dim},
                "query": {"nope_query": block.nope_dim, "rope_query": block.rope_dim},
            }
        case Mlp():
            return _gate_and_up(block.width)
        case Experts():
            return _gate_and_up(block.width) | (_gate_and_up(block.shared.width, SHARED) if block.shared else {})
        case ExpertsBesideMlp():
            return _stacks(block.experts) | _gate_and_up(block.mlp.width, SHARED)
    return {}


def _gate_and_up(width: int, prefix: str = "") -> dict[str, _Parts]:
    return {f"{prefix}gate_up": {f"{prefix}gate": width, f"{prefix}up": width}}


def _unstacked(group: WeightGroup, layer: Layer) -> Iterator[tuple[str, Weight]]:
    """Each weight with its name on the device. A bias is taken apart like its matrix."""
    for name, weight in group.items():
        stack = name.removesuffix("_bias")
        parts = _runs_of_parts(layer, stack, weight.rows)
        if not parts:
            yield name, weight
        for part, runs in parts.items():
            yield part + name.removeprefix(stack), weight.select(runs)


def _runs_of_parts(layer: Layer, stack: str, height: int) -> dict[str, list[range]]:
    """The rows that each part has in a stack. Empty for a weight that is not taken apart."""
    parts = (_stacks(layer.mixer) | _stacks(layer.feed_forward)).get(stack, {})
    period = sum(parts.values())
    runs = {}
    offset = 0
    for part, rows in parts.items():
        if rows:
            runs[part] = [range(start, start + rows) for start in range(offset, height, period)]
        offset += rows
    return runs


def _upload_low_rank(
    name: str, product: LowRank, layer: Layer, device: str
) -> Iterator[tuple[str, tuple[DeviceMatrix, DeviceMatrix]]]:
    """Taken apart like its matrix. Each part keeps only the ranks that reach its rows."""
    parts = _runs_of_parts(layer, name, len(product.up))
    if not parts:
        yield name, (_float_matrix(product.down, device), _float_matrix(product.up, device))

    @cache  # the parts of a fused module have the same
    def down(*ranks: int) -> DeviceMatrix:
        return _float_matrix(product.down[list(ranks)], device)

    for part, runs in parts.items():
        up = product.up[np.concatenate(runs)]
        if ranks := np.flatnonzero(up.any(axis=0)).tolist():
            yield part, (down(*ranks), _float_matrix(up[:, ranks], device))


def _float_matrix(values: NDArray[np.float32], device: str) -> DeviceMatrix:
    """Matrices for each head are stacked."""
    rows = values.reshape(-1, values.shape[-1])
    return DeviceMatrix("f32", rows.shape[1], (upload(device, WORD, in_words(rows)),))


def _upload(weight: Weight, dtype: str, device: str, report: Callable[[int], None]) -> tuple[Array, ...]:
    first_row = planes_of(weight, dtype, 0, 1)
    arrays = tuple(allocate(device, WORD, weight.rows, in_words(plane).shape[1]) for plane in first_row)
    step = 1 + _WEIGHTS_AT_ONCE // weight.columns if has_views(device) else weight.rows
    for start in range(0, weight.rows, step):
        planes = planes_of(weight, dtype, start, min(start + step, weight.rows))
        for array, plane in zip(arrays, planes, strict=True):
            write(array, in_words(plane), start)
        wait_for(device)  # or the host's copies would pile up
        report(sum(plane.nbytes for plane in planes))
    return arrays
