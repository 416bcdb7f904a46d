"""The engine and its shards, as a worker sees them."""

import itertools
import shutil
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.errors import ModelError, WorkerError
from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.protocol.progress import OnProgress, Progress
from shardctl.shared.protocol.speeds import Speeds
from shardctl.shared.protocol.steps import Span
from shardctl.worker.core.communicator import Communicator
from shardctl.worker.engines.common.checks import check_layers
from shardctl.worker.engines.common.pictures import NO_PICTURES, PictureInputs
from shardctl.worker.engines.common.shard import BaseShard, Tokens, output_width
from shardctl.worker.engines.tinygrad import SUPPORT, backend, benchmark
from shardctl.worker.engines.tinygrad.batch import BATCH_ROWS, rows_of_step
from shardctl.worker.engines.tinygrad.gpus import find_gpus
from shardctl.worker.engines.tinygrad.kernels.matrices import TILE_ROWS, DeviceMatrix, multiply
from shardctl.worker.engines.tinygrad.kv_cache import DeviceCache
from shardctl.worker.engines.tinygrad.model import TinygradModel
from shardctl.worker.engines.tinygrad.programs import HeadProgram, LayersProgram
from shardctl.worker.engines.tinygrad.weights import load_weights
from shardctl.worker.weights.checkpoint import Checkpoint

_Program = TypeVar("_Program")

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
    """The engine for GPUs: kernels of our own, which tinygrad compiles for the device."""

    name = "tinygrad"
    support = SUPPORT
    has_unencrypted_ranks = False
    numerics = 2

    def __init__(self, device: str) -> None:
        self.device = backend.full_name(device)
        if self.device == "CPU" and not shutil.which("clang"):
            raise WorkerError("The tinygrad engine needs clang to compile for the processor. Install it.")
        backend.select(self.device)
        try:
            _self_test(self.device)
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
            raise WorkerError(f"The free memory of {self.device} is unknown. State it, as in --memory 8GB.")
        return max(free - _RESERVED_BYTES, 0)

    def measure(self) -> Speeds:
        return benchmark.measure(self.device)

    def load(
        self, spec: ShardSpec, checkpoint: Checkpoint, on_progress: OnProgress, communicator: Communicator | None
    ) -> "TinygradShard":
        check_layers(spec)
        try:
            with backend.compiling():
                return TinygradShard(spec, self.device, _load(spec, checkpoint, self.device, on_progress))
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold what was loaded so far
            if isinstance(error, MemoryError):
                raise ModelError(f"{self.device} is out of memory. Lower the worker's --memory. {error}") from None
            raise
        finally:
            backend.empty_cache(self.device)


@dataclass(frozen=True)
class _Loaded:
    """A shard's cache and its programs. A single row has programs of its own, which spare it the rest of a tile."""

    cache: DeviceCache
    layers_for_one: LayersProgram
    layers: LayersProgram
    head_for_one: HeadProgram | None  # only the last stage has a head
    head: HeadProgram | None


class TinygradShard(BaseShard[_Loaded]):
    """A shard whose step replays a few recorded programs on the device."""

    def __init__(self, spec: ShardSpec, device: str, loaded: _Loaded) -> None:
        super().__init__(spec, loaded)
        self._device = device

    def _compute(
        self,
        loaded: _Loaded,
        spans: Sequence[Span],
        inputs: NDArray[Any],
        logit_rows: Sequence[int],
        tokens: Tokens | None,
        pictures: PictureInputs = NO_PICTURES,
    ) -> NDArray[np.float32]:
        nothing = np.empty((0, output_width(self.spec)), np.float32)
        rows = rows_of_step(self.spec, spans, tokens, pictures)
        if not rows:
            return nothing
        layers = loaded.layers_for_one if len(rows) == 1 else loaded.layers
        hidden = layers(rows, None if self.spec.is_first else inputs)
        head = loaded.head_for_one if len(logit_rows) == 1 else loaded.head
        if head is None:
            return hidden
        if len(logit_rows) == 0:
            return nothing
        return head(hidden[list(logit_rows)])

    def _release(self) -> None:
        backend.empty_cache(self._device)


def _load(spec: ShardSpec, checkpoint: Checkpoint, device: str, on_progress: OnProgress) -> _Loaded:
    weights = load_weights(spec, checkpoint, device, on_progress)
    total = 5 if spec.is_last else 3  # the cache's copies, and the programs below
    done = itertools.count(1)

    def compiled(program: _Program) -> _Program:
        on_progress(Progress("compiling", next(done), total))
        return program

    on_progress(Progress("compiling", 0, total))
    model = TinygradModel(spec, weights, compiled(DeviceCache(spec, device)))
    return _Loaded(
        cache=model.cache,
        layers_for_one=compiled(LayersProgram(model, spec, device, rows=1)),
        layers=compiled(LayersProgram(model, spec, device, BATCH_ROWS)),
        head_for_one=compiled(HeadProgram(model, spec, device, rows=1)) if spec.is_last else None,
        head=compiled(HeadProgram(model, spec, device, TILE_ROWS)) if spec.is_last else None,
    )


@cache
def _self_test(device: str) -> None:
    """A product in float16, which some compilers lack the headers for. Once it has worked, it is not tried again."""
    weights = np.arange(128).reshape(4, 32) % 7
    inputs = np.arange(32).reshape(1, 32)
    with backend.compiling():
        matrix = backend.allocate(device, "float16", 4, 32)
        x = backend.allocate(device, "float32", 1, 32)
        backend.write(matrix, weights)
        backend.write(x, inputs)
        product = backend.read(multiply(x, DeviceMatrix("f16", (matrix,))))
    if not np.array_equal(product, inputs @ weights.T):
        raise ArithmeticError("a test product gave the wrong result")


def _causes(error: BaseException) -> str:
    """tinygrad groups the failures of all the compilers or interfaces that it tried."""
    return "; ".join(map(_causes, error.exceptions)) if isinstance(error, BaseExceptionGroup) else str(error)
