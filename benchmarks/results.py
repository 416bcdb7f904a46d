"""The figures of a run, kept in a JSON file that grows as they come."""

import statistics
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from benchmarks.programs import BenchmarkError
from shardctl.shared.atomic_write import atomic_write
from shardctl.shared.models.dtypes import Dtype


class Speed(Struct, frozen=True):
    """The speeds of one row, for one model and dtype."""

    row: str  # a key of `ROWS`
    model: str
    dtype: Dtype
    ours: list[float]  # tokens/s in each repeat
    against: list[float]  # those of the baseline
    against_name: str

    @property
    def ratio(self) -> float:
        return statistics.median(self.ours) / statistics.median(self.against)


class Measurement(Struct, frozen=True):
    """A figure other than a speed, such as a size or a wait."""

    title: str
    model: str
    dtype: str
    values: list[float]  # one for each repeat
    unit: str
    detail: str = ""


class Bandwidth(Struct, frozen=True):
    """One worker's decode speed, beside the fastest that its threads can read as many bytes."""

    title: str  # of the model
    dtype: Dtype
    streamed_bytes: int  # the weights that one decoded token reads
    tokens_per_second: list[float]  # in each repeat
    ceilings: list[float]  # bytes/s in each repeat


class Results(Struct):
    """All figures so far. They are keyed, so that a part of a run replaces its own and no others."""

    machine: str = ""
    speeds: dict[str, Speed] = {}
    checks: dict[str, Measurement] = {}
    bandwidth_use: dict[str, Bandwidth] = {}

    def add(self, figure: Speed | Measurement | Bandwidth) -> None:
        match figure:
            case Speed():
                self.speeds[f"{figure.row} {figure.model} {figure.dtype}"] = figure
            case Measurement():
                self.checks[f"{figure.title} {figure.model} {figure.dtype}"] = figure
            case Bandwidth():
                self.bandwidth_use[f"{figure.title} {figure.dtype}"] = figure

    def save(self, path: Path) -> None:
        with atomic_write(path) as file:
            file.write(msgspec.json.format(msgspec.json.encode(self)) + b"\n")


def load_results(path: Path) -> Results:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Results)
    except (OSError, msgspec.DecodeError) as error:
        raise BenchmarkError(f"{path} cannot be read as benchmark results: {error}.") from None


def spread(values: Sequence[float], decimals: int) -> str:
    median = f"{statistics.median(values):.{decimals}f}"
    return median if len(values) == 1 else f"{median} ({min(values):.{decimals}f}-{max(values):.{decimals}f})"
