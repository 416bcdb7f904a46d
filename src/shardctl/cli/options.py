"""Options that several commands share, in groups. A command takes a group as one parameter."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from msgspec.structs import replace

from shardctl.cli.documents import FileFormat
from shardctl.cli.own_key import own_key_if_needed
from shardctl.cli.picture_files import read_picture
from shardctl.client.admin import AdminClient
from shardctl.client.keywords import GenerateKwargs, parse_options
from shardctl.client.loading import LoadKwargs, parse_serve_options
from shardctl.shared.errors import AuthenticationError, BrokerError, InvalidRequestError
from shardctl.shared.models.aliases import model_name
from shardctl.shared.net.address import DEFAULT_ADDRESS, DEFAULT_PORT
from shardctl.shared.net.keys import Key
from shardctl.shared.protocol.options import ServeOptions
from shardctl.worker_group import gpus_with_own_memory

if TYPE_CHECKING:
    from shardctl.worker.engines.base import Device

LogLevel = Annotated[Literal["debug", "info", "warning", "off"], typer.Option(help="What to log to standard error.")]
MODEL_HELP = "A Hugging Face id (REPO:QUANT for GGUF) or URL, an alias from `shardctl models`, a folder or a GGUF file."

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Supervised = Annotated[bool, typer.Option("--supervised", hidden=True)]
InputDash = Annotated[
    Literal["-"] | None, typer.Argument(metavar="[-]", help="Send standard input too, after the prompt.")
]
FormatOption = Annotated[FileFormat, typer.Option(help="The file's format; auto decides by its name and first lines.")]
FieldOption = Annotated[str, typer.Option(help="The key that holds the text in JSON Lines.")]
ServedModelOption = Annotated[
    str | None, typer.Option(help="The model to use; by default the first that generates text.")
]


def panel(title: str) -> Callable[..., Any]:
    """Return a maker of options that `--help` lists under this title."""

    def option(help: str, *names: str, **settings: Any) -> Any:
        return typer.Option(*names, help=help, rich_help_panel=title, **settings)

    return option


_broker = panel("Broker")
_listen = panel("Listening")
_http = panel("HTTP")
_model = panel("Model")
_worker = panel("Workers")
_answer = panel("Answer")


@dataclass(frozen=True)
class BrokerOptions:
    """The flags that say which broker to connect to, and with what key."""

    broker: Annotated[
        str | None,
        _broker(
            f"HOST:PORT; by default {DEFAULT_ADDRESS}. With a key, the broker is also looked for on the local network.",
            envvar="SHARDCTL_BROKER",
        ),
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
        if self.broker:
            return self.broker
        if not key:
            return DEFAULT_ADDRESS
        from shardctl.shared.net.discovery import find_broker

        if found := find_broker(Key.parse(key)):
            return str(found)
        raise BrokerError(
            "No broker for this key was found on this machine or the local network. Name it with --broker."
        )

    def connect(self, connect_timeout: float = 5) -> AdminClient:
        """Without a key, a broker that asks for one is offered this machine's own."""
        key = self.read_key() or own_key_if_needed(self.address, connect_timeout)
        return AdminClient(self.address, key, connect_timeout=connect_timeout)


@dataclass(frozen=True)
class ListenOptions:
    """The flags that say where a broker listens."""

    host: Annotated[str, _listen("The address to listen on. Any but loopback makes keys required.")] = "127.0.0.1"
    port: Annotated[
        int, _listen("The port to listen on; the token stream uses the next. 0 picks a free one.", min=0, max=65533)
    ] = DEFAULT_PORT
    require_key: Annotated[bool, _listen("Ask for keys on loopback too.", "--require-key")] = False
    http: Annotated[bool, _listen("Serve the HTTP APIs and the web page too.", "--http/--no-http")] = True
    announce: Annotated[
        bool,
        _listen(
            "Announce this broker on the local network, so that a key finds it. Not on loopback.",
            "--announce/--no-announce",
        ),
    ] = True


@dataclass(frozen=True)
class HttpOptions:
    """The flags of a gateway."""

    http_host: Annotated[
        str | None, _http("The address to serve HTTP on. Any but loopback makes the client key required.")
    ] = None
    http_port: Annotated[
        int | None, _http("The HTTP port; by default the broker's port plus 2. 0 picks a free one.", min=0, max=65535)
    ] = None
    allow_origin: Annotated[list[str] | None, _http("Let pages at this origin call the APIs. May be repeated.")] = None
    tls_cert: Annotated[Path | None, _http("A certificate chain in PEM, for HTTPS.")] = None
    tls_key: Annotated[Path | None, _http("The certificate's private key, unless it is in the same file.")] = None
    default_model: Annotated[
        str | None, _http("The model for requests of its kind that name none; by default the first.")
    ] = None
    response_timeout: Annotated[float, _http("Seconds that an answer may take in all.", min=0.001)] = 600


@dataclass(frozen=True)
class ModelOptions:
    """The flags that say which model to serve, and how."""

    model: Annotated[str | None, _model(MODEL_HELP)] = None
    revision: Annotated[str | None, _model("A branch, tag or commit on the Hub.")] = None
    dtype: Annotated[
        Literal["auto", "f32", "f16", "bf16", "q8", "q4"], _model("How weights are stored; auto is as published.")
    ] = "auto"
    context: Annotated[
        int | None,
        _model("The most tokens in a prompt and its answer; by default up to 32768, or 8192 if memory is short."),
    ] = None
    kv_tokens: Annotated[int | None, _model("Tokens of KV cache for all requests; by default two contexts.")] = None
    stages: Annotated[int | None, _model("How many pipeline stages; fewer if there are too few workers.")] = None
    tensor_parallel: Annotated[int | None, _model("How many workers compute each stage together.")] = None
    replicas: Annotated[int | None, _model("How many copies of the model; by default as many as fit.")] = None
    optimize: Annotated[
        Literal["latency", "throughput"], _model("Place the model for one stream's speed, or for the total under load.")
    ] = "latency"
    draft: Annotated[
        str, _model("Speculation: auto needs no second model; off; or a small model of the same family that guesses.")
    ] = "auto"
    mmproj: Annotated[
        str, _model("The vision tower of a GGUF model; auto takes the file beside it, and off serves text alone.")
    ] = "auto"
    adapter: Annotated[str | None, _model("A LoRA adapter in PEFT's format: a folder, or a Hub id.")] = None

    def serve_options(self, name: str) -> ServeOptions:
        """A path stays as it was typed, which is then the model's id."""
        return replace(parse_serve_options(name, self.keywords()), name=model_name(name))

    def keywords(self) -> LoadKwargs:
        return LoadKwargs(
            revision=self.revision,
            dtype=self.dtype,
            context=self.context,
            kv_tokens=self.kv_tokens,
            stages=self.stages,
            tensor_parallel=self.tensor_parallel,
            replicas=self.replicas,
            optimize=self.optimize,
            draft=self.draft,
            mmproj=self.mmproj,
            adapter=self.adapter,
        )


@dataclass(frozen=True)
class WorkerOptions:
    """The flags that say what a worker computes with."""

    engine: Annotated[Literal["auto", "cpu", "mlx", "tinygrad"], _worker("The compute engine; auto prefers a GPU.")] = (
        "auto"
    )
    device: Annotated[str | None, _worker("A device from `shardctl doctor`; by default the engine's best.")] = None
    threads: Annotated[
        int | None, _worker("Threads for each worker; by default its share of the cores.", min=1, max=1024)
    ] = None
    memory: Annotated[
        str | None, _worker("Memory for each worker, like 8GB; by default its share of what is free.")
    ] = None
    mlx_distributed: Annotated[
        bool, _worker("Let mlx workers be tensor-parallel, over MLX's own unencrypted links.", "--mlx-distributed")
    ] = False
    with_cpu: Annotated[
        bool | None,
        _worker(
            "Put the layers that a GPU cannot hold on the processor. On by default, unless other options say how the "
            "machine is divided.",
            "--with-cpu/--no-cpu",
        ),
    ] = None

    def gpus_to_combine(self, is_divided_by_hand: bool) -> list["Device"]:
        """The GPUs that are to work together with the processor. Without any, a worker is one process on one device."""
        has_chosen = is_divided_by_hand or self.engine != "auto" or self.device is not None or self.memory is not None
        is_wanted = not has_chosen if self.with_cpu is None else self.with_cpu
        return gpus_with_own_memory(self.engine, self.device) if is_wanted else []


@dataclass(frozen=True)
class AnswerOptions:
    """The flags that say how to answer a prompt."""

    max_tokens: Annotated[int | None, _answer("The longest answer; by default until the context is full.")] = None
    temperature: Annotated[float | None, _answer("0 is greedy. The default is the model's own, or 0.7.")] = None
    top_p: Annotated[float | None, _answer("Sample from the likeliest tokens that add up to this.")] = None
    top_k: Annotated[int | None, _answer("Sample from this many of the likeliest tokens.")] = None
    min_p: Annotated[float | None, _answer("Leave out tokens less likely than this share of the best.")] = None
    seed: Annotated[int | None, _answer("The same seed gives the same answer.")] = None
    stop: Annotated[list[str] | None, _answer("End before this text. May be repeated.")] = None
    system: Annotated[str | None, _answer("A system message.")] = None
    image: Annotated[
        list[str] | None, _answer("A picture for the prompt, or a chat's first. May be repeated.", metavar="FILE")
    ] = None
    raw: Annotated[bool, _answer("Continue the prompt as it is, without the chat template.", "--raw")] = False
    think: Annotated[
        bool | None, _answer("Whether a reasoning model thinks before it answers.", "--think/--no-think")
    ] = None
    no_prefix_cache: Annotated[bool, _answer("Neither read nor fill the prefix cache.", "--no-prefix-cache")] = False
    no_kv_cache: Annotated[
        bool, _answer("Recompute every token at each step, to check the KV cache.", "--no-kv-cache")
    ] = False
    no_speculate: Annotated[bool, _answer("Give the same answer without drafts.", "--no-speculate")] = False
    json: Annotated[bool, _answer("Print the whole reply as JSON.", "--json")] = False

    def __post_init__(self) -> None:
        if self.raw and self.system is not None:
            raise InvalidRequestError("--system needs the chat template, which --raw turns off.")
        if self.raw and self.image:
            raise InvalidRequestError("--image needs the chat template, which --raw turns off.")
        # A mistake should not cost the loading of a model.
        parse_options(self.keywords())
        _ = self.pictures

    @functools.cached_property
    def pictures(self) -> tuple[bytes, ...]:
        return tuple(map(read_picture, self.image or ()))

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
            speculate=not self.no_speculate,
        )


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap a command so that Typer sees the fields of each dataclass parameter as parameters of their own."""
    groups: dict[str, Any] = {}
    flattened: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if dataclasses.is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            flattened += inspect.signature(groups[name]).parameters.values()
        else:
            flattened.append(parameter)

    @functools.wraps(command)
    def wrapper(**values: Any) -> None:
        built = {}
        for name, group in groups.items():
            built[name] = group(**{field.name: values.pop(field.name) for field in dataclasses.fields(group)})
        command(**built, **values)

    # Keyword-only, so that one without a default may follow one with.
    parameters = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in flattened]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper
