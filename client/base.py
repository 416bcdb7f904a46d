"""What `Client` and `AsyncClient` share: everything but the waiting."""

import itertools
import math
import secrets
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import msgspec

from shardctl.client.connection import Connection
from shardctl.client.core.generation import Generation
from shardctl.client.core.requests import ControlRequest
from shardctl.client.keywords import GenerateKwargs, Prompt, parse_answer_format, parse_options
from shardctl.client.replies import Reply
from shardctl.client.waiting import parse_timeout
from shardctl.shared.errors import InvalidRequestError
from shardctl.shared.net.address import DEFAULT_ADDRESS, Address
from shardctl.shared.net.keys import Key
from shardctl.shared.protocol.messages import AdminCommand, GetStatus
from shardctl.shared.protocol.status import Status

_MAX_REQUEST_ID_LENGTH = 100
_FINISHED_RESULTS_KEPT = 4096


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
        self._named: dict[str, Generation] = {}
        self._oldest_first: deque[tuple[str, Generation]] = deque()
        self._numbers = itertools.count()

    def _start(
        self, prompt: Prompt, keywords: GenerateKwargs, *, continues: bool = False, **switches: bool
    ) -> tuple[str, Generation]:
        name = keywords.get("request_id") or secrets.token_hex(8)
        if not isinstance(name, str) or len(name) > _MAX_REQUEST_ID_LENGTH or not name.isprintable():
            raise InvalidRequestError(f"request_id must be at most {_MAX_REQUEST_ID_LENGTH} printable characters.")
        options, timeout = parse_options(keywords, **switches), parse_timeout(keywords.get("timeout"))
        # Numbered on the wire, so that late events of an earlier request of this name are not taken for its own.
        id, form = f"{name}#{next(self._numbers)}", parse_answer_format(prompt, keywords, continues)
        transcript = Generation(id, prompt, options, form, keywords.get("logprobs") is not False, secrets.token_hex(10))
        with self._lock:
            if name in self._named and not self._named[name].is_over:
                raise InvalidRequestError(f"The request {name!r} is still running. Choose another request_id.")
            self._connection.submit(transcript, timeout)
            self._named[name] = transcript
        return name, transcript

    def _submit(self, prompt: Prompt, keywords: GenerateKwargs) -> str:
        name, transcript = self._start(prompt, keywords)
        with self._lock:
            self._oldest_first.append((name, transcript))
            while len(self._oldest_first) > _FINISHED_RESULTS_KEPT and self._oldest_first[0][1].is_over:
                self._forget(*self._oldest_first.popleft())
        return name

    def _end(self, name: str, transcript: Generation) -> None:
        if not transcript.is_over:
            self._connection.abandon(transcript)
        self._forget(name, transcript)

    def _forget(self, name: str, transcript: Generation) -> None:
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

    def _call(
        self, message: Callable[[str], GetStatus | AdminCommand] = GetStatus, timeout: float = math.inf
    ) -> ControlRequest:
        call = ControlRequest(message(f"call#{next(self._numbers)}"))
        self._connection.submit(call, timeout)
        return call


def status_as_dict(status: Status) -> dict[str, Any]:
    """Through JSON, so that it has lists wherever `shardctl status --json` does."""
    return msgspec.json.decode(msgspec.json.encode(status), type=dict[str, Any])
