"""Reads a request's JSON, within limits that leave room for pictures."""

import asyncio
import codecs
import string

import msgspec
from starlette.requests import Request

from shardctl.client.gateway.errors import HttpError
from shardctl.client.gateway.handlers import Json
from shardctl.client.gateway.settings import MAX_BODY_BYTES
from shardctl.shared.byte_sizes import format_bytes
from shardctl.shared.errors import InvalidRequestError
from shardctl.shared.protocol.codec import MAX_PICTURE_BYTES

_TIMEOUT_SECONDS = 60
_MAX_BASE64_BYTES = MAX_PICTURE_BYTES * 4 // 3
# In either alphabet, and with the backslash of JSON's escapes for slashes and line ends.
_BASE64_CHARACTERS = (string.ascii_letters + string.digits + "+/-_=\\").encode()
_BLOCK_BYTES = 16_384
# One of these is in any request with a picture.
_SIGNS_OF_PICTURES = (b"base64", b'"images"')


async def read_json(request: Request) -> Json:
    """Parse the body as JSON whatever its content type, since curl calls it a form."""
    try:
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            content = await _read(request)
        return msgspec.json.decode(content.removeprefix(codecs.BOM_UTF8), type=Json)
    except TimeoutError:
        raise HttpError(408, f"The request did not arrive within {_TIMEOUT_SECONDS} s.") from None
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"The request must be a JSON object: {error}.") from None


async def _read(request: Request) -> bytearray:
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
    if len(content) > MAX_BODY_BYTES and not any(sign in content for sign in _SIGNS_OF_PICTURES):
        raise _too_large()
    return content


def _too_large() -> HttpError:
    return HttpError(
        413,
        f"The request is over the limit of {format_bytes(MAX_BODY_BYTES)}, "
        f"and {format_bytes(MAX_PICTURE_BYTES)} of pictures besides.",
    )
