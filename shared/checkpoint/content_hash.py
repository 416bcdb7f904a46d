"""A hash of every byte of a local model, which is computed once and then looked up."""

import hashlib
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import msgspec
from msgspec import Struct

from shardctl.shared.atomic_write import atomic_write
from shardctl.shared.byte_sizes import format_bytes
from shardctl.shared.errors import ModelError
from shardctl.shared.paths import cache_folder

log = logging.getLogger(__name__)

FORMAT = 1
HASH_DIGITS = 20

_THREADS = 4
_NOTICEABLE_BYTES = 2_000_000_000


class _FileState(Struct, frozen=True):
    """What changes whenever a file is written, even by a program that puts its time back."""

    path: str
    size: int
    modified_ns: int
    changed_ns: int


class _Record(Struct):
    format: int
    files: tuple[_FileState, ...]
    hash: str


def content_hash(location: Path, files: Sequence[Path]) -> str:
    """It follows from the files' names and bytes, so every copy of them has the same."""
    try:
        return _hash_in_state(location, tuple(map(_state_of, files)))
    except OSError as error:
        raise ModelError(f"{error.filename or location} cannot be read: {error.strerror}.") from None


def _state_of(file: Path) -> _FileState:
    stat = file.stat()
    return _FileState(str(file), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


@lru_cache(maxsize=256)
def _hash_in_state(location: Path, files: tuple[_FileState, ...]) -> str:
    path = cache_folder() / "hashes" / f"{_short_hash(str(location))}.json"
    with suppress(OSError, ValueError, RecursionError):
        record = msgspec.json.decode(path.read_bytes(), type=_Record)
        if record.format == FORMAT and record.files == files:
            return record.hash

    size = sum(file.size for file in files)
    if size > _NOTICEABLE_BYTES:
        log.warning("reading the %s of %s once, to tell its version", format_bytes(size), location)
    with ThreadPoolExecutor(_THREADS) as pool:
        found = _short_hash(list(pool.map(_name_and_hash, files)))
    with suppress(OSError, UnicodeError), atomic_write(path) as stored:  # a failure only means reading them again
        stored.write(msgspec.json.encode(_Record(FORMAT, files, found)))
    return found


def _name_and_hash(file: _FileState) -> tuple[str, str]:
    path = Path(file.path)
    with path.open("rb") as content:
        return path.name, hashlib.file_digest(content, "sha256").hexdigest()


def _short_hash(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:HASH_DIGITS]
