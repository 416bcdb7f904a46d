"""Options that several commands share, in groups. A command takes a group as one parameter."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from shardctl.client.admin import AdminClient
from shardctl.client.keywords import GenerateKwargs, parse_options
from shardctl.shared.errors import AuthenticationError, BrokerError, InvalidRequestError
from shardctl.shared.models.aliases import model_name
from shardctl.shared.net.address import DEFAULT_ADDRESS, DEFAULT_PORT
from shardctl.shared.net.keys import Key
from shardctl.shared.protocol.options import ServeOptions

LogLevel = Annotated[Literal["debug", "info", "warning", "off"], typer.Option(help="What to log to standard error.")]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Supervised = Annotated[bool, typer.Option("--supervised", hidden=True)]
ServedModel = Annotated[str | None, typer.Option(help="Which of the broker's models; by default its first.")]


def _in(panel: str) -> Callable[..., Any]:
    return lambda help, *names, **settings: typer.Option(*names, help=help, rich_help_panel=panel, **settings)


_broker, _listen, _http, _model, _worker, _answer = map(
    _in, ("Broker", "Listening", "HTTP", "Model", "Workers", "Answer")
)


@dataclass(frozen=True)
class BrokerOptions:
    broker: Annotated[
        str | None,
        _broker(f"HOST:PORT. By default {DEFAULT_ADDRESS}, or with a key, wherever it is.", envvar="SHARDCTL_BROKER"),
    ] = None
    key: Annotated[str | None, _broker("The key, if the broker asks for one.", envvar="SHARDCTL_KEY")] = None
    key_file: Annotated[Path | None, _broker("Read the key from this file.", envvar="SHARDCTL_KEY_FILE")] = None

    def read_key(self) -> str | None:
        if self.key or not self.key_file:
            return self.key or None
        try:
            content = self.key_file.read_bytes()
        except OSError as error:
            raise AuthenticationError(f"The key file {self.key_file} cannot be read: {error.strerror}.") from None
        # A key is ASCII, so this undoes whatever encoding or byte order mark an editor saved it with.
        key = content.replace(b"\0", b"").decode("ascii", errors="ignore").strip()
        if not key:
            raise AuthenticationError(f"The key file {self.key_file} is empty.")
        return key

    @functools.cached_property
    def address(self) -> str:
        key = self.read_key()
        if self.broker or not key:
            return self.broker or DEFAULT_ADDRESS
        from shardctl.shared.net.discovery import find_broker

        if found := find_broker(Key.parse(key)):
            return str(found)
        raise BrokerError("No broker for this key is on this machine or announces itself. Name it with --broker.")

    def connect(self, connect_timeout: float = 5) -> AdminClient:
        return AdminClient(self.address, self.read_key(), connect_timeout=connect_timeout)


@dataclass(frozen=True)
class ListenOptions:
    host: Annotated[str, _listen("Where to listen. Anything but loopback turns keys on.")] = "127.0.0.1"
    port: Annotated[int, _listen("The token stream takes the next port. 0 picks one.", min=0, max=65533)] = DEFAULT_PORT
    require_key: Annotated[bool, _listen("Ask for keys on loopback too.", "--require-key")] = False
    http: Annotated[bool, _listen("Serve the HTTP APIs and the web page too.", "--http/--no-http")] = True
    announce: Annotated[bool, _listen("Off loopback, let a key find this broker.", "--announce/--no-announce")] = True


@dataclass(frozen=True)
class HttpOptions:
    http_host: Annotated[str | None, _http("Where to listen. Anything but loopback asks for the client key.")] = None
    http_port: Annotated[int | None, _http("By default two above the broker's. 0 picks one.", min=0, max=65535)] = None
    allow_origin: Annotated[list[str] | None, _http("Let pages at this origin call the APIs. May be repeated.")] = None
    tls_cert: Annotated[Path | None, _http("A certificate chain in PEM, for HTTPS.")] = None
    tls_key: Annotated[Path | None, _http("Its private key, unless that is in the same file.")] = None
    default_model: Annotated[str | None, _http("For requests that name none; by default the broker's first.")] = None
    response_timeout: Annotated[float, _http("Seconds that an answer may take in all.", min=0.001)] = 600


@dataclass(frozen=True)
class ModelOptions:
    model: Annotated[str | None, _model("A Hugging Face id, an alias from `shardctl models`, or a folder.")] = None
    revision: Annotated[str | None, _model("A branch, tag or commit on the Hub.")] = None
    dtype: Annotated[
        Literal["auto", "f32", "f16", "bf16", "q8", "q4"], _model("How weights are stored; auto is as published.")
    ] = "auto"
    context: Annotated[int | None, _model("Tokens in a request; by default the model's limit, up to 8192.")] = None
    kv_tokens: Annotated[int | None, _model("Tokens of KV cache for all requests; by default two contexts.")] = None
    stages: Annotated[int | None, _model("Split into this many, or fewer if workers are lacking.")] = None
    tensor_parallel: Annotated[int | None, _model("How many workers compute each stage together.")] = None
    replicas: Annotated[int | None, _model("How many copies; by default as many as there is room for.")] = None
    optimize: Annotated[
        Literal["latency", "throughput"], _model("What to place for: one stream's speed, or the total under load.")
    ] = "latency"

    def order(self, name: str) -> ServeOptions:
        order = ServeOptions(model_name(name), *dataclasses.astuple(self)[1:])
        order.check()
        return order


@dataclass(frozen=True)
class WorkerOptions:
    engine: Annotated[Literal["auto", "cpu", "mlx", "tinygrad"], _worker("What computes; auto prefers a GPU.")] = "auto"
    device: Annotated[str | None, _worker("One from `shardctl doctor`; by default the engine's best.")] = None
    threads: Annotated[int | None, _worker("For each worker; by default its share of the cores.", min=1, max=1024)] = (
        None
    )
    memory: Annotated[str | None, _worker("For each worker, like 8GB; by default its share of what is free.")] = None
    mlx_distributed: Annotated[
        bool, _worker("Let mlx workers be tensor-parallel, over MLX's own unencrypted links.", "--mlx-distributed")
    ] = False


@dataclass(frozen=True)
class AnswerOptions:
    max_tokens: Annotated[int | None, _answer("The longest answer; by default until the context is full.")] = None
    temperature: Annotated[float | None, _answer("0 is greedy. The default is 0.7.")] = None
    top_p: Annotated[float | None, _answer("Sample from the likeliest tokens that add up to this.")] = None
    top_k: Annotated[int | None, _answer("Sample from this many of the likeliest tokens.")] = None
    min_p: Annotated[float | None, _answer("Leave out tokens less likely than this share of the best.")] = None
    seed: Annotated[int | None, _answer("The same seed gives the same answer.")] = None
    stop: Annotated[list[str] | None, _answer("End before this text. May be repeated.")] = None
    system: Annotated[str | None, _answer("A system message.")] = None
    raw: Annotated[bool, _answer("Continue the prompt as it is, without the chat template.", "--raw")] = False
    think: Annotated[bool | None, _answer("Let a model that can think do so first, or not.", "--think/--no-think")] = (
        None
    )
    no_prefix_cache: Annotated[bool, _answer("Neither reuse nor keep a prefix.", "--no-prefix-cache")] = False
    no_kv_cache: Annotated[bool, _answer("Compute everything at each step, to cross-check.", "--no-kv-cache")] = False
    json: Annotated[bool, _answer("Print the whole reply as JSON.", "--json")] = False

    def __post_init__(self) -> None:
        if self.raw and self.system is not None:
            raise InvalidRequestError("--system needs the chat template, which --raw turns off.")
        parse_options(self.keywords())  # a mistake should not cost the loading of a model

    def keywords(self) -> GenerateKwargs:
        return GenerateKwargs(
            max_tokens=self.max_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            min_p=self.min_p,
            seed=self.seed,
            stop=self.stop,
            thinking=self.think,
            prefix_cache=not self.no_prefix_cache,
            kv_cache=not self.no_kv_cache,
        )


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of each dataclass parameter in its place."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {name: p.annotation for name, p in own.items() if dataclasses.is_dataclass(p.annotation)}

    @functools.wraps(command)
    def gathered(**values: Any) -> None:
        built = {
            name: group(*(values.pop(f.name) for f in dataclasses.fields(group))) for name, group in groups.items()
        }
        command(**built, **values)

    flat = [
        parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name in own
        for parameter in (inspect.signature(groups[name]).parameters.values() if name in groups else [own[name]])
    ]
    gathered.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    gathered.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return gathered
