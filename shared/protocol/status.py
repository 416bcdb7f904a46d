"""What `shardctl status --json` and `Client.status()` hold."""

from bisect import bisect_left
from typing import Literal

from msgspec import Struct, field

from shardctl.shared.errors import Failure
from shardctl.shared.protocol.options import ServeOptions
from shardctl.shared.protocol.progress import Progress
from shardctl.shared.protocol.speeds import Speeds
from shardctl.shared.protocol.training import TrainingStatus

WorkerState = Literal["connecting", "ready", "draining"]
ModelState = Literal["opening", "idle", "waiting", "loading", "ready", "failed"]


class WorkerStatus(Struct, frozen=True):
    """One worker that has joined the broker."""

    name: str
    state: WorkerState
    engine: str
    device: str
    threads: int
    memory_bytes: int  # what it offers
    used_bytes: int  # what its shards take of that
    sequences: int  # in its KV caches, cached prefixes included
    steps: int
    busy_seconds: float
    speeds: Speeds  # as its latest steps show them


class ShardStatus(Struct, frozen=True):
    """One worker's part of a served model."""

    worker: str
    layers: tuple[int, int]  # half-open
    state: Literal["loading", "ready"]
    progress: Progress | None
    weight_bytes: int
    kv_bytes: int
    replica: int = 0
    rank: int = 0
    steps: int = 0  # since it was placed
    busy_seconds: float = 0.0  # spent on those steps


class StateTransition(Struct, frozen=True):
    """One change of a model's state. These states are finer than `ModelState`; docs/operations.md lists them."""

    time: float  # seconds since the broker started
    from_state: str
    to_state: str
    reason: str


Task = Literal["generate", "embed", "rerank"]


class ModelStatus(Struct, frozen=True):
    """One served model. Its version and sizes are None while it is being opened."""

    id: str
    state: ModelState
    problem: Failure | None  # why it is waiting or has failed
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
    predicted_tokens_per_second: float | None = None  # for one stream
    note: str | None = None  # how it falls short of its options or its full context, and which types are widened
    transitions: tuple[StateTransition, ...] = ()  # the latest, oldest first
    other_names: tuple[str, ...] = ()  # that requests may use in place of `id`
    has_chat_template: bool = True
    can_fill_in: bool = False  # it takes a `suffix`
    full_context: int | None = None  # more than `context` if that has fallen back for lack of memory
    draft: str = "auto"  # as in `ServeOptions`
    draft_shard: ShardStatus | None = None  # where the draft model is, if it has a place
    task: Task = "generate"
    can_see: bool = False  # it takes pictures
    dimensions: int | None = None  # of the vectors of a model that embeds
    scores_are_logits: bool = False  # for a reranker; otherwise they go from 0 to 1
    base: str | None = None  # the checkpoint, if it is served under another name
    adapter: str | None = None  # as in `ServeOptions`
    training: TrainingStatus | None = None
    on_demand: bool = False  # if so, its state is `idle` while it is not placed and nothing waits for it
    expires_in: float | None = None  # the seconds until an on-demand model that is placed gives its memory back
    is_replacing: bool = False  # it has taken another model's name, and requests wait for it to be ready
    options: ServeOptions | None = None  # with which it was loaded


class RequestStatus(Struct, frozen=True):
    """One open request, as an operator sees it. It never has any of its text."""

    id: int  # the broker's own number for it, by which it can be cancelled
    model: str
    state: Literal["queued", "running"]
    age_seconds: float
    prompt_tokens: int
    generated_tokens: int


class TokenizerInfo(Struct, frozen=True):
    """What `/tokenizer_info` tells of a model."""

    special_tokens: dict[str, str]  # such as `eos_token`
    chat_template: str | None


class RequestCounts(Struct, frozen=True):
    """The open requests of all models."""

    running: int  # they hold room in a KV cache
    queued: int  # they wait for that, for their model or for the tokenizer


# The upper bounds of a histogram's buckets, except for the last, which has none.
BUCKET_SECONDS = (0.005, 0.01, 0.02, 0.04, 0.08, 0.16, 0.32, 0.64, 1.25, 2.5, 5, 10, 20, 40, 80)


class Histogram(Struct):
    """Durations, counted in the buckets of `BUCKET_SECONDS`."""

    counts: list[int] = field(default_factory=lambda: [0] * (len(BUCKET_SECONDS) + 1))
    seconds: float = 0.0  # their sum

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(BUCKET_SECONDS, seconds)] += 1
        self.seconds += seconds


class Totals(Struct):
    """The broker's counters, since it started."""

    requests: int = 0
    prompt_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    failovers: int = 0
    dropped_messages: int = 0
    first_token: Histogram = field(default_factory=Histogram)  # from a tokenized prompt to its first token
    inter_token: Histogram = field(default_factory=Histogram)  # from one token to the next
    drafted_tokens: int = 0
    accepted_tokens: int = 0

    def count_request(self) -> None:
        self.requests += 1

    def count_first_token(self, prompt_tokens: int, seconds: float) -> None:
        self.prompt_tokens += prompt_tokens
        self.generated_tokens += 1
        self.first_token.observe(seconds)

    def count_embedded(self, tokens: int) -> None:
        self.prompt_tokens += tokens

    def count_later_token(self, seconds: float) -> None:
        self.generated_tokens += 1
        self.inter_token.observe(seconds)

    def count_drafted(self, count: int) -> None:
        self.drafted_tokens += count

    def count_accepted(self) -> None:
        self.accepted_tokens += 1

    def count_preemption(self) -> None:
        self.preemptions += 1

    def count_failover(self) -> None:
        self.failovers += 1

    def count_dropped_messages(self, count: int) -> None:
        self.dropped_messages += count


class StandbyStatus(Struct, frozen=True):
    """The broker that would take over."""

    address: str
    state: Literal["opening", "ready", "incomplete", "unreachable", "lost"]
    problem: str | None = None  # why it is incomplete or unreachable


class Status(Struct, frozen=True):
    """The whole cluster at one moment."""

    workers: tuple[WorkerStatus, ...]
    models: tuple[ModelStatus, ...]
    requests: RequestCounts
    totals: Totals
    tokens_per_second: float  # of all streams, over the last few seconds
    standby: StandbyStatus | None = None  # if this broker is one of a pair


class PlannedShard(Struct, frozen=True):
    """One worker's part in a plan."""

    worker: str
    layers: tuple[int, int]  # half-open
    replica: int
    rank: int
    memory_bytes: int


class WorkerVerdict(Struct, frozen=True):
    """Whether a plan uses a worker, and why."""

    worker: str
    is_used: bool
    reason: str


class PlanReport(Struct, frozen=True):
    """How a model would be placed, as `shardctl plan --json` prints it."""

    model: str
    dtype: str
    layers: int
    context: int
    shards: tuple[PlannedShard, ...]
    tokens_per_second: float  # predicted, for one stream
    total_tokens_per_second: float  # predicted, for all streams under load
    workers: tuple[WorkerVerdict, ...]
    problem: str | None = None  # why it cannot be placed
    suggestion: str | None = None
    note: str | None = None  # as in `ModelStatus`, and how the model's present placement differs from this plan
    full_context: int | None = None  # more than `context` if that falls back for lack of memory
    weight_bytes: int | None = None  # of one replica
    draft_shard: PlannedShard | None = None
    drafted_tokens_per_second: float | None = None  # predicted for one stream, if 70% of that model's drafts are right
    tower_bytes: int | None = None  # the weights of its vision tower, which `weight_bytes` leaves out
    gives_vectors: bool = False  # it embeds or reranks, so the speeds above serve only to compare placements
