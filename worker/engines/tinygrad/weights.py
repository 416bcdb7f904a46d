"""The way of a shard's weights from a checkpoint into converted files, and from there to the device."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.models.blocks import Attention, Block, Experts, ExpertsBesideMlp, LatentAttention, Mlp
from shardctl.shared.models.blocks.experts import SHARED
from shardctl.shared.models.layers import Layer
from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.protocol.progress import OnProgress, Progress
from shardctl.worker.engines.tinygrad.backend import wait_for
from shardctl.worker.engines.tinygrad.formats import FORMAT_VERSION, convert, converted_bytes, held_format
from shardctl.worker.engines.tinygrad.kernels.matrices import DeviceLinear, DeviceMatrix, upload_matrix
from shardctl.worker.engines.tinygrad.kernels.norms import Normalised
from shardctl.worker.engines.tinygrad.language import FLOAT, WORD, Array
from shardctl.worker.engines.tinygrad.memory import allocate, has_views, write
from shardctl.worker.weights.checkpoint import Checkpoint
from shardctl.worker.weights.converted import ConvertedWeights
from shardctl.worker.weights.layout import WeightGroup, shard_weights, tensors_of
from shardctl.worker.weights.lora import LowRank, low_rank_weights
from shardctl.worker.weights.stacked import Weight

_WORDS_AT_ONCE = 1 << 22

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

    def __getitem__(self, name: str) -> DeviceLinear:
        return DeviceLinear(self.matrices[name], self.vectors.get(f"{name}_bias"), self.low_rank.get(name))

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
    variant = f"tinygrad-{dtype}" if spec.ranks == 1 else f"tinygrad-{dtype}-rank-{spec.rank}-of-{spec.ranks}"
    converted = ConvertedWeights(spec.model.source, variant, FORMAT_VERSION)
    sizes = {name: sum(converted_bytes(weight, dtype) for weight in group.values()) for name, group in groups.items()}
    missing = {name: groups[name] for name in _missing(converted, sizes, on_progress)}
    checkpoint.fetch(tensors_of(missing))
    adapter = low_rank_weights(spec, checkpoint, on_progress)
    loaded: dict[str, DeviceWeights] = {}

    def report(converted_of_group: int) -> None:
        done = sum(sizes[name] for name in loaded) + converted_of_group
        on_progress(Progress("loading", done, sum(sizes.values())))

    report(0)
    for name, group in groups.items():
        # Another worker may have converted it in the meantime.
        if name in missing and not converted.has(name, sizes[name]):
            converted.write(name, sizes[name], _convert_group(group, dtype, report))
        loaded[name] = _upload_group(group, converted.map(name, sizes[name]), spec, device)
        report(0)
    for index, layer in spec.layers.items():
        for name, product in adapter.get(index, {}).items():
            loaded[f"layer-{index}"].low_rank.update(_upload_low_rank(name, product, layer, device))
    return loaded


def _missing(converted: ConvertedWeights, sizes: dict[str, int], on_progress: OnProgress) -> Iterator[str]:
    """The groups whose files are absent or damaged."""
    for (name, size), checked in zip(sizes.items(), accumulate(sizes.values()), strict=True):
        if not converted.has(name, size):
            yield name
        on_progress(Progress("checking", checked, sum(sizes.values())))


def _convert_group(group: WeightGroup, dtype: str, report: Callable[[int], None]) -> Iterator[NDArray[np.uint8]]:
    written = 0
    for weight in group.values():
        for piece in convert(weight, dtype):
            yield piece
            written += piece.size
            report(written)


def _upload_group(group: WeightGroup, contents: NDArray[np.uint8], spec: ShardSpec, device: str) -> DeviceWeights:
    """`contents` are those of its converted file."""
    dtype = spec.model.dtype
    on_device = DeviceWeights(spec.model.architecture.norm_eps)
    for name, weight in group.items():
        own, contents = np.split(contents, [converted_bytes(weight, dtype)])
        words = _upload(own.view(np.uint32), device)
        if weight.is_matrix:
            on_device.matrices[name] = DeviceMatrix(held_format(weight, dtype), weight.rows, weight.columns, words)
        else:
            on_device.vectors[name] = words.viewed_as(FLOAT)
    return on_device


def _upload(words: NDArray[np.uint32], device: str) -> Array:
    array = allocate(device, WORD, len(words))
    step = _WORDS_AT_ONCE if has_views(device) else len(words)
    for start in range(0, len(words), step):
        write(array, words[start : start + step], start)
        wait_for(device)  # or the host's copies would pile up
    return array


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
    return upload_matrix(device, "f32", rows.shape[1], [rows])
