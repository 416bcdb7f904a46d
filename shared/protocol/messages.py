"""Every message on the wire. docs/protocol.md says when each is sent."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from shardctl.shared.errors import Failure
from shardctl.shared.models.spec import ShardSpec, Source
from shardctl.shared.models.support import Support
from shardctl.shared.protocol.answer_format import PLAIN, AnswerFormat, ToolCallDelta
from shardctl.shared.protocol.options import Options, ServeOptions
from shardctl.shared.protocol.progress import Progress
from shardctl.shared.protocol.speeds import Speeds
from shardctl.shared.protocol.status import PlanReport, RequestStatus, Status, TokenizerInfo
from shardctl.shared.protocol.steps import (
    CacheOperation,
    Count,
    PoolRequest,
    Sample,
    SampleRequest,
    SamplingSetup,
    Span,
    Tile,
    TileRows,
)
from shardctl.shared.protocol.training import CallResult, Example, TrainingCall, TrainingTask

TOPIC_BYTES = 24
MAX_NAME_LENGTH = 128

Name = Annotated[str, Meta(min_length=1, max_length=MAX_NAME_LENGTH)]
FinishReason = Literal["stop", "length", "cancelled"]


class Message(Struct, frozen=True, omit_defaults=True):
    """The header of a message. Its tag and the names of its fields are on the wire, so they are never renamed."""


# A pair of brokers

Term = Annotated[int, Meta(ge=0, le=2**53)]
_Address = Annotated[str, Meta(max_length=300)]


class Search(Struct, frozen=True):
    """The part of a greeting with which a worker or a client asks for `Leadership`."""

    term: Term = 0  # of the broker that last served it
    has_lost_other: bool = False  # it has just tried the other broker in vain


class Leadership(Message, frozen=True, tag="leadership"):
    """A broker's place in its pair. It answers a `Search`, and comes again whenever it changes."""

    is_active: bool  # if not, the broker takes nothing on this connection
    term: Term = 0
    partner: _Address = ""  # of the other broker, if there is one


class PartnerReport(Message, frozen=True, tag="partnerreport"):
    """All that one broker of a pair needs to know of the other. It is answered in kind."""

    boot_id: Name
    number: Count  # it rises with each report of that process
    address: _Address  # its own
    term: Term
    owns_term: bool  # it is or was the active broker of that term
    is_active: bool
    served: bytes = b""  # from the active one: its list of models
    is_ready: bool = False  # from the standby: it has tried to open them all
    problem: str = ""  # from the standby: why it could not open some


# A worker's control socket


class Capabilities(Struct, frozen=True):
    """What a worker is and can do."""

    name: Name
    instance: Name  # new each time the process starts
    engine: Name  # for people to read; the broker goes by `support`
    device: Name
    threads: Count
    support: Support
    numerics: int  # with the engine, it tells whether two workers compute the same bits
    memory_bytes: Count
    speeds: Speeds = Speeds()
    host: Annotated[str, Meta(max_length=MAX_NAME_LENGTH)] = ""  # its own address on the way to the broker
    is_overflow: bool = False  # it is a processor beside a GPU, for the layers that find no room on that


class ShardReport(Struct, frozen=True, omit_defaults=True):
    """The state of one shard on a worker."""

    epoch: str  # empty for one that is only kept for later
    spec: ShardSpec
    state: Literal["loading", "ready", "failed"]
    progress: Progress | None = None
    failure: Failure | None = None
    sequences: Count = 0  # in its KV cache
    address: Annotated[str, Meta(max_length=MAX_NAME_LENGTH)] = ""  # where a rank waits for the others


class Ping(Message, frozen=True, tag="ping"):
    """A probe of the link's delay and, with padding, of its bandwidth."""

    padding: bytes = b""
    search: Search | None = None


class Pong(Message, frozen=True, tag="pong"):
    """The answer to a `Ping`."""


class Heartbeat(Message, frozen=True, tag="heartbeat"):
    """All that the broker needs to know of a worker, so any heartbeat can be the one that registers it."""

    capabilities: Capabilities
    shards: tuple[ShardReport, ...] = ()
    draining: bool = False


class Rendezvous(Struct, frozen=True):
    """How the ranks of a stage find each other."""

    addresses: tuple[str, ...]  # where each listens
    key: Annotated[bytes, Meta(min_length=32, max_length=32)]  # of their links in this epoch


class Assign(Message, frozen=True, tag="assign"):
    """All that the broker wants of a worker. It answers every heartbeat."""

    link: str  # the name under which the worker's data socket is to attach
    shards: dict[str, ShardSpec]  # by epoch
    keep_others: bool = False  # shards that are not listed may be wanted again in a moment
    rendezvous: dict[str, Rendezvous] = {}  # by epoch


class Dismissed(Message, frozen=True, tag="dismissed"):
    """The broker's word that a worker may exit."""

    failure: Failure | None = None  # why, unless it is drained


# A worker's data socket


class Attach(Message, frozen=True, tag="attach"):
    """The first message on a data socket, which ties it to its worker."""

    link: str  # as `Assign` named it


class Step(Message, frozen=True, tag="step"):
    """One batch for one stage. It is followed by a frame of float32 hidden states, empty for the first stage."""

    epoch: str
    id: int
    operations: tuple[CacheOperation, ...] = ()  # done first
    spans: tuple[Span, ...] = ()
    tokens: bytes = b""  # an int32 for each token of each span
    # Only for the last stage. A sequence's setup comes with its first sample request.
    sampling_setups: tuple[SamplingSetup, ...] = ()
    sample_requests: tuple[SampleRequest, ...] = ()
    # A stage that is the whole model goes on from each sampled token by itself, until it has sampled so many.
    rounds: Annotated[int, Meta(ge=1, le=64)] = 1
    pool_requests: tuple[PoolRequest, ...] = ()  # in place of sample requests, for every stage
    tile_rows: tuple[TileRows, ...] = ()
    # Three int32 for each row, by which it is rotated: time, height and width. Empty if each is the row's position.
    rope_positions: bytes = b""
    tile: Tile | None = None  # for the first stage to encode, in a step that has nothing else


class StepDone(Message, frozen=True, tag="stepdone"):
    """A stage's answer to a step. A frame of float32 follows it: hidden states, pooled vectors or a tile's rows."""

    epoch: str
    id: int
    seconds: Annotated[float, Meta(ge=0, le=1e6)]  # that the worker spent on it
    samples: tuple[Sample, ...] = ()  # one for each sample request, round after round


class StepFailed(Message, frozen=True, tag="stepfailed"):
    """A stage's answer to a step that it could not compute."""

    epoch: str
    id: int
    reason: str
    is_link: bool = False  # the fault is not its engine's, but between it and another rank


class StageTask(Message, frozen=True, tag="task"):
    """One stage's next piece of a training job. A frame follows it: float32 rows, a layer's state, or nothing."""

    epoch: str
    id: int
    work: TrainingTask


class TaskDone(Message, frozen=True, tag="taskdone"):
    """A stage's answer to a task. It is followed by a frame, like the task."""

    epoch: str
    id: int
    total: float = 0.0  # the loss, or the sum of the squared gradients
    failure: Failure | None = None  # the job is over, though the shard may still serve


# A worker that cannot get at a checkpoint itself, on a socket that it opens for the purpose


class Fetch(Message, frozen=True, tag="fetch"):
    """A request for bytes of a weights file of a served model."""

    id: Name
    source: Source
    file: str | None = None  # None asks for the manifest
    start: Count = 0
    end: Count = 0


class Fetched(Message, frozen=True, tag="fetched"):
    """The answer to a `Fetch`. It is followed by one frame: the manifest, or the start of the range."""

    id: str


# From a client


class Hello(Message, frozen=True, tag="hello"):
    """A client's introduction, repeated until `Welcome` arrives."""

    topic: Annotated[bytes, Meta(min_length=TOPIC_BYTES, max_length=TOPIC_BYTES)]  # of its token stream
    search: Search | None = None


class Submit(Message, frozen=True, tag="submit"):
    """A request for an answer. It is followed by a `Body`, which the broker opens away from its routing loop."""

    id: Name
    options: Options
    user: Name | None = None  # whom it is for, if the client serves several; users take turns
    group: Name | None = None  # requests with the same one are the choices of one answer, and take one turn


class Body(Struct, frozen=True, omit_defaults=True):
    """The part of a request that may be large."""

    prompt: object  # text, messages or token ids; to resume, the ids from `Started`
    version: str | None = None  # to resume, the one from `Started`
    received: tuple[Count, ...] = ()  # to resume, each token since
    form: AnswerFormat = PLAIN
    pictures: tuple[bytes, ...] = ()  # a file for each part of the type `image` in the messages; also sent to resume
    query: str | None = None  # for a reranker, to which the prompt is a document
    completion: str | None = None  # with the option `as_examples`, what is to follow a prompt that is text


class Cancel(Message, frozen=True, tag="cancel"):
    """The end of a request that is no longer wanted."""

    id: Name


class Ack(Message, frozen=True, tag="ack"):
    """A client's acknowledgement, which also renews its lease."""

    received: dict[Name, Count]  # how many events of each request have arrived
    replay: tuple[Name, ...] = ()  # the requests whose other events are to be sent again


class GetStatus(Message, frozen=True, tag="getstatus"):
    """A request for the cluster's status."""

    id: Name


class Detokenize(Message, frozen=True, tag="detokenize"):
    """A request for the text of some tokens. It is followed by a frame with an int32 for each."""

    id: Name
    model: str | None = None


class GetTokenizer(Message, frozen=True, tag="gettokenizer"):
    """A request for a model's special tokens and chat template."""

    id: Name
    model: str | None = None


class Drain(Message, frozen=True, tag="drain"):
    """An operator's command to move a worker's shards elsewhere, and then dismiss it."""

    id: Name
    worker: str


class Load(Message, frozen=True, tag="load"):
    """An operator's command to serve a model."""

    id: Name
    order: ServeOptions
    other_name: Annotated[str, Meta(max_length=4096)] | None = None  # by which requests may ask for it too
    is_default: bool = False  # requests that name no model go to it from now on


class Unload(Message, frozen=True, tag="unload"):
    """An operator's command to stop serving a model."""

    id: Name
    model: str


class GetRequests(Message, frozen=True, tag="getrequests"):
    """An operator's request for the open requests of all clients."""

    id: Name


class CancelRequest(Message, frozen=True, tag="cancelrequest"):
    """An operator's command to end a request of any client."""

    id: Name
    request: Count  # as in `RequestStatus`


class GetPlan(Message, frozen=True, tag="getplan"):
    """An operator's request for what `Load` would do."""

    id: Name
    order: ServeOptions


class Train(Message, frozen=True, tag="train"):
    """An operator's call to the training job of its connection. It is followed by one frame, which may be empty."""

    id: Name
    call: TrainingCall


# On a client's token stream. The events of a request are numbered from 0: Started, each Token, Finished or Failed.


class Welcome(Message, frozen=True, tag="welcome"):
    """The answer to `Hello`, which shows that the token stream works."""

    boot_id: str = ""  # new each time the broker starts


class Started(Message, frozen=True, tag="started"):
    """The first event of a request, with all that a client needs to resume it."""

    id: str
    index: int
    model: str
    version: str
    prompt: tuple[int, ...]
    seed: int
    spelling: bytes = b""  # with the option `spell`, the bytes of the prompt's first token, which no echo reports
    examples: tuple[Example, ...] = ()  # with the option `as_examples`


class Token(Message, frozen=True, tag="token"):
    """The event for one token, with what it adds to each part of the answer."""

    id: str
    index: int
    token: int
    text: str
    logprob: float
    top: tuple[tuple[int, float], ...] = ()
    thinking: str = ""
    calls: tuple[ToolCallDelta, ...] = ()
    spellings: tuple[bytes, ...] = ()  # with the option `spell`, the bytes of the token and then of each in `top`


class Finished(Message, frozen=True, tag="finished"):
    """The last event of an answer, with whatever was held back in case it began a stop string or a tag."""

    id: str
    index: int
    reason: FinishReason
    text: str = ""
    stop: str | None = None  # the stop string that matched
    cached_tokens: int = 0
    thinking: str = ""
    calls: tuple[ToolCallDelta, ...] = ()
    drafted_tokens: int = 0  # guesses that were put to the model
    accepted_tokens: int = 0  # those that were right
    vector: bytes = b""  # with the option `embed`, little-endian float32; a reranker gives one, its score


class Failed(Message, frozen=True, tag="failed"):
    """The last event of a request that has no whole answer."""

    id: str
    index: int
    failure: Failure


RequestEvent = Started | Token | Finished | Failed


# To a client's own socket


class Acked(Message, frozen=True, tag="acked"):
    """The answer to an `Ack`."""

    replayed: tuple[RequestEvent, ...] = ()


class StatusReply(Message, frozen=True, tag="statusreply"):
    """The answer to `GetStatus`, and to an operator's commands."""

    id: str
    status: Status
    plan: PlanReport | None = None
    requests: tuple[RequestStatus, ...] = ()  # for `GetRequests`, oldest first
    text: str = ""  # for `Detokenize`
    tokenizer: TokenizerInfo | None = None  # for `GetTokenizer`


class Trained(Message, frozen=True, tag="trained"):
    """The answer to `Train`."""

    id: str
    result: CallResult


class Refused(Message, frozen=True, tag="refused"):
    """The answer to a message that was not taken."""

    failure: Failure
    id: str | None = None  # without one, nothing from this peer will be


class Forgotten(Message, frozen=True, tag="forgotten"):
    """The answer to a client that the broker does not know. It must start again and resume its requests."""


AdminCommand = Drain | Load | Unload | GetPlan | GetRequests | CancelRequest
FromClient = Hello | Submit | Cancel | Ack | GetStatus | Detokenize | GetTokenizer | AdminCommand | Train
ToClient = Welcome | RequestEvent | Acked | StatusReply | Trained | Refused | Forgotten | Leadership
FromWorker = Ping | Heartbeat | Attach | StepDone | StepFailed | TaskDone | Fetch
ToWorker = Pong | Assign | Dismissed | Step | StageTask | Fetched | Refused | Leadership
