"""What dialects share: reading a request's fields, and the kinds of reply."""

import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from shardctl.client.gateway.completion import RequestContext
from shardctl.shared.errors import InvalidRequestError, ShardctlError

Json = dict[str, Any]

SSE, NDJSON = "text/event-stream", "application/x-ndjson"
ANY = object()

_Fields = TypeVar("_Fields", bound=Struct)


@dataclass(frozen=True)
class StreamedBody:
    """`failure` writes an error that comes too late to be a status."""

    media_type: str
    chunks: AsyncIterator[bytes]
    failure: Callable[[ShardctlError], bytes]


@dataclass(frozen=True)
class RawBody:
    media_type: str
    content: bytes


Handler = Callable[[Json, RequestContext], Awaitable[Json | StreamedBody | RawBody]]


def parse_fields(
    kind: type[_Fields], body: Json, harmless: Mapping[str, object] | None = None, within: str = ""
) -> _Fields:
    """Null is absent. Any field that `kind` lacks might change the answer, unless `harmless` has it with that value."""
    given = {name: value for name, value in body.items() if value is not None}
    for name in sorted(given.keys() - set(kind.__struct_fields__)):
        if harmless is None or name not in harmless:
            raise InvalidRequestError(f"The field {within}{name:.80} is not supported.")
        if harmless[name] is not ANY and given[name] != harmless[name]:
            only = msgspec.json.encode(harmless[name]).decode()
            raise InvalidRequestError(f"The field {within}{name} is supported only as {only}.")
    return convert(given, kind, within)


def convert(value: object, kind: type[_Fields], within: str = "") -> _Fields:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise InvalidRequestError(f"The request is not valid: {error}.".replace("`$.", f"`{within}")) from None


def without_effect(*names: str) -> dict[str, object]:
    return dict.fromkeys(names, ANY)


def sse_event(data: Json, is_named: bool = False) -> bytes:
    name = f"event: {data['type']}\n".encode() if is_named else b""
    return b"%sdata: %s\n\n" % (name, msgspec.json.encode(data))


def ndjson_line(data: Json) -> bytes:
    return msgspec.json.encode(data) + b"\n"


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def spelt(spelling: bytes, logprob: float) -> Json:
    """A token's log-probability as OpenAI and Ollama give it. JSON has no infinity."""
    return {"token": spelling.decode(errors="replace"), "logprob": max(logprob, -9999.0), "bytes": list(spelling)}
