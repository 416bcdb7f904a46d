"""NVRTC, the library with which NVIDIA compiles CUDA C. It needs no card and no driver, and the kernels no header."""

import ctypes
import ctypes.util
import importlib.util
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from shardctl.shared.errors import WorkerError

INSTALL = "In shardctl's folder, run: pip install '.[cuda]'"

_NAMES = ("libnvrtc.so.*", "nvrtc64_*_0.dll")
_BUILTINS = ("libnvrtc-builtins.so.*", "nvrtc-builtins64_*.dll")
_TOOLKITS = ("/usr/local/cuda", "/opt/cuda")
_LIBRARY_FOLDERS = ("lib", "lib64", "bin", "bin/x64")
_FIRST_WITH_MINIMAL = (12, 4)


class Nvrtc:
    """One copy of the library. Capabilities are numbers, as 86 for sm_86."""

    def __init__(self, path: str) -> None:
        if Path(path).is_absolute():
            # It opens its builtins by name, which finds them beside it only if they are loaded already.
            for builtins in _matching(Path(path).parent, _BUILTINS):
                ctypes.CDLL(str(builtins))
        self._library = ctypes.CDLL(path)
        self._library.nvrtcGetErrorString.restype = ctypes.c_char_p
        major, minor, count = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        self._call("nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
        self.version = major.value, minor.value
        self._call("nvrtcGetNumSupportedArchs", ctypes.byref(count))
        capabilities = (ctypes.c_int * count.value)()
        self._call("nvrtcGetSupportedArchs", capabilities)
        self.capabilities: list[int] = sorted(capabilities)

    def compile(self, source: str, capability: int) -> bytes:
        """Machine code, which any driver of NVRTC's major version loads. PTX would need a driver as recent as NVRTC.

        A card that NVRTC does not know gets PTX all the same, since its driver is the more recent of the two.
        """
        known = max(each for each in self.capabilities if each <= capability)
        architecture, output = ("sm", "CUBIN") if known == capability else ("compute", "PTX")
        options = [f"--gpu-architecture={architecture}_{known}".encode()]
        if self.version >= _FIRST_WITH_MINIMAL:
            options.append(b"--minimal")  # compiles sooner, without the texture and runtime functions
        program = ctypes.c_void_p()
        self._call("nvrtcCreateProgram", ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
        try:
            if self._library.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options)):
                log = self._output(program, "ProgramLog").decode(errors="replace").strip("\0\n")
                raise WorkerError(f"NVRTC cannot compile a kernel for sm_{capability}: {log}")
            return self._output(program, output)
        finally:
            self._call("nvrtcDestroyProgram", ctypes.byref(program))

    def _output(self, program: ctypes.c_void_p, kind: str) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"nvrtcGet{kind}Size", program, ctypes.byref(size))
        content = ctypes.create_string_buffer(size.value)
        self._call(f"nvrtcGet{kind}", program, content)
        return content.raw

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, function)(*arguments):
            raise WorkerError(f"{function} failed: {self._library.nvrtcGetErrorString(status).decode()}.")


@cache
def load() -> Nvrtc:
    path = next(candidates(), None)
    if path is None:
        raise WorkerError(f"NVRTC, which compiles the kernels for NVIDIA's cards, is not installed. {INSTALL}")
    try:
        return Nvrtc(path)
    except (OSError, AttributeError) as error:  # the second, if it is too old to have a function
        raise WorkerError(f"NVRTC cannot be loaded from {path}: {error}. {INSTALL}") from None


def candidates() -> Iterator[str]:
    """The file that `NVRTC_PATH` names, then the one of NVIDIA's wheel, a toolkit's, and the system's."""
    if chosen := os.environ.get("NVRTC_PATH"):
        yield chosen
    toolkits = [os.environ.get("CUDA_PATH"), os.environ.get("CUDA_HOME"), *_TOOLKITS]
    for root in [*_wheel_folders(), *map(Path, filter(None, toolkits))]:
        for folder in _LIBRARY_FOLDERS:
            yield from map(str, _matching(root / folder, _NAMES))
    if name := ctypes.util.find_library("nvrtc"):
        yield name


def _wheel_folders() -> list[Path]:
    namespace = importlib.util.find_spec("nvidia")  # which all of NVIDIA's wheels share
    folders = namespace.submodule_search_locations if namespace else None
    return [Path(folder) / "cuda_nvrtc" for folder in folders or ()]


def _matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return [path.absolute() for pattern in patterns for path in sorted(folder.glob(pattern))]
