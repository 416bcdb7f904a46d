"""The way of a shard's weights from a checkpoint into converted files, and from there into memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.checkpoint.encodings.mlx_affine import Affine
from shardctl.shared.errors import ModelError
from shardctl.shared.models.spec import Dtype, ServedDtype, ShardSpec
from shardctl.shared.protocol.progress import OnProgress, Progress
from shardctl.worker.engines.cpu.formats import (
    LARGEST_FLOAT16,
    Matrix,
    affine_panels,
    matrix_bytes,
    matrix_in,
    panel_count,
)
from shardctl.worker.engines.cpu.jobs import Pointer, allocate, cell
from shardctl.worker.engines.cpu.kernels.packing import STAGING, Packing, pack
from shardctl.worker.engines.cpu.simd.words import LANES
from shardctl.worker.engines.cpu.thread_pool import Phase, Program, ThreadPool
from shardctl.worker.weights.checkpoint import Checkpoint
from shardctl.worker.weights.converted import ConvertedWeights
from shardctl.worker.weights.layout import Parts, shard_parts
from shardctl.worker.weights.stacked import Weight

# Goes up with any change to the bytes of a converted file.
FORMAT_VERSION = 3

_WEIGHTS_AT_ONCE = 1 << 20
_LARGEST: dict[Dtype, float] = {"f32": float(np.finfo(np.float32).max), "bf16": (2 - 2**-7) * 2.0**127}


@dataclass(frozen=True)
class MappedFile:
    """One converted file, which holds its parts one after another."""

    parts: Parts
    dtype: ServedDtype
    memory: NDArray[np.uint8]

    def vector(self, name: str) -> Pointer:
        return Pointer(self._bytes_of(name).view(np.float32))

    def matrix(self, name: str) -> Matrix:
        part = self.parts[name]
        return matrix_in(self._bytes_of(name), part.format(self.dtype), part.rows, part.columns)

    def _bytes_of(self, name: str) -> NDArray[np.uint8]:
        start = _size(self.dtype, *list(self.parts.values())[: list(self.parts).index(name)])
        return self.memory[start : start + _size(self.dtype, self.parts[name])]


def load_weights(
    spec: ShardSpec, checkpoint: Checkpoint, pool: ThreadPool, on_progress: OnProgress
) -> dict[str, MappedFile]:
    """Convert the files that are not on disk yet, and map them all."""
    dtype, files = spec.model.dtype, shard_parts(spec, checkpoint)
    variant = dtype if spec.ranks == 1 else f"{dtype}-rank-{spec.rank}-of-{spec.ranks}"
    converted = ConvertedWeights(spec.model.source, variant, FORMAT_VERSION)
    sizes = {name: _size(dtype, *parts.values()) for name, parts in files.items()}
    missing = [name for name in files if not converted.has(name, sizes[name])]
    checkpoint.fetch(tensor for name in missing for part in files[name].values() for tensor in part.tensors)
    mapped: dict[str, MappedFile] = {}

    def report(written: int) -> None:
        on_progress(Progress("loading", sum(sizes[name] for name in mapped) + written, sum(sizes.values())))

    for name, parts in files.items():
        # Another worker may have converted it in the meantime.
        if name in missing and not converted.has(name, sizes[name]):
            converted.write(name, sizes[name], _convert_file(parts, dtype, pool, report))
        mapped[name] = MappedFile(parts, dtype, converted.map(name, sizes[name]))
        report(0)
    return mapped


def packing_phase(rows: NDArray[np.float32], dtype: Dtype, threads: int) -> tuple[Phase, Matrix]:
    """A phase that packs these rows, and the matrix that it fills."""
    count, columns = rows.shape
    if count % LANES:
        rows = np.pad(rows, ((0, -count % LANES), (0, 0)))
    matrix = matrix_in(np.empty(matrix_bytes(dtype, count, columns), np.uint8), dtype, count, columns)
    job = Packing(Pointer(rows), matrix, Pointer(allocate(np.float32, threads, STAGING)))
    return Phase(pack, job, cell(matrix.panels)), matrix


def _size(dtype: ServedDtype, *parts: Weight) -> int:
    return sum(matrix_bytes(p.format(dtype), p.rows, p.columns) if p.columns else 4 * p.rows for p in parts)


def _convert_file(
    parts: Parts, dtype: ServedDtype, pool: ThreadPool, report: Callable[[int], None]
) -> Iterator[NDArray[np.uint8]]:
    written = 0
    for piece in (piece for part in parts.values() for piece in _convert_part(part, dtype, pool)):
        yield piece
        written += piece.size
        report(written)


def _convert_part(part: Weight, dtype: ServedDtype, pool: ThreadPool) -> Iterator[NDArray[np.uint8]]:
    if not part.columns:
        yield part.floats(0, part.rows).view(np.uint8)
        return
    format, step = part.format(dtype), LANES * panel_count(1 + _WEIGHTS_AT_ONCE // part.columns)
    for start in range(0, part.rows, step):
        if isinstance(format, Affine):
            yield affine_panels(part.affine(start, start + step), format)
            continue
        phase, matrix = packing_phase(_fitting(part, part.floats(start, start + step), format), format, pool.threads)
        pool.run(Program([phase]))
        yield matrix.data.array.view(np.uint8)


def _fitting(part: Weight, values: NDArray[np.float32], dtype: Dtype) -> NDArray[np.float32]:
    largest = float(np.maximum(values.max(), -values.min()))
    if largest > _LARGEST.get(dtype, LARGEST_FLOAT16):
        raise ModelError(
            f"The tensor {part.name}, or one stacked with it, holds a value of size {largest:g}, too large for "
            f"{dtype}. Use --dtype f32."
        )
    return values
