"""What `Client` and `AsyncClient` share: everything but the waiting."""

import itertools
import math
import secrets
import threading
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import msgspec

from shardctl.client.connection import Connection
from shardctl.client.core.exchange import Call
from shardctl.client.core.transcript import Transcript
from shardctl.client.replies import Reply
from shardctl.client.waiting import parse_timeout
from shardctl.shared.address import DEFAULT_ADDRESS, Address
from shardctl.shared.codec import pack
from shardctl.shared.errors import InvalidRequestError
from shardctl.shared.keys import Key
from shardctl.shared.messages import Drain, GetStatus
from shardctl.shared.options import Options
from shardctl.shared.status import Status

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]

_MAX_REQUEST_ID_LENGTH = 100
_FINISHED_RESULTS_KEPT = 4096


class Keywords(TypedDict, total=False):
    """The keywords of `generate`, `stream` and `submit`. None means the default. docs/python.md explains each."""

    model: str | None
    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    logprobs: bool | None
    top_logprobs: int | None
    ignore_eos: bool | None
    prefix_cache: bool | None
    kv_cache: bool | None
    request_id: str | None
    timeout: float | None


class BaseClient:
    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        key: str | None = None,
        *,
        connect_timeout: float | None = 5.0,
        reconnect_timeout: float | None = 60.0,
    ) -> None:
        """A call fails if no broker answers within `connect_timeout`, or a lost one within `reconnect_timeout`."""
        parsed = Key.parse(key) if key else None
        timeouts = parse_timeout(connect_timeout), parse_timeout(reconnect_timeout)
        self._connection = Connection(Address.parse(address), parsed, *timeouts)
        weakref.finalize(self, self._connection.begin_closing).atexit = False
        self._lock = threading.Lock()
        self._named: dict[str, Transcript] = {}
        self._oldest_first: deque[tuple[str, Transcript]] = deque()
        self._numbers = itertools.count()

    def _start(self, prompt: Prompt, keywords: Keywords, *, echo: bool = False) -> tuple[str, Transcript]:
        name = keywords.get("request_id") or secrets.token_hex(8)
        if not isinstance(name, str) or len(name) > _MAX_REQUEST_ID_LENGTH or not name.isprintable():
            raise InvalidRequestError(f"request_id must be at most {_MAX_REQUEST_ID_LENGTH} printable characters.")
        options, timeout = parse_options(keywords, echo), parse_timeout(keywords.get("timeout"))
        # Numbered on the wire, so that late events of an earlier request of this name are not taken for its own.
        transcript = Transcript(f"{name}#{next(self._numbers)}", prompt, options, keywords.get("logprobs") is not False)
        with self._lock:
            if name in self._named and not self._named[name].is_over:
                raise InvalidRequestError(f"The request {name!r} is still running. Choose another request_id.")
            self._connection.ask(transcript, timeout)
            self._named[name] = transcript
        return name, transcript

    def _submit(self, prompt: Prompt, keywords: Keywords) -> str:
        name, transcript = self._start(prompt, keywords)
        with self._lock:
            self._oldest_first.append((name, transcript))
            while len(self._oldest_first) > _FINISHED_RESULTS_KEPT and self._oldest_first[0][1].is_over:
                self._forget(*self._oldest_first.popleft())
        return name

    def _end(self, name: str, transcript: Transcript) -> None:
        if not transcript.is_over:
            self._connection.abandon(transcript)
        self._forget(name, transcript)

    def _forget(self, name: str, transcript: Transcript) -> None:
        if self._named.get(name) is transcript:
            self._named.pop(name, None)

    def _result(self, request_id: str) -> Reply:
        transcript = self._named.get(request_id)
        if transcript is None:
            raise InvalidRequestError(f"This client has no request {request_id!r}.")
        return transcript.reply()

    def _cancel(self, request_id: str) -> None:
        if transcript := self._named.get(request_id):
            self._connection.cancel(transcript)

    def _call(self, drain: str | None = None, timeout: float = math.inf) -> Call:
        id = f"call#{next(self._numbers)}"
        call = Call(GetStatus(id) if drain is None else Drain(id, drain))
        self._connection.ask(call, timeout)
        return call


def as_dict(status: Status) -> dict[str, Any]:
    """Through JSON, so that it has lists wherever `shardctl status --json` does."""
    return msgspec.json.decode(msgspec.json.encode(status), type=dict[str, Any])


def parse_options(keywords: Keywords, echo: bool = False) -> Options:
    if unknown := sorted(keywords.keys() - Keywords.__optional_keys__):
        raise InvalidRequestError(f"There is no option {unknown[0]!r}.")
    given = {name: value for name, value in keywords.items() if value is not None and name in Options.__struct_fields__}
    options = Options(**{name: _parse_option(name, value) for name, value in given.items()}, echo=echo)
    options.check()
    return options


def _parse_option(name: str, value: object) -> Any:
    try:
        if name == "stop" and isinstance(value, str):
            value = [value]
        if name == "logit_bias" and isinstance(value, Mapping):
            value = [(int(token), bias) for token, bias in value.items()]
        # By way of the wire's own encoding, so that whatever cannot be sent is refused here.
        return getattr(msgspec.msgpack.decode(pack({name: value}), type=Options), name)
    except (ValueError, TypeError, OverflowError) as error:
        raise InvalidRequestError(f"{name} is not valid: {str(error).partition(' - at ')[0]}.") from None
