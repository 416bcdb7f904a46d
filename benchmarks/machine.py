"""The machine under the benchmark: its name, and whether its cores are free."""

import os
import platform
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.programs import BenchmarkError

_IDLE_WINDOW_SECONDS = 0.1
_IDLE_SHARE = 0.03
_IDLE_TIMEOUT_SECONDS = 60


def describe_machine() -> str:
    facts = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    flags = (facts.get("flags") or facts.get("Features", "")).split()
    vectors = [flag for flag in ("avx2", "avx_vnni", "avx512f", "avx512_vnni", "asimd", "asimddp") if flag in flags]
    cores = len(os.sched_getaffinity(0))
    memory = psutil.virtual_memory().total / 2**30
    return f"{facts.get('model name', platform.machine())} ({', '.join(vectors)}), {cores} cores, {memory:.0f} GiB"


def wait_until_idle() -> None:
    """Return once the processes of both sides have all stopped computing and spinning."""
    children = psutil.Process().children(recursive=True)
    deadline = time.monotonic() + _IDLE_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        before = _cpu_seconds(children)
        time.sleep(_IDLE_WINDOW_SECONDS)
        if _cpu_seconds(children) - before < _IDLE_SHARE * _IDLE_WINDOW_SECONDS:
            return
    raise BenchmarkError("A process that should be idle keeps using the processor, which would slow the other side.")


def _cpu_seconds(processes: Sequence[psutil.Process]) -> float:
    total = 0.0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:2])
    return total
