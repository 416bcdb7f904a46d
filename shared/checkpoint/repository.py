"""The files of a checkpoint, in a folder or on the Hugging Face Hub."""

import json
from abc import ABC, abstractmethod
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path
from typing import Any

from shardctl.shared.errors import ModelError
from shardctl.shared.models.spec import Source

PIECE_BYTES = 1 << 20


class TransientError(ModelError):
    """A failure to fetch, after which the same request may succeed."""

    def __init__(self, message: str, seconds: float | None = None) -> None:
        super().__init__(message)
        self.seconds = seconds  # how long to wait, if the server has said


class Repository(ABC):
    """The place where a checkpoint's files lie, whatever their format."""

    def __init__(self, source: Source) -> None:
        self.source = source

    @property
    @abstractmethod
    def files(self) -> dict[str, int]:
        """The size of each file, by name."""

    @abstractmethod
    def fetch(self, name: str) -> Path:
        """Return a local path of the whole file. For the small ones."""

    @abstractmethod
    def find(self, name: str) -> Path | None:
        """Return the path of the whole file if it is on this machine already."""

    @abstractmethod
    def stream(self, name: str, start: int, end: int) -> Generator[bytes, None, None]:
        """Yield a range of a file in pieces, without fetching the rest."""

    def check_untouched(self) -> None:  # noqa: B027
        """For the machine that pinned it: raise if its files have changed since. A commit on the Hub cannot."""

    def has(self, name: str) -> bool:
        """For a small file. It may be in a subfolder, which `files` need not list."""
        return name in self.files

    def is_known_to_have(self, name: str) -> bool:
        """As far as this machine can tell without asking a server."""
        with suppress(ModelError):
            return name in self.files
        return False

    def json(self, name: str) -> dict[str, Any]:
        """Return the contents of a JSON file, or nothing if there is no such file."""
        return read_json(self.fetch(name), f"{name} of {self.source.location}") if self.has(name) else {}


def read_json(path: Path, called: str) -> dict[str, Any]:
    content = read_any_json(path, called)
    if not isinstance(content, dict):
        raise ModelError(f"{called} does not hold a JSON object.")
    return content


def read_any_json(path: Path, called: str) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, OSError, RecursionError) as error:
        raise ModelError(f"{called} cannot be read: {error}.") from None


def stream_file(path: Path, start: int, end: int) -> Generator[bytes, None, None]:
    for at in range(start, end, PIECE_BYTES):
        yield read_range(path, at, min(at + PIECE_BYTES, end))


def read_range(path: Path, start: int, end: int) -> bytes:
    try:
        with path.open("rb") as file:
            file.seek(start)
            content = file.read(end - start)
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error.strerror}.") from None
    if len(content) != end - start:
        raise ModelError(f"{path} is cut off before byte {end:,}. Download it again.")
    return content
