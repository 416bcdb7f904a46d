"""The output of a batch, which is also all that a later run needs to go on.

Each line has the digest of the line that it answers. The first also has `batch`: the format, and the settings.
"""

import fcntl
import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
from msgspec import Struct

from shardctl.cli.batch.prompts import PromptFile, PromptLine
from shardctl.cli.batch.settings import first_difference
from shardctl.shared.errors import InvalidRequestError, ShardctlError

FORMAT_VERSION = 1

_FIRST_BYTES = b'{"line": 1, '
_REMEDY = "Name another --output, or start again with --overwrite."
# JSON may hold these as they are, but some readers take them for the end of a line.
_LINE_SEPARATORS = {ord(character): f"\\u{ord(character):04x}" for character in "\x85\u2028\u2029"}


class _Header(Struct):
    format: int
    settings: dict[str, Any] = {}


class _SavedResult(Struct):
    line: int
    digest: str
    model: str | None = None
    error: str | None = None
    batch: _Header | None = None


class ResultFile:
    """Writes results in the order of their lines. Those that come early wait on disk, however many they are."""

    def __init__(self, file: BinaryIO, early: sqlite3.Connection, path: Path, settings: dict[str, Any]) -> None:
        self.path = path
        self.written = 0
        self.earlier_errors = 0  # among the results of earlier runs
        self.earlier_models: set[str] = set()  # that gave those results
        self._file = file
        self._settings = settings
        self._early = early
        self._early.execute("CREATE TABLE early (number INTEGER PRIMARY KEY, result BLOB)")

    def resume(self, prompts: PromptFile) -> Iterator[PromptLine]:
        """Check the results so far against the input, drop a half-written one, and return the lines that are left."""
        lines = iter(prompts)
        end = 0
        with _naming_failures(self.path):
            self._file.seek(0)
            for content in self._file:
                if not content.endswith(b"\n") and self._is_half_written(content):
                    break
                if content.strip():
                    self._take_saved(content, next(lines, None), prompts.name)
                end += len(content)
            self._file.truncate(end)
        return lines

    def add(self, line: PromptLine, result: dict[str, Any]) -> None:
        fields = {"line": line.number} | line.ids | result | {"digest": line.digest}
        if line.number == 1:
            fields["batch"] = {"format": FORMAT_VERSION, "settings": self._settings}
        text = json.dumps(fields, ensure_ascii=False).translate(_LINE_SEPARATORS)
        with _naming_failures(self.path):
            content = f"{text}\n".encode(errors="backslashreplace")
            self._early.execute("INSERT INTO early VALUES (?, ?)", (line.number, content))
            while due := self._next_due():
                self._file.write(due)
                self.written += 1
            self._early.execute("DELETE FROM early WHERE number <= ?", (self.written,))
            self._file.flush()

    def _next_due(self) -> bytes | None:
        row = self._early.execute("SELECT result FROM early WHERE number = ?", (self.written + 1,)).fetchone()
        return row[0] if row else None

    def _is_half_written(self, content: bytes) -> bool:
        """Whether a last line without an end can be the next result. A crash of the machine may pad it with NULs."""
        beginning = b"{" if self.written else _FIRST_BYTES
        return beginning.startswith(content.rstrip(b"\0")[: len(beginning)])

    def _take_saved(self, content: bytes, line: PromptLine | None, input_name: str) -> None:
        number = self.written + 1
        saved = _parse_saved(content)
        if saved is None or saved.line != number or (number == 1 and saved.batch is None):
            raise InvalidRequestError(f"{self.path} is not a batch's output: its line {number} is no result. {_REMEDY}")
        if saved.batch:
            self._check_header(saved.batch)
        if line is None or line.digest != saved.digest:
            raise InvalidRequestError(
                f"{self.path} belongs to another input: its line {number} does not answer that of {input_name}. "
                f"{_REMEDY}"
            )
        self.written = number
        if saved.error is not None:
            self.earlier_errors += 1
        if saved.model is not None:
            self.earlier_models.add(saved.model)

    def _check_header(self, header: _Header) -> None:
        if header.format != FORMAT_VERSION:
            raise InvalidRequestError(
                f"{self.path} has format {header.format}, and this shardctl reads {FORMAT_VERSION}. Upgrade it."
            )
        if difference := first_difference(header.settings, self._settings):
            raise InvalidRequestError(f"{self.path} was written with other settings: {difference}. {_REMEDY}")


@contextmanager
def open_results(path: Path, settings: dict[str, Any], overwrite: bool) -> Iterator[ResultFile]:
    """Open the file, and keep other runs out of it. The lock ends with this process, however that ends."""
    with ExitStack() as stack:
        with _naming_failures(path):
            if str(path) == "-" or (path.exists() and not path.is_file()):
                raise InvalidRequestError(f"--output must name an ordinary file, and {path} is none.")
            path.parent.mkdir(parents=True, exist_ok=True)
            file = path.open("a+b")
            stack.callback(_close, file)
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InvalidRequestError(f"Another batch is writing to {path}.") from None
            if overwrite:
                file.truncate(0)
            early = stack.enter_context(closing(sqlite3.connect("")))  # a temporary file, with a small cache
        yield ResultFile(file, early, path, settings)
        with _naming_failures(path):
            os.fsync(file.fileno())


def _parse_saved(content: bytes) -> _SavedResult | None:
    try:
        return msgspec.convert(json.loads(content), _SavedResult)
    except (ValueError, RecursionError):
        return None


def _close(file: BinaryIO) -> None:
    with suppress(OSError):  # it tries again the write that has failed, and has been reported
        file.close()


@contextmanager
def _naming_failures(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ShardctlError(f"{path} cannot be written: {error.strerror}.") from None
    except sqlite3.OperationalError as error:
        raise ShardctlError(f"A temporary file for {path} cannot be written: {error}.") from None
