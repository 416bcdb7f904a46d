"""From tinygrad's failures, which are plain exceptions, to errors that name the cause and the remedy."""

import re

from shardctl.shared.errors import ShardctlError, WorkerError
from shardctl.worker.engines.tinygrad import backend
from shardctl.worker.engines.tinygrad.nvidia import driver

_NEEDS = {
    "CPU": "clang",
    "AMD": "the amdgpu driver, access to /dev/kfd (the `render` group), and ROCm's comgr or LLVM",
    "CL": "an OpenCL driver",
}
_CUDA_OUT_OF_MEMORY = re.compile(r"(CUDA Error|status code) 2\b")


def is_out_of_memory(error: BaseException) -> bool:
    """tinygrad raises MemoryError only for a buffer, and not for a context, a kernel or a graph."""
    return isinstance(error, MemoryError) or bool(_CUDA_OUT_OF_MEMORY.search(str(error)))


def full(device: str) -> WorkerError:
    return WorkerError(f"{device} is out of memory before any model is on it. Close the programs that fill it.")


def at_start(device: str, error: Exception) -> ShardctlError:
    """Why the device failed at its first work."""
    causes = _causes(error)
    if known := next((cause for cause in causes if isinstance(cause, ShardctlError)), None):
        return known
    if any(map(is_out_of_memory, causes)):
        return full(device)
    back_end = device.partition(":")[0]
    if back_end == "CUDA" and (problem := driver.find_problem()):
        return WorkerError(problem)
    needs = _NEEDS.get(back_end, "a working driver")
    return WorkerError(f"tinygrad cannot compute on {device}: {'; '.join(map(str, causes))}. It needs {needs}.")


def check_not_lost(device: str) -> None:
    """After a fault in a kernel, or the loss of the card, a driver fails every call that this process makes."""
    try:
        backend.wait_for(device)
    except RuntimeError as error:
        raise WorkerError(
            f"{device} has stopped working: {error}. Start the worker again; `shardctl doctor` tries the device."
        ) from None


def _causes(error: BaseException) -> list[BaseException]:
    """tinygrad groups the failures of all the compilers or interfaces that it tried."""
    if isinstance(error, BaseExceptionGroup):
        return [cause for each in error.exceptions for cause in _causes(each)]
    return [error]
