"""One HTTP request, from its key to its last byte. If the client leaves, its work in the cluster is cancelled."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import closing

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from shardctl.client.gateway.client_pool import ClientPool
from shardctl.client.gateway.completion import RequestContext
from shardctl.client.gateway.errors import HttpError, status_of
from shardctl.client.gateway.handlers import SSE, Handler, Json, RawBody, StreamedBody
from shardctl.client.gateway.origin_check import presented_key
from shardctl.client.gateway.settings import MAX_BODY_BYTES
from shardctl.shared.byte_sizes import format_bytes
from shardctl.shared.errors import InvalidRequestError, ShardctlError

log = logging.getLogger(__name__)

ErrorFormatter = Callable[[ShardctlError], Json]

_BODY_SECONDS = 60
# Proxies give up on a silent stream, and a long prompt or a failover is silent.
_KEEP_ALIVE_SECONDS = 15
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "5"}}


def error_response(error: ShardctlError, shape: ErrorFormatter) -> Response:
    status = status_of(error)
    return Response(msgspec.json.encode(shape(error)), status, _HEADERS.get(status), "application/json")


class HandlerResponse(Response):
    def __init__(self, request: Request, handler: Handler, shape: ErrorFormatter, clusters: ClientPool) -> None:
        super().__init__()
        self._request = request
        self._handler = handler
        self._shape = shape
        self._clusters = clusters

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            cluster = await self._clusters.admit(presented_key(self._request.headers))
            body = await self._read_body()
        except ShardctlError as error:
            await error_response(error, self._shape)(scope, receive, send)
            return
        except ClientDisconnect:
            return
        with closing(RequestContext(cluster)) as conversation:
            replying = asyncio.create_task(self._reply(body, conversation, scope, receive, send))
            leaving = asyncio.create_task(_until_gone(receive))
            try:
                await asyncio.wait([replying, leaving], return_when=asyncio.FIRST_COMPLETED)
            finally:
                replying.cancel()
                leaving.cancel()
            if replying.done() and not replying.cancelled():
                replying.result()

    async def _read_body(self) -> Json:
        """Whatever its content type, since curl calls JSON a form."""
        if self._request.method != "POST":
            return dict(self._request.path_params)
        content = bytearray()
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                async for piece in self._request.stream():
                    content += piece
                    if len(content) > MAX_BODY_BYTES:
                        raise HttpError(413, f"The request is over the limit of {format_bytes(MAX_BODY_BYTES)}.")
            return msgspec.json.decode(content.removeprefix(b"\xef\xbb\xbf"), type=Json)
        except TimeoutError:
            raise HttpError(408, f"The request did not arrive within {_BODY_SECONDS} s.") from None
        except (ValueError, RecursionError) as error:
            raise InvalidRequestError(f"The request must be a JSON object: {error}.") from None

    async def _reply(
        self, body: Json, conversation: RequestContext, scope: Scope, receive: Receive, send: Send
    ) -> None:
        try:
            reply = await self._handler(body, conversation)
        except Exception as error:
            await error_response(_known(error), self._shape)(scope, receive, send)
            return
        if isinstance(reply, StreamedBody):
            await _stream(reply, send)
            return
        plain = reply if isinstance(reply, RawBody) else RawBody("application/json", msgspec.json.encode(reply))
        await Response(plain.content, media_type=plain.media_type)(scope, receive, send)


async def _stream(stream: StreamedBody, send: Send) -> None:
    async def write(chunk: bytes, is_last: bool = False) -> None:
        await send({"type": "http.response.body", "body": chunk, "more_body": not is_last})

    async def keep_alive() -> None:
        while stream.media_type == SSE:
            await asyncio.sleep(_KEEP_ALIVE_SECONDS)
            await write(b": waiting\n\n")

    headers = {b"content-type": stream.media_type.encode(), b"cache-control": b"no-cache", b"x-accel-buffering": b"no"}
    await send({"type": "http.response.start", "status": 200, "headers": list(headers.items())})
    keeping_alive, ending = asyncio.create_task(keep_alive()), b""
    try:
        async for chunk in stream.chunks:
            await write(chunk)
    except Exception as error:
        ending = stream.failure(_known(error))
    finally:
        keeping_alive.cancel()
    await write(ending, is_last=True)


async def _until_gone(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _known(error: Exception) -> ShardctlError:
    if isinstance(error, ShardctlError):
        return error
    log.error("a request failed", exc_info=error)
    return ShardctlError("The gateway failed at this request. Its log has the details.")
