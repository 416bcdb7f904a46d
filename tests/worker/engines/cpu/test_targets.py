"""One hash on every instruction set that this machine can execute; the right instructions for those that it cannot."""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest

from shardctl.worker.engines.cpu.simd.target import FEATURES
from tests.exhaustive import exhaustive, matrix
from tests.ggml import QUICK_TYPES
from tests.processes import share_kernels
from tests.worker.engines.cpu.on_target import block_digest, digest, misrounded_halves

# Changing any of these means raising CpuEngine.numerics.
DIGESTS = {
    "f32": "3ca726e403cd5024",
    "f16": "a22bf5992723bc8f",
    "bf16": "3ca726e403cd5024",
    "q8": "5b6c8308242d4f22",
    "q4": "33d29ecce87a09f7",
}
BLOCK_DIGESTS = {
    "Q4_0": "d7da111a4e51d1df",
    "Q5_0": "9a604d02fb3da88a",
    "Q8_0": "70b08f0ce4dafaa0",
    "Q4_K": "1d463eed48214a8a",
    "Q5_K": "1afa1e52a479111e",
    "Q6_K": "bf27cfc425be3ab9",
    "IQ4_NL": "7397ef4648f33ef4",
    "IQ4_XS": "5174cef40e1c9f30",
    "MXFP4": "84dfa046a3fc0ed0",
}

AVX2 = "+avx,+avx2,+fma,+f16c"
AVX512 = f"{AVX2},+avx512f,+avx512bw,+avx512dq,+avx512vl"
# The machine, its features, and what its matrix products must and must not hold.
TARGETS = {
    "portable": ("x86_64", "", ["pmaddwd"], "ymm"),
    "avx2": ("x86_64", AVX2, ["vpmaddubsw.*ymm", "vfmadd.*ymm", "vcvtph2ps"], "vpdpbusd"),
    "avx-vnni": ("x86_64", f"{AVX2},+avxvnni", ["vpdpbusd.*ymm"], "zmm|vpmadd"),
    "avx512": ("x86_64", AVX512, ["vpmaddubsw.*zmm", "vpmaddwd.*zmm", "vfmadd.*zmm"], "vpdpbusd"),
    "avx512-vnni": ("x86_64", f"{AVX512},+avx512vnni", ["vpdpbusd.*zmm"], "vpmadd"),
    "neon": ("aarch64", "+neon", ["smull|smlal", "sadalp", "fmla", "fcvtl"], "sdot"),
    "neon-dot": ("aarch64", "+neon,+dotprod", ["sdot", "fmla", "fcvtl"], "sadalp"),
}
MACHINE = {"AMD64": "x86_64", "arm64": "aarch64"}.get(platform.machine(), platform.machine())


def on_target(features, home, *arguments):
    share_kernels(home)  # each target has a folder of its own among them
    settings = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features, "SHARDCTL_HOME": str(home)}
    command = [sys.executable, "-m", "tests.worker.engines.cpu.on_target", *arguments]
    done = subprocess.run(
        command, env=os.environ | settings, cwd=Path(__file__).parents[4], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def runs_here(target):
    machine, features, *_ = TARGETS[target]
    return machine == MACHINE and set(re.findall(r"\w+", features)) <= FEATURES | {"neon"}


def test_the_host_gives_the_recorded_bits():
    assert misrounded_halves() == 0
    assert {dtype: digest(dtype) for dtype in DIGESTS} == DIGESTS


@matrix("name", BLOCK_DIGESTS, quick=QUICK_TYPES)
def test_ggml_types_give_the_recorded_bits(name):
    assert block_digest(name) == BLOCK_DIGESTS[name]


@exhaustive
@pytest.mark.parametrize("target", TARGETS)
def test_each_target_gets_its_own_instructions(target, tmp_path):
    machine, features, wanted, unwanted = TARGETS[target]
    # The next test compiles ggml's types for the targets that it can run.
    formats = ["f16", "q8", "q4", *(() if runs_here(target) else ("Q6_K", "IQ4_XS"))]
    assembly = on_target(features, tmp_path, "emit", machine, *formats)
    assert [pattern for pattern in wanted if not re.search(pattern, assembly)] == []
    assert not re.search(unwanted, assembly)


@exhaustive
@pytest.mark.parametrize("target", list(filter(runs_here, TARGETS)))
def test_other_targets_give_the_same_bits(target, tmp_path):
    """With a home of its own, the target also converts the weights itself."""
    formats = ["f16", "bf16", "q8", "q4", "Q5_K", *QUICK_TYPES]
    output = on_target(TARGETS[target][1], tmp_path, "digest", *formats)
    assert output.split() == ["0", *((DIGESTS | BLOCK_DIGESTS)[format] for format in formats)]
