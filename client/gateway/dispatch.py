"""Runs one HTTP request, from its key to its last byte."""

import asyncio
import hashlib
import logging
from collections.abc import Callable
from contextlib import closing
from functools import partial

import msgspec
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from shardctl.client.gateway.client import GatewayClient
from shardctl.client.gateway.client_pool import ClientPool
from shardctl.client.gateway.completion import RequestContext
from shardctl.client.gateway.errors import HttpError, status_of
from shardctl.client.gateway.handlers import Handler, Json, RawBody, StreamedBody
from shardctl.client.gateway.ignored_fields import IgnoredFields
from shardctl.client.gateway.request_body import BodyBudget, read_json
from shardctl.shared.errors import ShardctlError

log = logging.getLogger(__name__)

# Writes an error as one API's clients expect it.
ErrorFormatter = Callable[[ShardctlError], Json]

DROPPED_MESSAGES_HEADER = "x-shardctl-dropped-messages"

# Proxies give up on a silent stream, and a long prompt, a failover or a model that loads is silent.
_KEEP_ALIVE_SECONDS = 15
_HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "5"}}


def error_response(error: ShardctlError, format_error: ErrorFormatter) -> Response:
    status = status_of(error)
    return Response(
        content=msgspec.json.encode(format_error(error)),
        status_code=status,
        headers=_HEADERS_BY_STATUS.get(status),
        media_type="application/json",
    )


class HandlerResponse(Response):
    """A response that runs its handler while it is being sent, so that a disconnect cancels the work at any point."""

    def __init__(
        self,
        request: Request,
        handler: Handler,
        format_error: ErrorFormatter,
        clients: ClientPool,
        ignored_fields: IgnoredFields,
        bodies: BodyBudget,
    ) -> None:
        super().__init__()
        self._request = request
        self._handler = handler
        self._format_error = format_error
        self._clients = clients
        self._ignored_fields = ignored_fields
        self._bodies = bodies

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            client = await self._clients.authenticate(self._request.headers)
            with self._bodies.share() as on_size:
                await self._serve(client, await self._read_body(on_size), scope, receive, send)
        except ShardctlError as error:
            await error_response(error, self._format_error)(scope, receive, send)
        except ClientDisconnect:
            return

    async def _serve(self, client: GatewayClient, body: Json, scope: Scope, receive: Receive, send: Send) -> None:
        """Reply, unless the sender hangs up first. A handler's error is part of the reply."""
        operator = partial(self._clients.operator, self._request.headers)
        with closing(RequestContext(client, _take_user(self._request, body), operator)) as context:
            reply_task = asyncio.create_task(self._reply(body, context, scope, receive, send))
            disconnect_task = asyncio.create_task(_wait_for_disconnect(receive))
            try:
                await asyncio.wait([reply_task, disconnect_task], return_when=asyncio.FIRST_COMPLETED)
            except asyncio.CancelledError:  # the server is stopping, and the reply has its last words to say
                reply_task.cancel()
                await asyncio.wait([reply_task])
            finally:
                reply_task.cancel()
                disconnect_task.cancel()
            if reply_task.done() and not reply_task.cancelled():
                reply_task.result()

    async def _read_body(self, on_size: Callable[[int], None]) -> Json:
        """A GET has only its path and its query."""
        if self._request.method in ("GET", "HEAD"):
            return {**self._request.query_params, **self._request.path_params}
        return await read_json(self._request, on_size)

    async def _reply(self, body: Json, context: RequestContext, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            reply = await self._handler(body, context)
        except (Exception, asyncio.CancelledError) as error:
            response = error_response(_public_error(error), self._format_error)
            response.headers.update(self._ignored_fields.report(context.ignored_fields))
            await response(scope, receive, send)
            return
        headers = self._ignored_fields.report(context.ignored_fields)
        if context.dropped_messages:
            headers[DROPPED_MESSAGES_HEADER] = str(context.dropped_messages)
        if isinstance(reply, StreamedBody):
            await _send_stream(reply, headers, send)
            return
        if not isinstance(reply, RawBody):
            reply = RawBody("application/json", msgspec.json.encode(reply))
        await Response(reply.content, headers=headers, media_type=reply.media_type)(scope, receive, send)


def _take_user(request: Request, body: Json) -> str:
    """Return a name for the sender, by its address and OpenAI's `user` field, which this removes from the body."""
    host = request.client.host if request.client else ""
    named = body.pop("user", None)
    return hashlib.sha256(repr((host, named if isinstance(named, str) else "")).encode()).hexdigest()[:16]


async def _send_stream(stream: StreamedBody, headers: dict[str, str], send: Send) -> None:
    async def write(chunk: bytes, is_last: bool = False) -> None:
        await send({"type": "http.response.body", "body": chunk, "more_body": not is_last})

    async def keep_alive() -> None:
        while stream.filler:
            await asyncio.sleep(_KEEP_ALIVE_SECONDS)
            await write(stream.filler())

    headers = headers | {"content-type": stream.media_type, "cache-control": "no-cache", "x-accel-buffering": "no"}
    await send({"type": "http.response.start", "status": 200, "headers": Headers(headers).raw})
    keep_alive_task = asyncio.create_task(keep_alive())
    ending = b""
    try:
        async for chunk in stream.chunks:
            await write(chunk)
    except (Exception, asyncio.CancelledError) as error:
        ending = stream.error_chunk(_public_error(error))
    finally:
        keep_alive_task.cancel()
    await write(ending, is_last=True)


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _public_error(error: BaseException) -> ShardctlError:
    """Return what the client may be told. The details of an unexpected exception go only to the log."""
    if isinstance(error, ShardctlError):
        return error
    if isinstance(error, asyncio.CancelledError):  # a client that left is the other cause, and hears nothing
        return HttpError(503, "The server is stopping.")
    log.error("a request failed", exc_info=error)
    return ShardctlError("The gateway failed at this request. Its log has the details.")
