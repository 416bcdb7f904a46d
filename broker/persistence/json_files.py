"""The broker's small files: JSON with a format version, private, and replaced whole or not at all."""

from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from shardctl.shared.atomic_write import atomic_write
from shardctl.shared.errors import BrokerError


class VersionedFile(Struct, frozen=True):
    """The base of each file's contents."""

    format: int


_Contents = TypeVar("_Contents", bound=VersionedFile)


def read(path: Path, kind: type[_Contents], format: int, older_formats: tuple[int, ...] = ()) -> _Contents | None:
    """Return None if there is no such file. One that cannot be understood is left as it is.

    `older_formats` are those that `kind` can decode as well.
    """
    try:
        content = path.read_bytes()
        found = msgspec.json.decode(content, type=VersionedFile).format
        if found != format and found not in older_formats:
            raise BrokerError(f"{path} has format {found}, and this shardctl reads format {format}. Upgrade shardctl.")
        return msgspec.json.decode(content, type=kind)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise BrokerError(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise BrokerError(f"{path} is damaged ({error}). Restore it, or delete it to start afresh.") from None


def encode(value: VersionedFile) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value)) + b"\n"


def write(path: Path, value: VersionedFile) -> None:
    write_private(path, encode(value))


def write_private(path: Path, content: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with atomic_write(path, mode=0o600, sync=True) as file:
            file.write(content)
    except OSError as error:
        raise BrokerError(
            f"{path} cannot be written: {error.strerror}. Set SHARDCTL_HOME to a folder that can be."
        ) from None
