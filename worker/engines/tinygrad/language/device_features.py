"""What a device can do, which decides how kernels are arranged for it."""

from dataclasses import dataclass
from functools import cache

from tinygrad import Device
from tinygrad.renderer.cstyle import CUDARenderer
from tinygrad.runtime.ops_python import PythonRenderer

# NVIDIA's compute capabilities, as in sm_61.
_FIRST_WITH_INTEGER_DOT = 61
_FIRST_WITH_TENSOR_CORES = 75


@dataclass(frozen=True)
class Features:
    """What kernels may use on one device."""

    has_threads: bool  # in groups; a processor has none
    has_intrinsics: bool  # it compiles CUDA C, and so `intrinsics.cuh`
    has_integer_dot: bool
    has_tensor_cores: bool
    is_emulated: bool  # tinygrad's PYTHON device, which runs a group's threads in step


@cache
def features_of(device: str) -> Features:
    renderer = Device[device].renderer
    is_cuda = isinstance(renderer, CUDARenderer)
    is_emulated = isinstance(renderer, PythonRenderer)
    is_nvidia = (is_cuda or is_emulated) and renderer.target.arch.startswith("sm_")
    capability = int(renderer.target.arch.removeprefix("sm_")) if is_nvidia else 0
    return Features(
        has_threads=renderer.has_local,
        has_intrinsics=is_cuda,
        has_integer_dot=capability >= _FIRST_WITH_INTEGER_DOT,
        has_tensor_cores=capability >= _FIRST_WITH_TENSOR_CORES,
        is_emulated=is_emulated,
    )
