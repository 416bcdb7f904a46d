"""Takes the pictures out of a chat, as files. It neither decodes a picture nor fetches a URL."""

import binascii
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shardctl.shared.errors import ContextLengthError, InvalidRequestError
from shardctl.shared.protocol.codec import MAX_PICTURES

# As OpenAI's chats, its Responses API and Anthropic call a part that is a picture.
_PART_TYPES = ("image_url", "input_image", "image")
_DATA_URL = re.compile(r"\s*data:([^,]{0,200}),", re.IGNORECASE)
_OTHER_URL = re.compile(r"\s*[a-z][a-z0-9+.-]{1,30}:", re.IGNORECASE)
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
# Base64 is decoded in pieces of this size, between which other threads can run.
_PIECE_CHARACTERS = 65_536
_REMEDY = "Send its file as data: data:image/png;base64,..."


def is_picture(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _PART_TYPES


def has_pictures(chat: Sequence[object]) -> bool:
    return any(is_picture(part) for message in chat for part in _parts_of(message))


def picture_part(file: bytes) -> dict[str, Any]:
    """Return the part of a message that holds this file."""
    data = binascii.b2a_base64(file, newline=False).decode()
    return {"type": "image_url", "image_url": {"url": f"data:;base64,{data}"}}


def take_pictures(chat: Sequence[Any]) -> tuple[list[Any], tuple[bytes, ...]]:
    """Return the chat with `{"type": "image"}` in place of each picture, and the pictures' files."""
    files: list[bytes] = []

    def take(part: Any, message_number: int) -> object:
        if not is_picture(part):
            return part
        if len(files) == MAX_PICTURES:  # before the rest are decoded
            raise ContextLengthError(f"The request has more pictures than the limit of {MAX_PICTURES}.")
        name = f"Picture {len(files) + 1}, in message {message_number},"
        files.append(_decode(_data_of(part, name), name))
        return {"type": "image"}

    messages = []
    for number, message in enumerate(chat, 1):
        parts = _parts_of(message)
        if any(map(is_picture, parts)):
            messages.append({**message, "content": [take(part, number) for part in parts]})
        else:
            messages.append(message)
    return messages, tuple(files)


def _parts_of(message: object) -> Sequence[object]:
    content = message.get("content") if isinstance(message, Mapping) else None
    return content if isinstance(content, list | tuple) else [content]


def _data_of(part: Mapping[str, Any], name: str) -> str:
    """Return a picture's base64. Its stated media type is often wrong, so only the file itself counts."""
    match part:
        case {"image_url": {"url": str(text)} | str(text)} | {"source": {"data": str(text)} | {"url": str(text)}}:
            pass
        case {"file_id": str()} | {"source": {"file_id": str()}}:
            raise InvalidRequestError(f"{name} is a file id, and shardctl stores no files. {_REMEDY}")
        case _:
            raise InvalidRequestError(f"{name} of type {part['type']}, has no data. {_REMEDY}")
    if header := _DATA_URL.match(text):
        if not header[1].strip().lower().endswith("base64"):
            raise InvalidRequestError(f"{name} is a data URL without base64. {_REMEDY}")
        return text[header.end() :]
    if _OTHER_URL.match(text):
        raise InvalidRequestError(f"{name} is a URL, and shardctl fetches none. {_REMEDY}")
    return text


def _decode(text: str, name: str) -> bytes:
    try:
        file = b"".join(_decoded_pieces(text))
    except ValueError:
        raise InvalidRequestError(f"{name} is not valid base64. {_REMEDY}") from None
    if not file:
        raise InvalidRequestError(f"{name} is empty.")
    return file


def _decoded_pieces(text: str) -> Iterator[bytes]:
    """Read base64 as programs write it: in lines or not, padded or not, in either alphabet."""
    rest = b""  # the digits that make no group of four yet
    has_ended = False
    for start in range(0, len(text), _PIECE_CHARACTERS):
        piece = text[start : start + _PIECE_CHARACTERS].encode("ascii").translate(_FROM_URL_SAFE, b" \t\r\n")
        digits = piece.rstrip(b"=")
        if b"=" in digits or (digits and has_ended):
            raise ValueError("digits follow the padding")
        has_ended = has_ended or piece.endswith(b"=")
        digits = rest + digits
        whole = len(digits) - len(digits) % 4
        rest = digits[whole:]
        yield binascii.a2b_base64(digits[:whole], strict_mode=True)
    yield binascii.a2b_base64(rest + b"=" * (-len(rest) % 4), strict_mode=True)
