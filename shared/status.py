"""What `shardctl status --json` and `Client.status()` hold."""

from typing import Literal

from msgspec import Struct

from shardctl.shared.errors import Failure
from shardctl.shared.progress import Progress


class WorkerStatus(Struct, frozen=True):
    """`sequences` counts those in its KV caches, cached prefixes included."""

    name: str
    state: Literal["connecting", "ready", "draining"]
    engine: str
    device: str
    threads: int
    memory_bytes: int
    used_bytes: int
    sequences: int
    steps: int
    busy_seconds: float


class ShardStatus(Struct, frozen=True):
    worker: str
    layers: tuple[int, int]
    state: Literal["loading", "ready"]
    progress: Progress | None
    weight_bytes: int
    kv_bytes: int
    replica: int = 0
    rank: int = 0


class ModelStatus(Struct, frozen=True):
    """`problem` says why a model is waiting or has failed. The sizes are unknown while it is being opened."""

    id: str
    state: Literal["opening", "waiting", "loading", "ready", "failed"]
    problem: Failure | None
    shards: tuple[ShardStatus, ...]
    version: str | None = None
    dtype: str | None = None
    layers: int | None = None
    context: int | None = None
    kv_tokens: int | None = None
    kv_tokens_running: int = 0
    kv_tokens_cached: int = 0


class RequestCounts(Struct, frozen=True):
    running: int
    queued: int


class Totals(Struct):
    """Counted since the broker started."""

    requests: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    failovers: int = 0
    dropped_messages: int = 0


class Status(Struct, frozen=True):
    workers: tuple[WorkerStatus, ...]
    models: tuple[ModelStatus, ...]
    requests: RequestCounts
    totals: Totals
    tokens_per_second: float
