"""Compiles the engine's CUDA C for the processor."""

import ctypes
import os
import platform
import re
import subprocess
import tempfile
import zlib
from functools import cache
from pathlib import Path

from tinygrad.device import CompileError, Compiler

from shardctl.worker.engines.tinygrad.language.compiler import INTRINSICS

_HERE = Path(__file__).parent
_HEADER = (_HERE / "kernel.h").read_text()
_NATIVE = "-mcpu=native" if platform.machine() in ("aarch64", "arm64") else "-march=native"


class ProcessorCompiler(Compiler):
    """In the place of NVRTC. Its binary is a shared library."""

    def __init__(self, *_, **__):
        super().__init__(f"simulated_gpu_{zlib.crc32(_HEADER.encode())}")

    def compile(self, source):
        name, parameters = re.search(r"__launch_bounds__\(\d+\) (\w+)\((.*)\)", source).groups()
        arguments = ", ".join(f"(uint*)given[{slot}]" for slot in range(parameters.count(",") + 1))
        entry = f'\nextern "C" void entry(void** given) {{ {name}({arguments}); }}'
        return _library(_HEADER + source.removeprefix(INTRINSICS).replace("#pragma unroll", "//") + entry)


def load(binary, mode=ctypes.RTLD_LOCAL):
    with tempfile.NamedTemporaryFile(suffix=f"-{zlib.crc32(binary)}.so") as file:
        Path(file.name).write_bytes(binary)
        return ctypes.CDLL(file.name, mode)


@cache
def threads():
    """The library that launches kernels, and that they call."""
    return load(_library((_HERE / "threads.cpp").read_text()), os.RTLD_GLOBAL)


def _library(source):
    options = "-x", "c++", "-O1", _NATIVE, "-w", "-fPIC", "-shared", "-nostdlib", "-fno-exceptions", "-fwrapv"
    with tempfile.NamedTemporaryFile() as file:
        command = "clang", *options, "-fno-stack-protector", "-", "-o", file.name
        result = subprocess.run(command, input=source, text=True, capture_output=True)
        if result.returncode:
            raise CompileError(result.stderr)
        return Path(file.name).read_bytes()
