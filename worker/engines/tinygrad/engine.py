"""The engine, as a worker sees it."""

import shutil
import traceback
from functools import cache, cached_property

import numpy as np

from shardctl.shared.errors import ModelError, WorkerError
from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.protocol.progress import OnProgress
from shardctl.shared.protocol.speeds import Speeds
from shardctl.worker.core.communicator import Communicator
from shardctl.worker.engines.common.checks import check_layers
from shardctl.worker.engines.tinygrad import SUPPORT, backend, benchmark
from shardctl.worker.engines.tinygrad.gpus import find_gpus
from shardctl.worker.engines.tinygrad.kernels.matrices import Linear, multiply, upload_matrix
from shardctl.worker.engines.tinygrad.language import FLOAT
from shardctl.worker.engines.tinygrad.memory import read, upload
from shardctl.worker.engines.tinygrad.shard import TinygradShard, load_shard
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
    """The engine for GPUs: kernels of our own, which tinygrad compiles for the device."""

    name = "tinygrad"
    support = SUPPORT
    has_unencrypted_ranks = False
    numerics = 4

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
    ) -> TinygradShard:
        check_layers(spec)
        try:
            with backend.compiling():
                return load_shard(spec, checkpoint, self.device, on_progress)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold what was loaded so far
            if isinstance(error, MemoryError):
                raise ModelError(f"{self.device} is out of memory. Lower the worker's --memory. {error}") from None
            raise
        finally:
            backend.empty_cache(self.device)


@cache
def _self_test(device: str) -> None:
    """A small product. Once it has worked, it is not tried again."""
    weights = np.arange(256).reshape(4, 64) % 7
    inputs = np.arange(64).reshape(1, 64)
    with backend.compiling():
        matrix = upload_matrix(device, "f16", 64, [weights])
        product = read(multiply(upload(device, FLOAT, inputs), Linear(matrix)))
    if not np.array_equal(product, inputs @ weights.T):
        raise ArithmeticError("a test product gave the wrong result")


def _causes(error: BaseException) -> str:
    """tinygrad groups the failures of all the compilers or interfaces that it tried."""
    return "; ".join(map(_causes, error.exceptions)) if isinstance(error, BaseExceptionGroup) else str(error)
