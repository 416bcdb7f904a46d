"""The rows with their targets, and the results of a run, which a JSON file keeps as they come."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from benchmarks.rows import LONG_CONTEXT, Decode, Prefill, Workload
from shardctl.shared.atomic_write import atomic_write

_VERSION = 1


@dataclass(frozen=True)
class GpuRow:
    """One comparison with llama.cpp, which always runs as one process."""

    title: str
    workload: Workload
    target: float  # our speed over llama.cpp's
    workers: int = 1


ROWS = {
    "decode": GpuRow("Decode", Decode(), 1.0),
    "deep": GpuRow("Decode at 4,096", Decode(depth=LONG_CONTEXT), 0.9),
    "prefill": GpuRow("Prefill of 512", Prefill(), 0.7),
    "streams": GpuRow("32 streams", Decode(streams=32), 1.0),
    "split": GpuRow("Decode on 2 workers", Decode(), 0.8, workers=2),
}


def peer_row(row: str) -> str:
    """The row of one worker that does the same work."""
    return next(name for name, other in ROWS.items() if other.workload == ROWS[row].workload)


class Card(Struct, frozen=True):
    """The device under test."""

    name: str
    free_bytes: int | None  # for a worker; None if it computes in the machine's memory
    copy_bandwidth: float  # bytes read and written in a second


class Outcome(Struct, frozen=True):
    """How a part ended."""

    state: Literal["done", "does not fit", "failed", "out of time"]
    seconds: float = 0
    detail: str = ""

    @property
    def is_final(self) -> bool:
        return self.state in ("done", "does not fit")


class KernelTime(Struct, frozen=True):
    """All launches of one kernel in one step."""

    name: str
    launches: int
    seconds: float
    weight_bytes: int


class GpuResults(Struct):
    """All figures so far. Those of a model are keyed by its weights."""

    setting: dict[str, str | int]  # all that the figures depend on
    version: int = _VERSION
    card: Card | None = None
    outcomes: dict[str, Outcome] = {}  # by part
    ours: dict[str, dict[str, list[float]]] = {}  # and then by row: tokens/s in each repeat
    peer: dict[str, dict[str, list[float]]] = {}
    streamed_bytes: dict[str, int] = {}  # the weights that one decoded token reads
    starts: dict[str, dict[str, float]] = {}  # and then by "cold" and "warm": seconds to the first answer
    profiles: dict[str, dict[str, list[KernelTime]]] = {}  # and then by step

    def save(self, path: Path) -> None:
        with atomic_write(path) as file:
            file.write(msgspec.json.format(msgspec.json.encode(self)) + b"\n")


def load_results(path: Path) -> GpuResults | None:
    """None unless the file holds results of this version."""
    try:
        results = msgspec.json.decode(path.read_bytes(), type=GpuResults)
    except (FileNotFoundError, msgspec.DecodeError):
        return None
    return results if results.version == _VERSION else None
