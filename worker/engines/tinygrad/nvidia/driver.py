"""What may be wrong with NVIDIA's driver, once a card has failed to compute."""

import ctypes

from tinygrad.runtime.autogen import cuda

from shardctl.worker.engines.tinygrad.nvidia import nvrtc

_FIRST_RELEASES = {11: 452, 12: 528, 13: 580}  # of the driver, for each major version of CUDA, on Linux and Windows


def find_problem() -> str | None:
    version = ctypes.c_int()
    try:
        cuda.cuDriverGetVersion(ctypes.byref(version))
    except AttributeError:  # how tinygrad says that it has no library
        return (
            "The CUDA library of NVIDIA's driver is missing. Install the driver with that library (libcuda), "
            "or start the container with --gpus all."
        )
    major, minor = version.value // 1000, version.value % 1000 // 10
    needed, _ = nvrtc.load().version
    if not 0 < major < needed:
        return None
    release = f"release {_FIRST_RELEASES[needed]} or later" if needed in _FIRST_RELEASES else "the latest release"
    return f"NVIDIA's driver is too old: it has CUDA {major}.{minor}, and the kernels need {needed}. Install {release}."
