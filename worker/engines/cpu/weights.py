"""Which tensors a shard holds, and their way from a checkpoint into converted files and from there into memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.architecture import Architecture
from shardctl.shared.errors import ModelError
from shardctl.shared.model import Dtype, ShardSpec
from shardctl.shared.progress import OnProgress, Progress
from shardctl.worker.engines.cpu.formats import LARGEST_FLOAT16, Matrix, matrix_bytes, matrix_in, panel_count
from shardctl.worker.engines.cpu.jobs import Pointer, allocate, cell
from shardctl.worker.engines.cpu.packing import STAGING, Packing, pack
from shardctl.worker.engines.cpu.simd.words import LANES
from shardctl.worker.engines.cpu.team import Phase, Program, Team
from shardctl.worker.weights.checkpoint import Checkpoint, StoredTensor
from shardctl.worker.weights.converted import ConvertedWeights

# Goes up with any change to the bytes of a converted file.
FORMAT_VERSION = 3

_WEIGHTS_AT_ONCE = 1 << 20
_LARGEST: dict[Dtype, float] = {"f32": float(np.finfo(np.float32).max), "bf16": (2 - 2**-7) * 2.0**127}

# A file is a run of parts, and a part is a run of tensors, which are given by name and shape.
Part = dict[str, tuple[int, ...]]
File = dict[str, Part]


def layer_file(a: Architecture, layer: int) -> File:
    def part(**shapes: tuple[int, ...]) -> Part:
        return {f"model.layers.{layer}.{name.replace('__', '.')}.weight": shape for name, shape in shapes.items()}

    queries, keys = a.heads * a.head_dim, a.kv_heads * a.head_dim
    return {
        "attention_norm": part(input_layernorm=(a.hidden,)),
        "qkv": part(
            self_attn__q_proj=(queries, a.hidden),
            self_attn__k_proj=(keys, a.hidden),
            self_attn__v_proj=(keys, a.hidden),
        ),
        "output": part(self_attn__o_proj=(a.hidden, queries)),
        "mlp_norm": part(post_attention_layernorm=(a.hidden,)),
        "gate_up": part(mlp__gate_proj=(a.mlp, a.hidden), mlp__up_proj=(a.mlp, a.hidden)),
        "down": part(mlp__down_proj=(a.hidden, a.mlp)),
    }


def head_file_name(a: Architecture) -> str:
    return "embedding" if a.tied_head else "head"


def shard_files(spec: ShardSpec) -> dict[str, File]:
    a = spec.model.architecture
    files = {f"layer-{layer}": layer_file(a, layer) for layer in range(spec.start, spec.end)}
    if spec.is_first or (spec.is_last and a.tied_head):
        files["embedding"] = {"table": {"model.embed_tokens.weight": (a.vocabulary, a.hidden)}}
    if spec.is_last:
        files["norm"] = {"gain": {"model.norm.weight": (a.hidden,)}}
    if spec.is_last and not a.tied_head:
        files["head"] = {"table": {"lm_head.weight": (a.vocabulary, a.hidden)}}
    return files


@dataclass(frozen=True)
class MappedFile:
    """The parts of one converted file. The matrices of a part are stacked into one."""

    file: File
    dtype: Dtype
    memory: NDArray[np.uint8]

    def gain(self, name: str) -> Pointer:
        return Pointer(self._bytes_of(name).view(np.float32))

    def matrix(self, name: str) -> Matrix:
        rows, columns = zip(*self.file[name].values(), strict=True)
        return matrix_in(self._bytes_of(name), self.dtype, sum(rows), columns[0])

    def _bytes_of(self, name: str) -> NDArray[np.uint8]:
        earlier = list(self.file.values())[: list(self.file).index(name)]
        start = _size(self.dtype, *earlier)
        return self.memory[start : start + _size(self.dtype, self.file[name])]


def load_weights(spec: ShardSpec, checkpoint: Checkpoint, team: Team, on_progress: OnProgress) -> dict[str, MappedFile]:
    """Convert the files that are not on disk yet, and map them all."""
    dtype, files = spec.model.dtype, shard_files(spec)
    converted = ConvertedWeights(spec.model.source, dtype, FORMAT_VERSION)
    sizes = {name: _size(dtype, *file.values()) for name, file in files.items()}
    missing = [name for name in files if not converted.has(name, sizes[name])]
    shapes = {tensor: shape for name in missing for part in files[name].values() for tensor, shape in part.items()}
    stored = checkpoint.fetch(shapes, on_progress) if missing else {}
    mapped: dict[str, MappedFile] = {}

    def report(written: int) -> None:
        on_progress(Progress("loading", sum(sizes[name] for name in mapped) + written, sum(sizes.values())))

    for name, file in files.items():
        # Another worker may have converted it in the meantime.
        if name in missing and not converted.has(name, sizes[name]):
            converted.write(name, sizes[name], _convert_file(file, stored, dtype, team, report))
        mapped[name] = MappedFile(file, dtype, converted.map(name, sizes[name]))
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


def _size(dtype: Dtype, *parts: Part) -> int:
    shapes = [shape for part in parts for shape in part.values()]
    return sum(4 * shape[0] if len(shape) == 1 else matrix_bytes(dtype, *shape) for shape in shapes)


def _convert_file(
    file: File, stored: dict[str, StoredTensor], dtype: Dtype, team: Team, report: Callable[[int], None]
) -> Iterator[NDArray[np.uint8]]:
    written = 0
    for name in (name for part in file.values() for name in part):
        for piece in _convert_tensor(name, stored[name], dtype, team):
            yield piece
            written += piece.size
            report(written)


def _convert_tensor(name: str, tensor: StoredTensor, dtype: Dtype, team: Team) -> Iterator[NDArray[np.uint8]]:
    count, *columns = tensor.info.shape
    if not columns:
        yield _checked(name, tensor.rows(0, count), "f32").view(np.uint8)
        return
    step = LANES * panel_count(1 + _WEIGHTS_AT_ONCE // columns[0])
    for start in range(0, count, step):
        phase, matrix = packing_phase(_checked(name, tensor.rows(start, start + step), dtype), dtype, team.threads)
        team.run(Program([phase]))
        yield matrix.data.array.view(np.uint8)


def _checked(name: str, values: NDArray[np.float32], dtype: Dtype) -> NDArray[np.float32]:
    largest = float(np.maximum(values.max(), -values.min()))
    if not np.isfinite(largest):
        raise ModelError(f"The tensor {name} holds a value that is not finite. The checkpoint is damaged.")
    if largest > _LARGEST.get(dtype, LARGEST_FLOAT16):
        raise ModelError(
            f"The tensor {name} holds a value of size {largest:g}, too large for {dtype}. Use --dtype f32."
        )
    return values
