"""The machine under the benchmark: its name, its memory bandwidth, and whether its cores are free."""

import os
import platform
import re
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from benchmarks.programs import BenchmarkError
from benchmarks.results import Bandwidth

_BANDWIDTH_BYTES = 1 << 30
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


def measure_bandwidth(repeats: int) -> Iterator[Bandwidth]:
    """NumPy's integer maximum is vectorised and releases the GIL, so only the memory holds it back."""
    data = np.ones(_BANDWIDTH_BYTES // 4, np.int32)
    for threads in (1, 2):
        speeds = []
        with ThreadPoolExecutor(threads) as pool:
            for _ in range(repeats):
                start = time.perf_counter()
                list(pool.map(np.max, np.split(data, threads)))
                speeds.append(data.nbytes / (time.perf_counter() - start))
        yield Bandwidth(threads, speeds)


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
