"""An encoder's layer gives one hash on every instruction set that this machine can execute."""

import hashlib
import subprocess
import sys
from pathlib import Path

import pytest

from shardctl.worker.engines.cpu.encoder.layer import LayerSettings
from tests.exhaustive import exhaustive
from tests.worker.engines.cpu.encoder.layers import EngineLayer, noise, random_layer
from tests.worker.engines.cpu.test_targets import TARGETS, runs_here

# Changing any of these means raising CpuEngine.numerics.
DIGESTS = {"f32": "cacfa22428b1e144", "bf16": "ed1c79177e09b866", "q8": "a6b4a2a01ff7b372"}


def digest(dtype):
    layer = EngineLayer(random_layer(72, 816), LayerSettings(1, 0.125, "gelu", 1e-6), dtype, threads=2)
    return hashlib.sha256(layer(noise(3, 72), noise(150, 72))).hexdigest()[:16]


def test_the_host_gives_the_recorded_bits():
    assert {dtype: digest(dtype) for dtype in DIGESTS} == DIGESTS


@exhaustive
@pytest.mark.parametrize("target", list(filter(runs_here, TARGETS)))
def test_other_targets_give_the_same_bits(target, monkeypatch):
    """Numba fixes its target on import, so this takes a process of its own."""
    monkeypatch.setenv("NUMBA_CPU_NAME", "generic")
    monkeypatch.setenv("NUMBA_CPU_FEATURES", TARGETS[target][1])
    output = subprocess.check_output([sys.executable, "-m", __name__], cwd=Path(__file__).parents[5], text=True)
    assert output.split() == list(DIGESTS.values())


if __name__ == "__main__":
    print(*map(digest, DIGESTS))
