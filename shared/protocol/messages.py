"""Every message on the wire. docs/protocol.md says when each is sent."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from shardctl.shared.errors import Failure
from shardctl.shared.models.spec import ShardSpec, Source
from shardctl.shared.protocol.answer_format import PLAIN, AnswerFormat, ToolCallDelta
from shardctl.shared.protocol.options import Options, ServeOptions
from shardctl.shared.protocol.progress import Progress
from shardctl.shared.protocol.speeds import Speeds
from shardctl.shared.protocol.status import PlanReport, Status
from shardctl.shared.protocol.steps import CacheOperation, Count, Sample, SampleRequest, Span

TOPIC_BYTES = 24
MAX_NAME_LENGTH = 128

Name = Annotated[str, Meta(min_length=1, max_length=MAX_NAME_LENGTH)]
FinishReason = Literal["stop", "length", "cancelled"]


class Message(Struct, frozen=True, omit_defaults=True):
    """The header of a message. Its tag and the names of its fields are on the wire, so they are never renamed."""


# A worker's control socket


class Capabilities(Struct, frozen=True):
    """`instance` is new each time the process starts. Kinds are plain strings, so that a newer worker may add some."""

    name: Name
    instance: Name
    engine: Name
    device: Name
    threads: Count
    families: tuple[str, ...]
    dtypes: tuple[str, ...]
    numerics: int
    memory_bytes: Count
    speeds: Speeds = Speeds()
    # Its address on the way to the broker, and whether it can be a rank of a tensor-parallel stage.
    host: Annotated[str, Meta(max_length=MAX_NAME_LENGTH)] = ""
    can_rank: bool = False


class ShardReport(Struct, frozen=True, omit_defaults=True):
    epoch: str
    spec: ShardSpec
    state: Literal["loading", "ready", "failed"]
    progress: Progress | None = None
    failure: Failure | None = None
    sequences: Count = 0
    # Where a rank waits for the others.
    address: Annotated[str, Meta(max_length=MAX_NAME_LENGTH)] = ""


class Ping(Message, frozen=True, tag="ping"):
    padding: bytes = b""


class Pong(Message, frozen=True, tag="pong"):
    pass


class Heartbeat(Message, frozen=True, tag="heartbeat"):
    """All that the broker needs to know of a worker, so any heartbeat can be the one that registers it."""

    capabilities: Capabilities
    shards: tuple[ShardReport, ...] = ()
    draining: bool = False


class Rendezvous(Struct, frozen=True):
    """Where each rank of a stage listens, and the key of their links in this epoch."""

    addresses: tuple[str, ...]
    key: Annotated[bytes, Meta(min_length=32, max_length=32)]


class Assign(Message, frozen=True, tag="assign"):
    """All that the broker wants of a worker: these shards, by epoch, and a data socket attached as `link`."""

    link: str
    shards: dict[str, ShardSpec]
    keep_others: bool = False
    meetings: dict[str, Rendezvous] = {}


class Dismissed(Message, frozen=True, tag="dismissed"):
    """The worker may exit: it is drained, or else `failure` says why."""

    failure: Failure | None = None


# A worker's data socket


class Attach(Message, frozen=True, tag="attach"):
    link: str


class Step(Message, frozen=True, tag="step"):
    """Followed by one frame: int32 token ids for the first stage, float32 hidden states for the others."""

    epoch: str
    id: int
    operations: tuple[CacheOperation, ...] = ()
    spans: tuple[Span, ...] = ()
    draws: tuple[SampleRequest, ...] = ()


class StepDone(Message, frozen=True, tag="stepdone"):
    """Followed by one frame of hidden states, which is empty from the last stage."""

    epoch: str
    id: int
    seconds: Annotated[float, Meta(ge=0, le=1e6)]
    samples: tuple[Sample, ...] = ()


class StepFailed(Message, frozen=True, tag="stepfailed"):
    """With `is_link`, the fault is not its engine's, but between it and another rank."""

    epoch: str
    id: int
    reason: str
    is_link: bool = False


# A worker that cannot get at a checkpoint itself, on a socket that it opens for the purpose


class Fetch(Message, frozen=True, tag="fetch"):
    """Asks for bytes of a weights file of a served model or, without `file`, for its manifest."""

    id: Name
    source: Source
    file: str | None = None
    start: Count = 0
    end: Count = 0


class Fetched(Message, frozen=True, tag="fetched"):
    """Followed by one frame: the manifest, or the start of the range."""

    id: str


# From a client


class Hello(Message, frozen=True, tag="hello"):
    topic: Annotated[bytes, Meta(min_length=TOPIC_BYTES, max_length=TOPIC_BYTES)]


class Submit(Message, frozen=True, tag="submit"):
    """Followed by one frame, a `Body`, which the broker opens away from its routing loop."""

    id: Name
    options: Options


class Body(Struct, frozen=True, omit_defaults=True):
    """To resume, `prompt` is the ids and `version` the value from `Started`; `received` is each token since."""

    prompt: object
    version: str | None = None
    received: tuple[Count, ...] = ()
    form: AnswerFormat = PLAIN


class Cancel(Message, frozen=True, tag="cancel"):
    id: Name


class Ack(Message, frozen=True, tag="ack"):
    """How many events of each request have arrived, and for which to send the rest again. Renews the lease."""

    received: dict[Name, Count]
    replay: tuple[Name, ...] = ()


class GetStatus(Message, frozen=True, tag="getstatus"):
    id: Name


class Drain(Message, frozen=True, tag="drain"):
    id: Name
    worker: str


class Load(Message, frozen=True, tag="load"):
    id: Name
    order: ServeOptions


class Unload(Message, frozen=True, tag="unload"):
    id: Name
    model: str


class GetPlan(Message, frozen=True, tag="getplan"):
    id: Name
    order: ServeOptions


# On a client's token stream. The events of a request are numbered from 0: Started, each Token, Finished or Failed.


class Welcome(Message, frozen=True, tag="welcome"):
    pass


class Started(Message, frozen=True, tag="started"):
    """With the option `spell`, `spelling` is that of the prompt's first token, which an echo does not report."""

    id: str
    index: int
    model: str
    version: str
    prompt: tuple[int, ...]
    seed: int
    spelling: bytes = b""


class Token(Message, frozen=True, tag="token"):
    """With the option `spell`, `spellings` has the bytes of the token and then of each in `top`."""

    id: str
    index: int
    token: int
    text: str
    logprob: float
    top: tuple[tuple[int, float], ...] = ()
    thinking: str = ""
    calls: tuple[ToolCallDelta, ...] = ()
    spellings: tuple[bytes, ...] = ()


class Finished(Message, frozen=True, tag="finished"):
    """Has what was held back in case it began a stop string or a tag. `stop` is the string that matched."""

    id: str
    index: int
    reason: FinishReason
    text: str = ""
    stop: str | None = None
    cached_tokens: int = 0
    thinking: str = ""
    calls: tuple[ToolCallDelta, ...] = ()


class Failed(Message, frozen=True, tag="failed"):
    id: str
    index: int
    failure: Failure


RequestEvent = Started | Token | Finished | Failed


# To a client's own socket


class Acked(Message, frozen=True, tag="acked"):
    replayed: tuple[RequestEvent, ...] = ()


class StatusReply(Message, frozen=True, tag="statusreply"):
    id: str
    status: Status
    plan: PlanReport | None = None


class Refused(Message, frozen=True, tag="refused"):
    """The request or call `id` was not taken. Without an id, nothing from this peer will be."""

    failure: Failure
    id: str | None = None


class Forgotten(Message, frozen=True, tag="forgotten"):
    """The broker does not know this client, which must start again and resume its requests."""


AdminCommand = Drain | Load | Unload | GetPlan
FromClient = Hello | Submit | Cancel | Ack | GetStatus | AdminCommand
ToClient = Welcome | RequestEvent | Acked | StatusReply | Refused | Forgotten
FromWorker = Ping | Heartbeat | Attach | StepDone | StepFailed | Fetch
ToWorker = Pong | Assign | Dismissed | Step | Fetched | Refused
