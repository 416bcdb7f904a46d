"""The `cpu` engine: Numba kernels over explicit vectors. docs/cpu-engine.md is its manual."""

from shardctl.shared.errors import InvalidRequestError
from shardctl.worker.engines.base import Device, Engine


def devices() -> list[Device]:
    from shardctl.worker.engines.cpu.simd import target

    return [Device("cpu", "cpu", target.describe())]


def create(device: str, threads: int) -> Engine:
    if device.lower() != "cpu":
        raise InvalidRequestError(f"The cpu engine cannot use the device {device!r}. Leave out --device.")
    from shardctl.worker.engines.cpu.engine import CpuEngine  # the sampler needs only the vocabulary

    return CpuEngine(threads)
