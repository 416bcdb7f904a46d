"""Compiles the engine's kernels with NVIDIA's real compiler, which needs no card."""

import os
import re

import pytest

from shardctl import WorkerError
from shardctl.worker.engines.tinygrad.nvidia import nvrtc

# The RTX 20 and 40 series, the H100, and the RTX 50 series.
CAPABILITIES = (75, 89, 90, 120)


def need_nvrtc():
    """Skip with the reason if it is not installed. CI sets the variable, so that it skips none."""
    try:
        return nvrtc.load()
    except WorkerError as error:
        (pytest.fail if os.environ.get("SHARDCTL_TEST_EVERYTHING") else pytest.skip)(str(error))


def sources_of(program):
    """The CUDA C of a program that was recorded on the simulated card, each kernel once."""
    return list(dict.fromkeys(launch.kernel.src[2].arg for launch in program.launches))


def kernel_name(source):
    return re.search(r"__launch_bounds__\(.*?\) (\w+)\(", source)[1]


def assert_compiles(sources, capabilities=CAPABILITIES):
    """Down to machine code, since only the assembler checks inline PTX."""
    compiler = need_nvrtc()
    for source in sources:
        for capability in capabilities:
            binary = compiler.compile(source, capability)
            assert binary.startswith(b"\x7fELF")
            assert f".text.{kernel_name(source)}\0".encode() in binary
