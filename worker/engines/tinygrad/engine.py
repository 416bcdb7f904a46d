"""The engine, as a worker sees it."""

import shutil
import traceback
from contextlib import suppress
from functools import cache, cached_property

import numpy as np
from msgspec.structs import replace

from shardctl.shared.checkpoint.encodings.mlx_affine import Affine
from shardctl.shared.errors import ModelError, WorkerError
from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.models.support import Limits
from shardctl.shared.protocol.progress import OnProgress
from shardctl.shared.protocol.speeds import Speeds
from shardctl.worker.core.communicator import Communicator
from shardctl.worker.engines.common.checks import check_layers
from shardctl.worker.engines.tinygrad import SUPPORT, backend, benchmark, faults
from shardctl.worker.engines.tinygrad.formats import quantise
from shardctl.worker.engines.tinygrad.gpus import find_gpus
from shardctl.worker.engines.tinygrad.kernels.matrices import DeviceLinear, multiply, upload_matrix
from shardctl.worker.engines.tinygrad.language import FLOAT, features_of
from shardctl.worker.engines.tinygrad.memory import read, upload
from shardctl.worker.engines.tinygrad.shard import TinygradShard, load_shard
from shardctl.worker.weights.checkpoint import Checkpoint

_RESERVED_BYTES = 500_000_000  # for kernels, graphs, the sampler, and a desktop on the same card
_USABLE_SHARE = 0.98  # of the rest, since the driver rounds each matrix up to 2 MiB
_IN_MAIN_MEMORY = ("CPU", "METAL", "QCOM")


class TinygradEngine:
    """The engine for GPUs: kernels of our own, which tinygrad compiles for the device."""

    name = "tinygrad"
    has_unencrypted_ranks = False
    numerics = 4

    def __init__(self, device: str) -> None:
        self.device = backend.full_name(device)
        if self.device == "CPU" and not shutil.which("clang"):
            raise WorkerError("The tinygrad engine needs clang to compile for the processor. Install it.")
        # A processor gains nothing from long steps, and streams would wait for them.
        self.support = replace(SUPPORT, limits=Limits()) if self.device == "CPU" else SUPPORT
        backend.select(self.device)
        try:
            _self_test(self.device)
        except Exception as error:  # each back end fails in its own ways
            raise faults.at_start(self.device, error) from None
        _check_room(self.device)

    @cached_property
    def memory_bytes(self) -> int | None:
        """Raises if it cannot be known, which matters only to a worker that is not told."""
        if self.device in _IN_MAIN_MEMORY:
            return None
        free = _free_bytes(self.device)
        if free is None:
            raise WorkerError(f"The free memory of {self.device} is unknown. State it, as in --memory 8GB.")
        return max(int((free - _RESERVED_BYTES) * _USABLE_SHARE), 0)

    def measure(self) -> Speeds:
        try:
            return benchmark.measure(self.device)
        except (MemoryError, RuntimeError) as error:
            self.check_device()
            raise faults.at_start(self.device, error) from None

    def check_device(self) -> None:
        faults.check_not_lost(self.device)

    def load(
        self, spec: ShardSpec, checkpoint: Checkpoint, on_progress: OnProgress, communicator: Communicator | None
    ) -> TinygradShard:
        check_layers(spec)
        try:
            with backend.compiling():
                return load_shard(spec, checkpoint, self.device, on_progress)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold what was loaded so far
            self.check_device()  # on a lost device, memory seems to run out
            if faults.is_out_of_memory(error):
                error.__traceback__ = None  # even cleared frames keep their functions' closures
                remedy = "Close other programs on it, or lower the worker's --memory."
                raise ModelError(f"{self.device} is out of memory ({error}). {remedy}") from None
            raise
        finally:
            with suppress(RuntimeError):  # a lost device has been reported, or will be at the first step
                backend.empty_cache(self.device)


@cache
def _self_test(device: str) -> None:
    """Small products, which take the device's integer dot products and tensor cores if it has them. It runs once."""
    random = np.random.default_rng(0)
    format = Affine(4, 64, "f16")
    weights = quantise(random.standard_normal((16, 64), np.float32), format)
    with backend.compiling():
        linear = DeviceLinear(upload_matrix(device, format, 64, weights))
        for rows in (1, 16) if features_of(device).has_tensor_cores else (1,):
            inputs = random.standard_normal((rows, 64), np.float32)
            product = read(multiply(upload(device, FLOAT, inputs), linear))
            # Products are about 8 in size, and rounding the inputs to bytes moves them by about 0.05.
            if not np.allclose(product, inputs @ weights.floats(format.bits).T, rtol=0, atol=0.3):
                raise ArithmeticError("a test product gave the wrong result")


@cache
def _check_room(device: str) -> None:
    """Only before the first work, since what fills the device later may be this process's own."""
    free = _free_bytes(device) if device.startswith("CUDA") else None  # others may borrow main memory
    if free is not None and free <= _RESERVED_BYTES:
        raise faults.full(device)


def _free_bytes(device: str) -> int | None:
    return next((gpu.free_bytes for gpu in find_gpus() if gpu.name == device), None)
