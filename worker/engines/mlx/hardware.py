"""The devices that MLX can use here, and their memory."""

import mlx.core as mx

from shardctl.shared.errors import InvalidRequestError, WorkerError
from shardctl.shared.models.spec import ShardSpec
from shardctl.worker.engines.base import Device
from shardctl.worker.resources import usable_memory

# The driver takes more as it loads kernels, and MLX does not count that.
_CUDA_RESERVED_BYTES = 500_000_000
_REMEDIES = {
    "metal": "MLX needs Apple silicon, macOS 14 or later and an arm64 Python",
    "cuda": "Check the driver with nvidia-smi, and run: pip install 'mlx[cuda]'",
    "cpu": "Run: pip install 'mlx[cpu]'",
}


def find_devices() -> dict[Device, mx.Device]:
    """Best first."""
    found = {}
    for index in range(mx.device_count(mx.gpu)):
        gpu = mx.Device(mx.gpu, index)
        name = "metal" if mx.metal.is_available() else f"cuda:{index}"
        description = str(mx.device_info(gpu).get("device_name", "a GPU"))
        found[Device("mlx", name, description, is_accelerator=True)] = gpu
    found[Device("mlx", "cpu", "the processor, many times slower than the cpu engine")] = mx.Device(mx.cpu)
    return found


class MlxDevice:
    """A device that has passed a self-test, with MLX's memory limits for it.

    MLX's settings are the process's, so a process uses only one.
    """

    def __init__(self, name: str) -> None:
        devices = {device.name: handle for device, handle in find_devices().items()}
        self.name = "cuda:0" if name.lower() == "cuda" else name.lower()
        if self.name not in devices:
            raise InvalidRequestError(f"The mlx engine has no device {name!r} here. Choose {', '.join(devices)}.")
        self._device = devices[self.name]
        self._held: list[ShardSpec] = []  # the shards on it
        self._wired_before = 0  # Metal's limit of wired memory before the first of them
        self._self_test()

    @property
    def is_processor(self) -> bool:
        return self.name == "cpu"

    def memory_bytes(self) -> int | None:
        if self.is_processor:
            return None
        if self.name == "metal":  # it shares the machine's memory, and may keep only so much of it resident
            return min(self._working_set(), usable_memory())
        return max(int(mx.device_info(self._device)["free_memory"]) - _CUDA_RESERVED_BYTES, 0)

    def select(self) -> None:
        """Call on the thread that is going to compute."""
        mx.set_default_device(self._device)
        if self.is_processor:  # there, fusing operations runs a C++ compiler, which few machines have
            mx.disable_compile()

    def hold(self, spec: ShardSpec) -> None:
        """While there is a shard, macOS must not page it out between two steps."""
        if self.name == "metal" and not self._held:
            self._wired_before = mx.set_wired_limit(self._working_set())
        self._held.append(spec)
        self._limit_spare_buffers()

    def release(self, spec: ShardSpec) -> None:
        mx.synchronize()  # the wired limit must not change under a running kernel
        self._held.remove(spec)
        self._limit_spare_buffers()
        mx.clear_cache()
        if self.name == "metal" and not self._held:
            mx.set_wired_limit(self._wired_before)

    def _limit_spare_buffers(self) -> None:
        """Left alone, MLX keeps every freed buffer for reuse until the device is full."""
        mx.set_cache_limit(sum(spec.scratch_bytes for spec in self._held))

    def _working_set(self) -> int:
        return int(mx.device_info(self._device)["max_recommended_working_set_size"])

    def _self_test(self) -> None:
        try:
            self.select()
            square = mx.arange(4, dtype=mx.float32).reshape(2, 2)
            total = (square @ square).sum().item()
            if total != 22:
                raise RuntimeError(f"a test product gave {total} instead of 22")
        except (RuntimeError, ValueError) as error:
            remedy = _REMEDIES[self.name.partition(":")[0]]
            raise WorkerError(f"MLX cannot compute on {self.name}: {error}. {remedy}, or use --engine cpu.") from None
