"""The input of a batch, read a line at a time."""

import hashlib
import itertools
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from shardctl.cli.documents import FileFormat, is_json_lines
from shardctl.cli.text_files import stream_lines
from shardctl.shared.errors import InvalidRequestError

_ID_FIELDS = ("custom_id", "id")


@dataclass(frozen=True, kw_only=True)
class PromptLine:
    """One line of the input."""

    number: int  # from 1, among the lines that are not blank
    size: int  # in characters
    record: dict[str, Any]  # its JSON object; a plain line is a `prompt`
    digest: str  # of what it says, however that was saved
    problem: str | None = None  # why it cannot be read

    @property
    def ids(self) -> dict[str, Any]:
        return {name: self.record[name] for name in _ID_FIELDS if name in self.record}

    @property
    def choices(self) -> int:
        """How many answers it asks for."""
        match self.record:
            case {"body": {"n": int(count)}} | {"n": int(count)} if count > 1:
                return count
        return 1


class PromptFile:
    """A file with a prompt or a JSON value on each line."""

    def __init__(self, file: BinaryIO, name: str, format: FileFormat) -> None:
        self.name = name
        self._file = file
        first_lines = list(itertools.islice(stream_lines(file), 2))
        if not first_lines:
            raise InvalidRequestError(f"{name} is empty.")
        self._is_json = is_json_lines(name, first_lines) if format == "auto" else format == "jsonl"
        if format != "text" and _is_one_json_document(first_lines, self._is_json):
            raise InvalidRequestError(
                f"{name} is one JSON document. Write one object on each line, with no array, or pass --format text."
            )
        self.line_count = 0
        unreadable = 0
        for text in stream_lines(file):
            self.line_count += 1
            if "\0" in text:
                unreadable += 1
        if unreadable > self.line_count / 2:
            raise InvalidRequestError(f"Most lines of {name} are not text. Save it as UTF-8.")

    def __iter__(self) -> Iterator[PromptLine]:
        for number, text in enumerate(stream_lines(self._file), 1):
            try:
                record = self._parse(text)
                digest = digest_of(json.dumps(record, sort_keys=True).encode())
                line = PromptLine(number=number, size=len(text), record=record, digest=digest)
            except InvalidRequestError as error:
                digest = digest_of(text.encode())
                line = PromptLine(number=number, size=len(text), record={}, digest=digest, problem=str(error))
            yield line

    def _parse(self, text: str) -> dict[str, Any]:
        if "\0" in text:
            raise InvalidRequestError("The line has bytes that are not text. Save the file as UTF-8.")
        if not self._is_json:
            return {"prompt": text}
        try:
            value = json.loads(text, parse_constant=_parse_constant)
        except (ValueError, RecursionError) as error:
            reason = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else "too large"
            remedy = "" if text.startswith(("{", "[")) else " For plain text, pass --format text."
            raise InvalidRequestError(f"The line is not one JSON value ({reason}).{remedy}") from None
        if isinstance(value, str):
            return {"prompt": value}
        if not isinstance(value, dict):
            raise InvalidRequestError("The line is neither a JSON object nor a string.")
        return value


@contextmanager
def open_prompts(file: str, format: FileFormat) -> Iterator[PromptFile]:
    """`-` is standard input. A pipe is copied to a temporary file, since the lines are read more than once."""
    name = "Standard input" if file == "-" else file
    with ExitStack() as stack:
        try:
            source = sys.stdin.buffer if file == "-" else stack.enter_context(Path(file).open("rb"))
            if file == "-" or not source.seekable():
                copy = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(source, copy)
                source = copy
            prompts = PromptFile(source, name, format)
        except OSError as error:
            raise InvalidRequestError(f"{name} cannot be read: {error.strerror}.") from None
        yield prompts


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def _parse_constant(name: str) -> None:
    """Data frames write NaN for a missing value."""
    if name != "NaN":
        raise InvalidRequestError(f"The line has {name}, which is no number in JSON.")


def _is_one_json_document(first_lines: list[str], is_json: bool) -> bool:
    """Whether they begin an array of objects, or JSON that is laid out over several lines."""
    first = first_lines[0]
    is_lone_array = is_json and len(first_lines) == 1 and first.startswith("[")
    return first in ("[", "{") or first.replace(" ", "").startswith('[{"') or is_lone_array
