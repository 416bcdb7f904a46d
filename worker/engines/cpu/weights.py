"""The way of a shard's weights from a checkpoint into converted files, and from there into memory."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.checkpoint.encodings.base import PackedEncoding
from shardctl.shared.models.dtypes import Dtype
from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.protocol.progress import OnProgress, Progress
from shardctl.worker.engines.cpu.adapter import LowRankPanels
from shardctl.worker.engines.cpu.formats import (
    PanelMatrix,
    matrix_bytes,
    matrix_in,
    panel_count,
    whole_vectors,
)
from shardctl.worker.engines.cpu.jobs import Pointer, allocate, scalar
from shardctl.worker.engines.cpu.kernels.packing import STAGING, PackJob, pack
from shardctl.worker.engines.cpu.repacking import packed_panels
from shardctl.worker.engines.cpu.simd.intrinsics import LANES
from shardctl.worker.engines.cpu.simd.layouts import GROUP
from shardctl.worker.engines.cpu.thread_pool import Phase, Program, ThreadPool
from shardctl.worker.weights.checkpoint import Checkpoint
from shardctl.worker.weights.converted import ConvertedWeights
from shardctl.worker.weights.layout import WeightGroup, shard_weights, tensors_of
from shardctl.worker.weights.lora import low_rank_weights
from shardctl.worker.weights.stacked import Weight

# Goes up with any change to the bytes of a converted file.
FORMAT_VERSION = 3

_WEIGHTS_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class MappedWeights:
    """One converted file in memory. It holds the weights of a group, one after another."""

    group: WeightGroup
    dtype: str
    memory: NDArray[np.uint8]
    low_rank: Mapping[str, LowRankPanels] = field(default_factory=dict)  # what an adapter adds to its matrices

    def vector(self, name: str) -> Pointer:
        """Padded with zeros to whole vectors."""
        return Pointer(self._bytes_of(name).view(np.float32))

    def matrix(self, name: str) -> PanelMatrix:
        """One that is made of a single tensor, or of one for each expert."""
        (only,) = self.matrices(name).values()
        return only

    def matrices(self, name: str) -> dict[int, PanelMatrix]:
        """A stack by the first output of each part. It has several if its tensors are packed in different ways."""
        stack = self.group[name]
        memory = self._bytes_of(name)
        matrices = {}
        first_output = 0
        for part in stack.split(self.dtype):
            format = part.format(self.dtype)
            matrices[first_output] = matrix_in(memory, format, part.rows, part.columns)
            memory = memory[matrix_bytes(format, part.rows, part.columns) :]
            first_output += part.rows // stack.copies
        return matrices

    def _bytes_of(self, name: str) -> NDArray[np.uint8]:
        start = 0
        for other, weight in self.group.items():
            end = start + _converted_bytes(weight, self.dtype)
            if other == name:
                return self.memory[start:end]
            start = end
        raise KeyError(name)


def load_weights(
    spec: ShardSpec, checkpoint: Checkpoint, pool: ThreadPool, on_progress: OnProgress
) -> dict[str, MappedWeights]:
    """Those of a shard, by group."""
    dtype = spec.model.dtype
    variant = dtype if spec.ranks == 1 else f"{dtype}-rank-{spec.rank}-of-{spec.ranks}"
    converted = ConvertedWeights(spec.model.source, variant, FORMAT_VERSION)
    groups = load_groups(shard_weights(spec, checkpoint), dtype, converted, checkpoint, pool, on_progress)
    adapter = low_rank_weights(spec, checkpoint, on_progress)
    while adapter:  # so that only one layer is held twice
        layer, matrices = adapter.popitem()
        low_rank = {name: LowRankPanels.of(weights) for name, weights in matrices.items()}
        groups[f"layer-{layer}"] = replace(groups[f"layer-{layer}"], low_rank=low_rank)
    return groups


def load_groups(
    groups: dict[str, WeightGroup],
    dtype: str,
    converted: ConvertedWeights,
    checkpoint: Checkpoint,
    pool: ThreadPool,
    on_progress: OnProgress,
) -> dict[str, MappedWeights]:
    """Convert the files that are absent or damaged, and map them all."""
    sizes = {name: sum(_converted_bytes(weight, dtype) for weight in group.values()) for name, group in groups.items()}
    missing: dict[str, WeightGroup] = {}
    checked = 0
    for name, group in groups.items():
        if converted.lacks_checksum(name) and not checkpoint.has(tensors_of({name: group})):
            # Only converting it again could check it, and that would take a download.
            is_usable = converted.adopt(name, sizes[name])
        else:
            is_usable = converted.has(name, sizes[name])
        if not is_usable:
            missing[name] = group
        checked += sizes[name]
        on_progress(Progress("checking", checked, sum(sizes.values())))
    checkpoint.fetch(tensors_of(missing))
    mapped: dict[str, MappedWeights] = {}

    def report(written: int) -> None:
        on_progress(Progress("loading", sum(sizes[name] for name in mapped) + written, sum(sizes.values())))

    for name, group in groups.items():
        # Another worker may have converted it in the meantime.
        if name in missing and not converted.has(name, sizes[name]):
            converted.write(name, sizes[name], _convert_group(group, dtype, pool, report))
        mapped[name] = MappedWeights(group, dtype, converted.map(name, sizes[name]))
        report(0)
    return mapped


def packing_phase(rows: NDArray[np.float32], dtype: Dtype, threads: int) -> tuple[Phase, PanelMatrix]:
    """A phase that packs these rows, and the matrix that it fills."""
    count, columns = rows.shape
    if count % LANES or columns % GROUP:
        rows = np.pad(rows, ((0, -count % LANES), (0, -columns % GROUP)))
    matrix = matrix_in(np.empty(matrix_bytes(dtype, count, columns), np.uint8), dtype, count, columns)
    job = PackJob(Pointer(rows), matrix, Pointer(allocate(np.float32, threads, STAGING)))
    return Phase(pack, job, scalar(matrix.panels)), matrix


def _converted_bytes(weight: Weight, dtype: str) -> int:
    if weight.is_matrix:
        return sum(matrix_bytes(part.format(dtype), part.rows, part.columns) for part in weight.split(dtype))
    return whole_vectors(weight.rows) * np.float32().itemsize


def _convert_group(
    group: WeightGroup, dtype: str, pool: ThreadPool, report: Callable[[int], None]
) -> Iterator[NDArray[np.uint8]]:
    written = 0
    for part in (part for weight in group.values() for part in weight.split(dtype)):
        for piece in _convert(part, dtype, pool):
            yield piece
            written += piece.size
            report(written)


def _convert(weight: Weight, dtype: str, pool: ThreadPool) -> Iterator[NDArray[np.uint8]]:
    if not weight.is_matrix:
        yield np.pad(weight.floats(0, weight.rows), (0, -weight.rows % LANES)).view(np.uint8)
        return
    format = weight.format(dtype)
    step = LANES * panel_count(1 + _WEIGHTS_AT_ONCE // weight.columns)
    for start in range(0, weight.rows, step):
        if isinstance(format, PackedEncoding):
            yield packed_panels(weight.packed(start, start + step), format)
        else:
            phase, matrix = packing_phase(weight.floats(start, start + step, fitting=format), format, pool.threads)
            pool.run(Program([phase]))
            yield matrix.data.array.view(np.uint8)
