"""What a route's handler takes and returns."""

from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from shardctl.client.gateway.completion import RequestContext
from shardctl.shared.errors import ShardctlError

Json = dict[str, Any]

SSE = "text/event-stream"
NDJSON = "application/x-ndjson"


@dataclass(frozen=True)
class StreamedBody:
    """A response body that is sent in chunks, as they are made."""

    media_type: str
    chunks: AsyncIterator[bytes]
    error_chunk: Callable[[ShardctlError], bytes]  # for an error that comes too late to be an HTTP status
    filler: Callable[[], bytes] | None = lambda: b": waiting\n\n"  # breaks a long silence; by default, an SSE comment


@dataclass(frozen=True)
class RawBody:
    """A response body that is already encoded."""

    media_type: str
    content: bytes


Handler = Callable[[Json, RequestContext], Awaitable[Json | StreamedBody | RawBody]]


def sse_event(data: Json, is_named: bool = False) -> bytes:
    """Encode a server-sent event. A named one takes its name from its `type`."""
    name = f"event: {data['type']}\n".encode() if is_named else b""
    return b"%sdata: %s\n\n" % (name, msgspec.json.encode(data))


def ndjson_line(data: Json) -> bytes:
    return msgspec.json.encode(data) + b"\n"
