"""Messages to bytes and back: a versioned msgpack header, typed and validated."""

from collections.abc import Mapping, Sequence, Sized
from contextlib import suppress
from typing import Annotated, Any, Generic, TypeVar, get_args

import msgspec
from msgspec import Meta, Struct, field

from shardctl.shared.byte_sizes import format_bytes
from shardctl.shared.errors import ContextLengthError, InvalidRequestError, ProtocolError
from shardctl.shared.protocol.messages import (
    Body,
    FromClient,
    FromWorker,
    Hello,
    Leadership,
    Message,
    PartnerReport,
    Ping,
    Refused,
    ToClient,
    ToWorker,
)

# Programs are written against the clients' protocol, so it only ever gains optional fields.
CLIENT_VERSION = 1
# Workers and a standby are upgraded together with their broker.
WORKER_VERSION = 5

MAX_FRAME_BYTES = 64_000_000
MAX_BODY_BYTES = 8_000_000  # without its pictures
MAX_PICTURES = 32  # in one request
MAX_PICTURE_BYTES = 48_000_000  # of all their files together
# For what the broker receives. Decoding can take 70 times the size, and happens on the routing loop.
MAX_HEADER_BYTES = 256_000

Frame = bytes | memoryview

_Kind = TypeVar("_Kind")
_MALFORMED = (msgspec.DecodeError, ValueError, RecursionError, OverflowError)


class VersionError(ProtocolError):
    """A message in another version of the protocol."""


class _Header(Struct, Generic[_Kind]):
    version: int
    message: _Kind


class _Tag(Struct):
    type: str = ""


class _Envelope(Struct):
    """What can be read of a header in any version."""

    version: int
    message: _Tag = field(default_factory=_Tag)


class _Pictures(Struct):
    """The part of a `Body` that is cheap to decode, and that tells how large the rest is."""

    pictures: Annotated[tuple[memoryview, ...], Meta(max_length=65_536)] = ()


# A refusal is always in version 1, so that a peer of any version can read why. Clients get `Leadership` too.
_WORKER_MESSAGES = {*get_args(FromWorker), *get_args(ToWorker), PartnerReport} - {Refused, Leadership}
_WORKER_TAGS = {kind.__struct_config__.tag for kind in _WORKER_MESSAGES}


def _plain(value: Any) -> object:
    """Callers may pass NumPy's numbers and arrays, or any mapping or sequence."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence):
        return str(value) if isinstance(value, str) else list(value)
    raise TypeError(f"it holds a {type(value).__name__}")


pack = msgspec.msgpack.Encoder(enc_hook=_plain).encode
_to_broker = msgspec.msgpack.Decoder(_Header[FromClient | FromWorker])
_to_client = msgspec.msgpack.Decoder(_Header[ToClient])
_to_worker = msgspec.msgpack.Decoder(_Header[ToWorker])
_first_to_broker = msgspec.msgpack.Decoder(_Header[FromClient | FromWorker | PartnerReport])
_to_partner = msgspec.msgpack.Decoder(_Header[PartnerReport | Refused])


def encode(message: Message) -> bytes:
    return pack(_Header(WORKER_VERSION if type(message) in _WORKER_MESSAGES else CLIENT_VERSION, message))


def decode_for_broker(header: bytes) -> FromClient | FromWorker:
    _check_header_size(header)
    return _decode(_to_broker, header)


def decode_greeting(header: bytes) -> Hello | Ping | PartnerReport | None:
    """Return None for any other message that a broker takes."""
    _check_header_size(header)
    message = _decode(_first_to_broker, header)
    return message if isinstance(message, Hello | Ping | PartnerReport) else None


def decode_for_partner(header: bytes) -> PartnerReport | Refused:
    return _decode(_to_partner, header)


def decode_for_client(header: bytes) -> ToClient:
    return _decode(_to_client, header)


def decode_for_worker(header: bytes) -> ToWorker:
    return _decode(_to_worker, header)


def _decode(decoder: "msgspec.msgpack.Decoder[_Header[_Kind]]", header: bytes) -> _Kind:
    try:
        decoded = decoder.decode(header)
    except _MALFORMED as error:
        with suppress(*_MALFORMED):
            envelope = msgspec.msgpack.decode(header, type=_Envelope)
            _check_version(envelope.version, is_for_workers=envelope.message.type in _WORKER_TAGS)
        raise ProtocolError(f"A malformed message: {error}.") from None
    _check_version(decoded.version, is_for_workers=type(decoded.message) in _WORKER_MESSAGES)
    return decoded.message


def _check_header_size(header: bytes) -> None:
    if len(header) > MAX_HEADER_BYTES:
        raise ProtocolError(f"A header of {len(header):,} bytes is over the limit of {MAX_HEADER_BYTES:,}.")


def _check_version(version: int, is_for_workers: bool) -> None:
    if is_for_workers and version != WORKER_VERSION:
        raise VersionError(
            f"The worker and the broker speak different protocols ({version} and {WORKER_VERSION}). "
            "Upgrade shardctl, so that every machine has the same version."
        )
    if not is_for_workers and version != CLIENT_VERSION:
        raise VersionError(
            f"The other side speaks protocol {version} and this side {CLIENT_VERSION}. "
            "Install the same version of shardctl on both."
        )


def encode_body(body: Body) -> bytes:
    try:
        frame = pack(body)
    except UnicodeEncodeError as error:
        raise InvalidRequestError(f"The prompt is not valid Unicode, at character {error.start:,}.") from None
    except (TypeError, OverflowError, RecursionError) as error:
        raise InvalidRequestError(f"The prompt cannot be sent: {error}.") from None
    _check_sizes(len(frame), body.pictures)
    return frame


def _check_sizes(body_bytes: int, pictures: Sequence[Sized]) -> None:
    """A chat with too many pictures counts as past the context, since dropping its oldest turns is the cure."""
    if len(pictures) > MAX_PICTURES:
        raise ContextLengthError(f"The request has {len(pictures):,} pictures, and the limit is {MAX_PICTURES}.")
    picture_bytes = sum(map(len, pictures))
    if picture_bytes > MAX_PICTURE_BYTES:
        raise ContextLengthError(
            f"The pictures take {format_bytes(picture_bytes)}, and the limit is {format_bytes(MAX_PICTURE_BYTES)}. "
            "Send fewer, or smaller files."
        )
    size = body_bytes - picture_bytes
    if size > MAX_BODY_BYTES:
        raise InvalidRequestError(
            f"The prompt takes {format_bytes(size)}, and the limit is {format_bytes(MAX_BODY_BYTES)} whatever the "
            "context. Shorten it."
        )


def decode_body(frame: Frame) -> Body:
    try:
        _check_sizes(len(frame), msgspec.msgpack.decode(frame, type=_Pictures).pictures)
        return msgspec.msgpack.decode(frame, type=Body)
    except _MALFORMED as error:
        raise InvalidRequestError(f"The prompt is malformed: {error}.") from None
