"""Reads a request's JSON, within limits that leave room for pictures."""

import asyncio
import codecs
import string
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import msgspec
from starlette.requests import Request

from shardctl.client.gateway.errors import HttpError
from shardctl.client.gateway.handlers import Json
from shardctl.client.gateway.settings import MAX_BODY_BYTES, MAX_OPEN_BODY_BYTES
from shardctl.shared.byte_sizes import format_bytes
from shardctl.shared.errors import InvalidRequestError, OverloadedError
from shardctl.shared.protocol.codec import MAX_PICTURE_BYTES

_TIMEOUT_SECONDS = 60
_MAX_BASE64_BYTES = MAX_PICTURE_BYTES * 4 // 3
# In either alphabet, and with the backslash of JSON's escapes for slashes and line ends.
_BASE64_CHARACTERS = (string.ascii_letters + string.digits + "+/-_=\\").encode()
_BLOCK_BYTES = 16_384
# One of these is in any request with a picture.
_SIGNS_OF_PICTURES = (b"base64", b'"images"')
# This much of each body is outside the budget, so that uploads keep no ordinary request out.
_FREE_BYTES = 1_000_000


class BodyBudget:
    """The bound on the bodies of a gateway's open requests, each of which stays in memory until its answer ends."""

    def __init__(self, limit: int = MAX_OPEN_BODY_BYTES) -> None:
        self._limit = limit
        self._used = 0

    @contextmanager
    def share(self) -> Iterator[Callable[[int], None]]:
        """For one request. It gives a function to call with the body's size so far, which raises if there is no room.

        Bytes count as they arrive, so a sender that stalls holds no more than it has sent.
        """
        held = 0

        def grow_to(size: int) -> None:
            nonlocal held
            added = max(size - _FREE_BYTES, 0) - held
            if self._used + added > self._limit:
                raise OverloadedError(
                    f"The gateway holds {format_bytes(self._limit)} of large requests, which is the limit. "
                    "Try again when some have finished."
                )
            self._used += added
            held += added

        try:
            yield grow_to
        finally:
            self._used -= held


async def read_json(request: Request, on_size: Callable[[int], None]) -> Json:
    """Parse the body as JSON whatever its content type, since curl calls it a form."""
    try:
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            content = await _read(request, on_size)
        start = len(codecs.BOM_UTF8) if content.startswith(codecs.BOM_UTF8) else 0
        return msgspec.json.decode(memoryview(content)[start:], type=Json)
    except TimeoutError:
        raise HttpError(408, f"The request did not arrive within {_TIMEOUT_SECONDS} s.") from None
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"The request must be a JSON object: {error}.") from None


async def _read(request: Request, on_size: Callable[[int], None]) -> bytearray:
    """Count blocks of nothing but base64 apart. They are cheap to parse, which a body of many small values is not."""
    content = bytearray()
    counted = 0
    base64_bytes = 0
    async for piece in request.stream():
        content += piece
        while counted + _BLOCK_BYTES <= len(content):
            if not content[counted : counted + _BLOCK_BYTES].translate(None, _BASE64_CHARACTERS):
                base64_bytes += _BLOCK_BYTES
            counted += _BLOCK_BYTES
        if len(content) > MAX_BODY_BYTES + min(base64_bytes, _MAX_BASE64_BYTES):
            raise _too_large()
        on_size(len(content))
    if len(content) > MAX_BODY_BYTES and not any(sign in content for sign in _SIGNS_OF_PICTURES):
        raise _too_large()
    return content


def _too_large() -> HttpError:
    return HttpError(
        413,
        f"The request is over the limit of {format_bytes(MAX_BODY_BYTES)}, "
        f"and {format_bytes(MAX_PICTURE_BYTES)} of pictures besides.",
    )
