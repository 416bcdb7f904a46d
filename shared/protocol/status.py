"""What `shardctl status --json` and `Client.status()` hold."""

from bisect import bisect_left
from typing import Literal

from msgspec import Struct, field

from shardctl.shared.errors import Failure
from shardctl.shared.protocol.progress import Progress
from shardctl.shared.protocol.speeds import Speeds


class WorkerStatus(Struct, frozen=True):
    """`sequences` counts those in its KV caches, cached prefixes included. `speeds` follow its latest steps."""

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
    speeds: Speeds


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
    family: str | None = None
    weight_bytes: int | None = None
    can_think: bool = False
    # For one stream.
    predicted_tokens_per_second: float | None = None
    # Where the placement is not what was ordered, why.
    note: str | None = None


class RequestCounts(Struct, frozen=True):
    running: int
    queued: int


# The upper bounds of a histogram's buckets, but for the last, which has none.
BUCKET_SECONDS = (0.005, 0.01, 0.02, 0.04, 0.08, 0.16, 0.32, 0.64, 1.25, 2.5, 5, 10, 20, 40, 80)


class Histogram(Struct):
    counts: list[int] = field(default_factory=lambda: [0] * (len(BUCKET_SECONDS) + 1))
    seconds: float = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(BUCKET_SECONDS, seconds)] += 1
        self.seconds += seconds


class Totals(Struct):
    """Counted since the broker started."""

    requests: int = 0
    prompt_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    failovers: int = 0
    dropped_messages: int = 0
    first_token: Histogram = field(default_factory=Histogram)
    inter_token: Histogram = field(default_factory=Histogram)


class Status(Struct, frozen=True):
    workers: tuple[WorkerStatus, ...]
    models: tuple[ModelStatus, ...]
    requests: RequestCounts
    totals: Totals
    tokens_per_second: float


class PlannedShard(Struct, frozen=True):
    worker: str
    layers: tuple[int, int]
    replica: int
    rank: int
    memory_bytes: int


class WorkerVerdict(Struct, frozen=True):
    worker: str
    is_used: bool
    reason: str


class PlanReport(Struct, frozen=True):
    """What `shardctl plan --json` holds. Speeds are predicted: for one stream, and in all under load."""

    model: str
    dtype: str
    layers: int
    context: int
    shards: tuple[PlannedShard, ...]
    tokens_per_second: float
    total_tokens_per_second: float
    workers: tuple[WorkerVerdict, ...]
    problem: str | None = None
    suggestion: str | None = None
    # How the cluster stands apart from this plan.
    note: str | None = None
