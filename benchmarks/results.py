"""The figures of a run, kept in a JSON file that grows as they come."""

import statistics
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from benchmarks.programs import BenchmarkError
from shardctl.shared.models.dtypes import Dtype


class Speed(Struct, frozen=True):
    """Tokens/s of each repeat. `streamed_bytes` are the weights that one decoded token reads."""

    row: str
    model: str
    dtype: Dtype
    ours: list[float]
    against: list[float]
    against_name: str
    streamed_bytes: int

    @property
    def ratio(self) -> float:
        return statistics.median(self.ours) / statistics.median(self.against)


class Check(Struct, frozen=True):
    """A figure whose median must not exceed `limit`."""

    title: str
    model: str
    dtype: str
    values: list[float]
    limit: float
    unit: str
    detail: str = ""

    @property
    def met(self) -> bool:
        return statistics.median(self.values) <= self.limit


class Bandwidth(Struct, frozen=True):
    threads: int
    bytes_per_second: list[float]


class Results(Struct):
    """Keyed, so that a part of a run replaces its own figures and no others."""

    machine: str = ""
    speeds: dict[str, Speed] = {}
    checks: dict[str, Check] = {}
    bandwidths: dict[int, Bandwidth] = {}

    def add(self, figure: Speed | Check | Bandwidth) -> None:
        match figure:
            case Speed():
                self.speeds[f"{figure.row} {figure.model} {figure.dtype}"] = figure
            case Check():
                self.checks[f"{figure.title} {figure.model} {figure.dtype}"] = figure
            case Bandwidth():
                self.bandwidths[figure.threads] = figure

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f"{path.name}.partial")
        partial.write_bytes(msgspec.json.format(msgspec.json.encode(self)) + b"\n")
        partial.replace(path)


def load_results(path: Path) -> Results:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Results)
    except (OSError, msgspec.DecodeError) as error:
        raise BenchmarkError(f"{path} cannot be read as benchmark results: {error}.") from None


def spread(values: Sequence[float], decimals: int) -> str:
    median = f"{statistics.median(values):.{decimals}f}"
    return median if len(values) == 1 else f"{median} ({min(values):.{decimals}f}-{max(values):.{decimals}f})"
