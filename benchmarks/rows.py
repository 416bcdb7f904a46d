"""What is measured. `--rows` chooses among these by their letters."""

from dataclasses import dataclass

from shardctl.shared.models.dtypes import Dtype
from shardctl.shared.protocol.options import Objective

DECODED_TOKENS = 32
LONG_CONTEXT = 4096


@dataclass(frozen=True)
class Layout:
    """The shape of a cluster on this machine."""

    workers: int
    threads: int  # of each worker
    ranks: int = 1
    optimize: Objective = "latency"


@dataclass(frozen=True)
class Decode:
    """The workload of generating tokens for each stream."""

    streams: int = 1
    depth: int = 1  # tokens of context before those, which are not timed
    tokens: int = DECODED_TOKENS  # for each stream


@dataclass(frozen=True)
class Prefill:
    """The workload of reading one prompt."""

    tokens: int = 512


Workload = Decode | Prefill


@dataclass(frozen=True)
class Row:
    """One comparison of speeds."""

    title: str
    layout: Layout
    workload: Workload
    dtypes: tuple[Dtype, ...]
    baseline: Layout | None = None  # shardctl in this layout; None stands for llama.cpp in the row's own
    models: tuple[str, ...] = ("360m", "1b")


ONE_THREAD = Layout(workers=1, threads=1)
ONE_WORKER = Layout(workers=1, threads=2)
TWO_WORKERS = Layout(workers=2, threads=1)
TWO_BUSY_WORKERS = Layout(workers=2, threads=1, optimize="throughput")
TWO_RANKS = Layout(workers=2, threads=1, ranks=2)

_ALL: tuple[Dtype, ...] = ("q4", "q8", "bf16")
_QUANTISED: tuple[Dtype, ...] = ("q4", "q8")

ROWS = {
    "A": Row("1 worker: decode", ONE_WORKER, Decode(), _ALL),
    "B": Row("1 worker: prefill", ONE_WORKER, Prefill(), _ALL),
    "C": Row("2 workers: decode", TWO_WORKERS, Decode(), _QUANTISED),
    "D": Row("2 workers: prefill", TWO_WORKERS, Prefill(), _QUANTISED),
    "E": Row("2 workers: 8 streams", TWO_BUSY_WORKERS, Decode(streams=8), _QUANTISED),
    "F": Row("2 workers: 16 streams", TWO_BUSY_WORKERS, Decode(streams=16), ("q4",), baseline=ONE_THREAD),
    "G": Row("1 worker: decode at 4,096", ONE_WORKER, Decode(depth=LONG_CONTEXT), _QUANTISED),
    "H": Row("2 ranks: decode", TWO_RANKS, Decode(), _ALL, baseline=ONE_WORKER, models=("1b",)),
    "I1": Row("1 worker: decode", ONE_WORKER, Decode(), ("q4",), models=("moe",)),
    "I2": Row("1 worker: prefill", ONE_WORKER, Prefill(), ("q4",), models=("moe",)),
    "J": Row("2 workers: prefill", TWO_WORKERS, Prefill(), ("q4",), baseline=ONE_WORKER, models=("moe",)),
}
