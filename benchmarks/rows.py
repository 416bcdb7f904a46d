"""What is measured, and the ratio that each row must reach."""

from dataclasses import dataclass

from shardctl.shared.models.dtypes import Dtype
from shardctl.shared.protocol.options import Objective

DECODED_TOKENS = 32
LONG_CONTEXT = 4096


@dataclass(frozen=True)
class Layout:
    workers: int
    threads: int
    ranks: int = 1
    optimize: Objective = "latency"


@dataclass(frozen=True)
class Decode:
    """DECODED_TOKENS for each stream, after `depth` tokens of context that are not timed."""

    streams: int = 1
    depth: int = 1


@dataclass(frozen=True)
class Prefill:
    tokens: int = 512


Workload = Decode | Prefill


@dataclass(frozen=True)
class Row:
    """Measured against llama.cpp in the same layout or, given a `baseline`, against shardctl in that one."""

    title: str
    layout: Layout
    workload: Workload
    targets: dict[Dtype, float]
    baseline: Layout | None = None
    only_model: str | None = None


ONE_WORKER = Layout(workers=1, threads=2)
TWO_WORKERS = Layout(workers=2, threads=1)
TWO_BUSY_WORKERS = Layout(workers=2, threads=1, optimize="throughput")
TWO_RANKS = Layout(workers=2, threads=1, ranks=2)

ROWS = {
    "A": Row("1 worker: decode", ONE_WORKER, Decode(), {"q4": 1.15, "q8": 1.15, "bf16": 1.15}),
    "B": Row("1 worker: prefill", ONE_WORKER, Prefill(), {"q4": 1.3, "q8": 1.3, "bf16": 1.0}),
    "C": Row("2 workers: decode", TWO_WORKERS, Decode(), {"q4": 1.3, "q8": 1.3}),
    "D": Row("2 workers: prefill", TWO_WORKERS, Prefill(), {"q4": 3, "q8": 3}),
    "E": Row("2 workers: 8 streams", TWO_BUSY_WORKERS, Decode(streams=8), {"q4": 3, "q8": 3}),
    "F": Row("2 workers: 16 streams", TWO_BUSY_WORKERS, Decode(streams=16), {"q4": 1.6}, Layout(workers=1, threads=1)),
    "G": Row("1 worker: decode at 4,096", ONE_WORKER, Decode(depth=LONG_CONTEXT), {"q4": 1.0, "q8": 1.0}),
    "H": Row("2 ranks: decode", TWO_RANKS, Decode(), {"q4": 0.85, "q8": 0.85, "bf16": 0.85}, ONE_WORKER, "1b"),
}
