"""What `Client` and `AsyncClient` share: everything but the waiting."""

import itertools
import math
import secrets
import threading
import weakref
from array import array
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial
from typing import Any

import msgspec

from shardctl.client.connection import Connection
from shardctl.client.core.generation import Generation
from shardctl.client.core.requests import ControlMessage, ControlRequest
from shardctl.client.embedding import EmbeddingBatch, EmbeddingInput
from shardctl.client.keywords import GenerateKwargs, Prompt, parse_answer_format, parse_options
from shardctl.client.replies import Reply
from shardctl.client.waiting import parse_timeout
from shardctl.shared.errors import InvalidRequestError, ProtocolError
from shardctl.shared.net.address import DEFAULT_ADDRESS, Address
from shardctl.shared.net.keys import Key
from shardctl.shared.protocol.messages import CancelRequest, Detokenize, GetStatus
from shardctl.shared.protocol.options import MAX_COUNTED_TOKENS
from shardctl.shared.protocol.pictures import take_pictures
from shardctl.shared.protocol.status import ModelStatus, Status, TokenizerInfo

_MAX_REQUEST_ID_LENGTH = 100
_MAX_MODEL_NAME_LENGTH = 4096
_FINISHED_RESULTS_KEPT = 4096


class BaseClient:
    """The base of `Client` and `AsyncClient`: a connection, and the generations on it by their request ids."""

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        key: str | None = None,
        *,
        connect_timeout: float | None = 5.0,
        reconnect_timeout: float | None = 60.0,
    ) -> None:
        """A call fails if no broker answers within `connect_timeout`, or a lost one within `reconnect_timeout`."""
        self._connection = Connection(
            key=Key.parse(key) if key else None,
            connect_timeout=parse_timeout(connect_timeout),
            reconnect_timeout=parse_timeout(reconnect_timeout),
            address=Address.parse(address),
        )
        weakref.finalize(self, self._connection.begin_closing).atexit = False
        self._lock = threading.Lock()
        self._generations: dict[str, Generation] = {}
        self._submitted: deque[tuple[str, Generation]] = deque()  # those from `submit`, oldest first
        self._request_numbers = itertools.count()
        self._batches: set[EmbeddingBatch] = set()

    def _start(
        self,
        prompt: Prompt,
        keywords: GenerateKwargs,
        *,
        echo: bool = False,
        spell: bool = False,
        continues: bool = False,
        user: str | None = None,
        group: str | None = None,
        pictures: tuple[bytes, ...] = (),
    ) -> tuple[str, Generation]:
        """Check and send a request. Return it with the request id that the caller knows it by.

        `pictures` are for a chat that has been through `take_pictures` already.
        """
        name = keywords.get("request_id") or secrets.token_hex(8)
        if not isinstance(name, str) or len(name) > _MAX_REQUEST_ID_LENGTH or not name.isprintable():
            raise InvalidRequestError(f"request_id must be at most {_MAX_REQUEST_ID_LENGTH} printable characters.")
        options = parse_options(keywords, echo=echo, spell=spell)
        timeout = parse_timeout(keywords.get("timeout"))
        answer_format = parse_answer_format(prompt, keywords, continues)
        if answer_format.is_chat and not pictures:
            prompt, pictures = take_pictures(prompt)
        generation = Generation(
            # Numbered on the wire, so that late events of an earlier request of this name are not taken for its own.
            id=f"{name}#{next(self._request_numbers)}",
            prompt=prompt,
            options=options,
            answer_format=answer_format,
            wants_logprobs=keywords.get("logprobs") is not False,
            nonce=secrets.token_hex(10),
            pictures=pictures,
        )
        generation.user = user
        generation.group = group
        with self._lock:
            if name in self._generations and not self._generations[name].is_over:
                raise InvalidRequestError(f"The request {name!r} is still running. Choose another request_id.")
            self._connection.submit(generation, timeout)
            self._generations[name] = generation
        return name, generation

    def _batch(self, request: EmbeddingInput, model: ModelStatus, user: str | None = None) -> "closing[EmbeddingBatch]":
        return closing(EmbeddingBatch(request, model, self._connection, self._batches, user))

    def _submit(self, prompt: Prompt, keywords: GenerateKwargs) -> str:
        name, generation = self._start(prompt, keywords)
        with self._lock:
            self._submitted.append((name, generation))
            while len(self._submitted) > _FINISHED_RESULTS_KEPT:
                _, oldest = self._submitted[0]
                if not oldest.is_over:
                    break
                self._forget(*self._submitted.popleft())
        return name

    def _end(self, name: str, generation: Generation) -> None:
        """Forget a generation, and cancel it if it still runs."""
        if not generation.is_over:
            self._connection.abandon(generation)
        self._forget(name, generation)

    def _forget(self, name: str, generation: Generation) -> None:
        if self._generations.get(name) is generation:
            self._generations.pop(name, None)

    def _result(self, request_id: str) -> Reply:
        generation = self._generations.get(request_id)
        if generation is None:
            raise InvalidRequestError(f"This client has no request {request_id!r}.")
        return generation.reply()

    def _cancel(self, request_id: str) -> None:
        if generation := self._generations.get(request_id):
            self._connection.cancel(generation)

    def _call(
        self,
        message: Callable[[str], ControlMessage] = GetStatus,
        timeout: float = math.inf,
        payload: bytes | None = None,
    ) -> ControlRequest:
        """Send a control request. `message` makes it from its id."""
        call = ControlRequest(message(f"call#{next(self._request_numbers)}"), payload)
        self._connection.submit(call, timeout)
        return call

    def _call_detokenize(self, tokens: Iterable[int], model: str | None) -> ControlRequest:
        try:
            ids = array("i", list(tokens))
        except (TypeError, OverflowError):
            raise InvalidRequestError("tokens must be a list of token ids.") from None
        if len(ids) > MAX_COUNTED_TOKENS:
            raise InvalidRequestError(f"At most {MAX_COUNTED_TOKENS:,} tokens can be detokenized, not {len(ids):,}.")
        return self._call(partial(Detokenize, model=check_model_name(model)), payload=ids.tobytes())

    def _call_cancel_request(self, id: int) -> ControlRequest:
        if type(id) is not int or not 0 <= id < 2**31:
            raise InvalidRequestError(f"There is no open request {id!r:.80}. `shardctl status` lists them.")
        return self._call(partial(CancelRequest, request=id))


def check_model_name(name: str | None) -> str | None:
    """The broker drops a message that it cannot read, so its answer would never come."""
    if name is not None and not (isinstance(name, str) and name.isprintable() and len(name) <= _MAX_MODEL_NAME_LENGTH):
        raise InvalidRequestError(f"model must be the name of a served model, not {name!r:.80}.")
    return name


def tokenizer_of(call: ControlRequest) -> TokenizerInfo:
    if tokenizer := call.reply().tokenizer:
        return tokenizer
    raise ProtocolError("The broker answered without a tokenizer.")


def status_as_dict(status: Status) -> dict[str, Any]:
    """Convert by way of JSON, so that the result has lists wherever `shardctl status --json` does."""
    return msgspec.json.decode(msgspec.json.encode(status), type=dict[str, Any])
