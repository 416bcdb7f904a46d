"""A machine with the simulated card, for real shardctl processes and for the children that they start."""

import json
import math
import os
import time
from pathlib import Path

_ROOT = Path(__file__).parents[2]
_VARIABLE = "SIMULATED_GPU"
_AT_STARTUP = """import sys
if {"worker", "doctor"} & set(sys.orig_argv):
    from tests.simulated_gpu.machine import boot
    boot()
"""
_MEBIBYTE = 1 << 20
# What the engine keeps free.
_RESERVED_BYTES = 500_000_000
_USABLE_SHARE = 0.98


class GpuMachine:
    """Its `env` makes a process find the cards. `fail` breaks them in the processes that run, and in later ones."""

    def __init__(self, folder, usable_bytes=(10**9,)):
        self._folder = folder
        folder.mkdir()
        free = [math.ceil((size / _USABLE_SHARE + _RESERVED_BYTES) / _MEBIBYTE) for size in usable_bytes]
        lines = [f"echo '{index}, GPU-{index}, {mebibytes}, Simulated Card'" for index, mebibytes in enumerate(free)]
        (folder / "nvidia-smi").write_text("\n".join(["#!/bin/sh", *lines]))
        (folder / "nvidia-smi").chmod(0o755)
        (folder / "sitecustomize.py").write_text(_AT_STARTUP)
        self.env = {
            _VARIABLE: str(folder),
            "PATH": os.pathsep.join([str(folder), os.environ["PATH"]]),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(folder), str(_ROOT), os.environ.get("PYTHONPATH")])),
        }

    def fail(self, status=719):
        (self._folder / "draft").write_text(json.dumps(status))
        (self._folder / "draft").replace(self._folder / "failure")

    def slow_down(self):
        """So that an answer lasts until a test has done something in the middle of it."""
        (self._folder / "slow").touch()

    def speed_up(self):
        (self._folder / "slow").unlink()


def boot():
    """In a process of that machine. It states its speeds, so that a tiny model takes as long as a real one would."""
    from shardctl.shared.protocol.speeds import Speeds
    from shardctl.worker.engines.cpu.engine import CpuEngine
    from shardctl.worker.engines.tinygrad import benchmark
    from tests.simulated_gpu import plug_in

    folder = Path(os.environ[_VARIABLE])

    def fails(function):
        if function == "cuGraphLaunch" and (folder / "slow").exists():
            time.sleep(0.1)
        return json.loads((folder / "failure").read_text()) if (folder / "failure").exists() else 0

    plug_in().fails = fails
    benchmark.measure = lambda _: Speeds(33e6, 2e9)
    CpuEngine.measure = lambda _: Speeds(6e6, 4e7)
