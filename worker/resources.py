"""What this process may really use of its machine."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from shardctl.worker.engines.base import Engine

# For the interpreter, the compiler and the rest of the system.
_RESERVED_BYTES = 300_000_000
# By which a GPU's worker grows in main memory after its start: the compiler, the sampler, and weights on their way.
_GPU_WORKER_BYTES = 1_500_000_000


def usable_cores(root: Path = Path("/")) -> int:
    """Physical cores, since a second thread on one adds no memory bandwidth, within affinity and cgroup quota."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    for group in _cgroups(root, "cpu"):
        quota = _read_words(group / "cpu.max")  # a quota and its period, which version 1 keeps in two files
        if not quota:
            quota = _read_words(group / "cpu.cfs_quota_us") + _read_words(group / "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0].isdigit():
            cores = min(cores, math.floor(int(quota[0]) / int(quota[1])))
    return max(cores, 1)


def usable_memory(root: Path = Path("/")) -> int:
    """What is free or can be reclaimed, within any cgroup limit."""
    memory = psutil.virtual_memory().available
    for group in _cgroups(root, "memory"):
        limit = _read_words(group / "memory.max") or _read_words(group / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            words = _read_words(group / "memory.stat")
            statistics = dict(zip(words[::2], words[1::2], strict=False))
            used = int(statistics.get("anon") or statistics.get("total_rss") or 0)
            memory = min(memory, int(limit[0]) - used)
    return max(memory - _RESERVED_BYTES, 0)


def memory_of(engine: Engine) -> int:
    """What the engine's device can hold, or the machine if it computes in main memory."""
    return usable_memory() if engine.memory_bytes is None else engine.memory_bytes


def cores_beside(gpus: int) -> int:
    """A GPU's worker keeps a core busy while it waits for a step."""
    return max(usable_cores() - gpus, 1)


def memory_beside(gpus: int) -> int:
    """The main memory that is left once their workers, which have started already, are at work."""
    return max(usable_memory() - gpus * _GPU_WORKER_BYTES, 0)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and its ancestors, in version 2 or 1."""
    for line in _read_words(root / "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / group for group in (own, *own.parents))


def _read_words(path: Path) -> list[str]:
    """The words of a file, or none if it cannot be read."""
    try:
        return path.read_text().split()
    except OSError:
        return []
