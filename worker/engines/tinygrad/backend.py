"""tinygrad's devices, memory and compiler. Every setting of tinygrad's that the engine changes is changed here."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tinygrad import Context, Device, Tensor, TinyJit, UOp, helpers
from tinygrad.device import Buffer
from tinygrad.engine.realize import capturing, compile_linear, link_linear, run_linear
from tinygrad.uop.ops import Ops

from shardctl.shared.errors import InvalidRequestError
from shardctl.shared.paths import cache_folder

_BACK_ENDS = ("CUDA", "AMD", "METAL", "NV", "HIP", "CL", "QCOM", "WEBGPU", "CPU")
# Left to choose, these back ends go on to interfaces that unbind the GPU's kernel driver and take its place.
_THROUGH_THE_DRIVER = {"AMD": "KFD+AMD", "NV": "NVK+NV"}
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
    helpers.DEV.value = ";".join([_THROUGH_THE_DRIVER.get(back_end, back_end), *_THROUGH_THE_DRIVER.values()])
    os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # as nvidia-smi counts, and not fastest first


@contextmanager
def compiling() -> Iterator[None]:
    """Around all that may compile, because the connection to tinygrad's cache works only on the thread that made it."""
    helpers.CACHEDB = str(cache_folder() / "tinygrad" / "kernels.db")
    try:
        # A pool of compiling processes would outlive the load, in memory that nobody has budgeted.
        with Context(PARALLEL=0, NUM_CPU_THREADS=1, JIT=1):
            yield
    finally:
        if helpers._db_connection is not None:
            helpers._db_connection.close()
        helpers._db_connection = None
        helpers._db_tables.clear()


class JitProgram:
    """The kernels that `function` launches, compiled and recorded once, to be replayed with other `counts`.

    It runs once when it is made.
    """

    def __init__(self, function: Callable[[], Any], *counts: UOp) -> None:
        self._jit = TinyJit(lambda *_: function())
        # TinyJit's first, unrecorded call is for functions that make their state as they run. These have none.
        self._jit.cnt = 1
        self(*counts)

    def __call__(self, *counts: UOp) -> Tensor:
        """The result is overwritten by the next call."""
        return self._jit(*counts)


class TemporaryProgram:
    """The kernels that `function` launches, listed for a few runs within one step. They must be compiled already.

    Unlike a `JitProgram` it is quick to make, since it plans no memory and builds no graph. Making it runs nothing.
    """

    def __init__(self, function: Callable[[], Any]) -> None:
        self._calls: list[UOp] = []
        capturing.append(self)
        try:
            self._result = function()
        finally:
            capturing.clear()
        self._linear = link_linear(compile_linear(UOp(Ops.LINEAR, src=tuple(self._calls))))

    def add_linear(self, calls: UOp, _: dict[str, int]) -> None:
        self._calls += calls.src

    def __call__(self, *counts: UOp) -> Tensor:
        """The result is overwritten by the next call."""
        values = {variable.expr: value for variable, value in (count.unbind() for count in counts)}
        run_linear(self._linear, values, jit=True)
        return self._result


def enqueue(program: UOp, tensors: Sequence[Tensor]) -> None:
    """Run a compiled kernel on these tensors, or add it to the program that is being made.

    This passes by tinygrad's scheduler, which would take most of a load's time to find the order that we give.
    """
    calls = UOp(Ops.LINEAR, src=(program.call(*(tensor.uop.base for tensor in tensors)),))
    if capturing:
        capturing[0].add_linear(calls, {})
    else:
        run_linear(calls)


def allocate(device: str, dtype: str, *shape: int) -> Tensor:
    tensor = Tensor.empty(*shape, dtype=dtype, device=device)
    _buffer(tensor).ensure_allocated()
    return tensor


def write(tensor: Tensor, values: NDArray[Any]) -> None:
    """Set its first rows, and clear the others."""
    padded = np.zeros(tensor.shape, tensor.dtype.fmt)
    padded[: len(values)] = values
    _copy(_buffer(tensor), padded)


def write_at(tensor: Tensor, row: int, values: NDArray[Any]) -> None:
    """Set some rows, and wait until the host's copy is no longer needed. For a part of a tensor, see `has_views`."""
    buffer = _buffer(tensor)
    if values.nbytes < buffer.nbytes:
        buffer = buffer.view(values.size, buffer.dtype, row * buffer.nbytes // tensor.shape[0]).ensure_allocated()
    _copy(buffer, values)
    Device[tensor.device].synchronize()


def has_views(device: str) -> bool:
    """Whether a part of a buffer can be written by itself on that device."""
    return not device.startswith(("CL", "WEBGPU"))


def read(tensor: Tensor) -> NDArray[Any]:
    values: NDArray[Any] = _buffer(tensor).numpy()
    return values.reshape(tensor.shape)


def empty_cache(device: str) -> None:
    """Return to the driver what is no longer referred to, which tinygrad would keep for reuse."""
    Device[device].synchronize()
    Device[device].allocator.free_cache()


def _buffer(tensor: Tensor) -> Buffer:
    return tensor.uop.base.buffer


def _copy(buffer: Buffer, values: NDArray[Any]) -> None:
    content = np.require(values, requirements=("C", "W")).reshape(-1).view(np.uint8).data
    buffer.copy_from(Buffer("PYTHON", buffer.size, buffer.dtype, opaque=content))
