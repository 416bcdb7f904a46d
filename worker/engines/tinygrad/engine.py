"""The engine and its shards, as a worker sees them."""

import shutil
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.errors import ModelError, WorkerError
from shardctl.shared.models.config import FAMILIES
from shardctl.shared.models.spec import BYTES_PER_WEIGHT, ServedDtype, ShardSpec
from shardctl.shared.protocol.progress import OnProgress, Progress
from shardctl.shared.protocol.speeds import Speeds
from shardctl.shared.protocol.steps import Span
from shardctl.worker.core.communicator import Communicator
from shardctl.worker.engines.common.checks import check_step
from shardctl.worker.engines.common.page_table import PAGE_TOKENS, PageTable, pool_pages
from shardctl.worker.engines.tinygrad import backend, benchmark
from shardctl.worker.engines.tinygrad.batch import BATCH_ROWS, Token
from shardctl.worker.engines.tinygrad.gpus import find_gpus
from shardctl.worker.engines.tinygrad.kernels.matrices import TILE_ROWS, Matrix, multiply
from shardctl.worker.engines.tinygrad.model import TinygradModel
from shardctl.worker.engines.tinygrad.programs import Head, Layers, PageCopier
from shardctl.worker.engines.tinygrad.weights import load_weights
from shardctl.worker.weights.checkpoint import Checkpoint

# For kernels, graphs, the rounding up of allocations, and a desktop on the same card.
_RESERVED_BYTES = 500_000_000
_IN_MAIN_MEMORY = ("CPU", "METAL", "QCOM")
_NVIDIA_NEEDS = "NVIDIA's driver, and NVRTC with its headers from the CUDA toolkit"
_NEEDS = {
    "CPU": "clang",
    "CUDA": _NVIDIA_NEEDS,
    "NV": _NVIDIA_NEEDS,
    "AMD": "the amdgpu driver, access to /dev/kfd (the `render` group), and ROCm's comgr or LLVM",
    "CL": "an OpenCL driver",
}


class TinygradEngine:
    name = "tinygrad"
    families: tuple[str, ...] = FAMILIES
    dtypes: tuple[ServedDtype, ...] = tuple(BYTES_PER_WEIGHT)
    rank_links: Literal["ours", "unencrypted"] | None = None
    numerics = 1

    def __init__(self, device: str) -> None:
        self.device = backend.full_name(device)
        if self.device == "CPU" and not shutil.which("clang"):
            raise WorkerError("The tinygrad engine needs clang to compile for the processor. Install it.")
        backend.select(self.device)
        try:
            _try_out(self.device)
        except Exception as error:  # each back end fails in its own ways
            needs = _NEEDS.get(self.device.partition(":")[0], "its driver")
            raise WorkerError(
                f"tinygrad cannot compute on {self.device}: {_causes(error)}. It needs {needs}."
            ) from None

    @cached_property
    def memory_bytes(self) -> int | None:
        """Raises if it cannot be known, which matters only to a worker that is not told."""
        if self.device in _IN_MAIN_MEMORY:
            return None
        free = {gpu.name: gpu.free_bytes for gpu in find_gpus()}.get(self.device)
        if free is None:
            raise WorkerError(f"The free memory of {self.device} cannot be found out. Give it, as in --memory 8GB.")
        return max(free - _RESERVED_BYTES, 0)

    def measure(self) -> Speeds:
        return benchmark.measure(self.device)

    def load(
        self, spec: ShardSpec, checkpoint: Checkpoint, on_progress: OnProgress, group: Communicator | None
    ) -> "TinygradShard":
        layers = spec.model.architecture.layer_count
        if not 0 <= spec.start < spec.end <= layers:
            raise ValueError(f"A model of {layers} layers has no layers {spec.start} to {spec.end}.")
        try:
            with backend.compiling():
                return TinygradShard(spec, self.device, _load(spec, checkpoint, self.device, on_progress))
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold what was loaded so far
            if isinstance(error, MemoryError):
                raise ModelError(f"{self.device} is out of memory. Lower the worker's --memory. {error}") from None
            raise
        finally:
            backend.give_back(self.device)


@dataclass(frozen=True)
class _Loaded:
    """A single row has programs of its own, which spare it the rest of a tile."""

    table: PageTable
    layers_for_one: Layers
    layers: Layers
    head_for_one: Head | None = None
    head: Head | None = None


class TinygradShard:
    def __init__(self, spec: ShardSpec, device: str, loaded: _Loaded) -> None:
        self._spec = spec
        self._device = device
        self._loaded: _Loaded | None = loaded

    def forward(self, spans: Sequence[Span], inputs: NDArray[Any], logit_rows: Sequence[int]) -> NDArray[np.float32]:
        spec, loaded = self._spec, self._open()
        a = spec.model.architecture
        check_step(spec, spans, inputs, logit_rows if spec.is_last else ())
        loaded.table.extend(spans)
        tokens = [Token(s.start + i, loaded.table.pages[s.handle]) for s in spans for i in range(s.count)]
        layers = loaded.layers_for_one if len(tokens) == 1 else loaded.layers
        hidden = layers(tokens, inputs) if tokens else np.empty((0, a.hidden), np.float32)
        head = loaded.head_for_one if len(logit_rows) == 1 else loaded.head
        if head is None:
            return hidden
        return head(hidden[list(logit_rows)]) if len(logit_rows) else np.empty((0, a.vocabulary), np.float32)

    def fork(self, handle: int, parent: int, length: int) -> None:
        self._open().table.fork(handle, parent, length)

    def truncate(self, handle: int, length: int) -> None:
        self._open().table.truncate(handle, length)

    def free(self, handle: int) -> None:
        self._open().table.free(handle)

    def lengths(self) -> dict[int, int]:
        return dict(self._open().table.lengths)

    def close(self) -> None:
        self._loaded = None
        backend.give_back(self._device)

    def _open(self) -> _Loaded:
        if self._loaded is None:
            raise ValueError("The shard is closed.")
        return self._loaded


def _load(spec: ShardSpec, checkpoint: Checkpoint, device: str, on_progress: OnProgress) -> _Loaded:
    a = spec.model.architecture
    shape = 2, pool_pages(spec), PAGE_TOKENS, a.kv_heads * a.head_dim
    caches = {layer: backend.allocate(device, "float16", *shape) for layer in range(spec.start, spec.end)}
    model = TinygradModel(spec, load_weights(spec, checkpoint, device, on_progress), caches)
    recipes: list[Callable[[], Any]] = [lambda: PageTable(spec, PageCopier(list(caches.values()), device))]
    recipes += [partial(Layers, model, spec, device, rows) for rows in (1, BATCH_ROWS)]
    recipes += [partial(Head, model, spec, device, rows) for rows in (1, TILE_ROWS) if spec.is_last]
    made: list[Any] = []
    for recipe in recipes:
        on_progress(Progress("compiling", len(made), len(recipes)))
        made.append(recipe())
    on_progress(Progress("compiling", len(made), len(recipes)))
    return _Loaded(*made)


@cache
def _try_out(device: str) -> None:
    """A product in float16, which some compilers lack the headers for. Once it has worked, it is not tried again."""
    weights, inputs = np.arange(128).reshape(4, 32) % 7, np.arange(32).reshape(1, 32)
    with backend.compiling():
        matrix, x = backend.allocate(device, "float16", 4, 32), backend.allocate(device, "float32", 1, 32)
        backend.write(matrix, weights)
        backend.write(x, inputs)
        product = backend.read(multiply(x, Matrix("f16", (matrix,))).realize())
    if not np.array_equal(product, inputs @ weights.T):
        raise ArithmeticError("a small product came out wrong")


def _causes(error: BaseException) -> str:
    """tinygrad groups the failures of all the compilers or interfaces that it tried."""
    return "; ".join(map(_causes, error.exceptions)) if isinstance(error, BaseExceptionGroup) else str(error)
