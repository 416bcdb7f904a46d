"""tinygrad's devices and compiler. Every setting of tinygrad's that the engine changes is changed here."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache

from tinygrad import Device, helpers
from tinygrad.runtime.support import compiler_cuda

from shardctl.shared.errors import InvalidRequestError
from shardctl.shared.paths import cache_folder
from shardctl.worker.engines.tinygrad.nvidia import compiler

_BACK_ENDS = ("CUDA", "AMD", "METAL", "NV", "HIP", "CL", "QCOM", "WEBGPU", "CPU")
# Left to choose, AMD and NV go on to interfaces that unbind the GPU's kernel driver and take its place.
# And without NVRTC, NVIDIA's two go on to a renderer that cannot write the kernels.
_TARGETS = {"AMD": "KFD+AMD", "NV": "NVK+NV:CUDA", "CUDA": "CUDA:CUDA"}
# tinygrad ignores their numbers, so that a second would be the first again.
_UNNUMBERED = ("METAL", "QCOM", "WEBGPU", "CPU")


def full_name(device: str) -> str:
    """As `devices()` would spell it."""
    match = re.fullmatch(r"([A-Z]+)(?::([0-9]+))?", device.upper())
    back_end = match[1] if match else ""
    number = int(match[2] or 0) if match else 0
    if back_end not in _BACK_ENDS or (number and back_end in _UNNUMBERED):
        raise InvalidRequestError(
            f"The tinygrad engine has no device {device!r}. `shardctl doctor` lists those that it found; "
            f"a name is one of {', '.join(_BACK_ENDS)}, with a GPU's number as in CUDA:1."
        )
    return back_end if back_end in _UNNUMBERED else f"{back_end}:{number}"


def select(device: str) -> None:
    """Must come before any other use of tinygrad, which otherwise tries every back end in turn."""
    back_end = device.partition(":")[0]
    helpers.DEV.value = ";".join([_TARGETS.get(back_end, back_end), *_TARGETS.values()])
    compiler_cuda.NVRTCCompiler = compiler.NvrtcCompiler
    os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # as nvidia-smi counts, and not fastest first
    if back_end == "CUDA":
        _quieten_destructors()


@cache
def _quieten_destructors() -> None:
    """They raise after a kernel failed to load or the card is lost, which would print tracebacks beside the message."""
    from tinygrad.runtime.graph.cuda import CUDAGraph
    from tinygrad.runtime.ops_cuda import CUDAProgram

    for kind in (CUDAProgram, CUDAGraph):

        def destroy(instance: object, release: Callable[[object], None] = kind.__del__) -> None:
            with suppress(AttributeError, RuntimeError, TypeError):
                release(instance)

        kind.__del__ = destroy


@contextmanager
def compiling() -> Iterator[None]:
    """Around all that may compile, because the connection to tinygrad's cache works only on the thread that made it."""
    helpers.CACHEDB = str(cache_folder() / "tinygrad" / "kernels.db")
    try:
        yield
    finally:
        if helpers._db_connection is not None:
            helpers._db_connection.close()
        helpers._db_connection = None
        helpers._db_tables.clear()


def wait_for(device: str) -> None:
    """Until it has done all that it was given."""
    Device[device].synchronize()


def empty_cache(device: str) -> None:
    """Return to the driver what is no longer referred to, which tinygrad would keep for reuse."""
    wait_for(device)
    Device[device].allocator.free_cache()
