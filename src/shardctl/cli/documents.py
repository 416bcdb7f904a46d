"""The documents in a file of plain text or JSON Lines."""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from shardctl.cli.text_files import LINE_PADDING, decode_text
from shardctl.client.keywords import GenerateKwargs
from shardctl.shared.errors import InvalidRequestError
from shardctl.shared.protocol.options import MAX_COUNTED_TOKENS

FileFormat = Literal["auto", "text", "jsonl"]

DEFAULT_WINDOW = 2048
# A longer text is cut at a line's end, since a broker tokenizes only so much at once.
_MAX_DOCUMENT_BYTES = MAX_COUNTED_TOKENS - 1000


@dataclass(frozen=True)
class Document:
    """A text or a chat to score or to train on."""

    location: str  # its file and line, for error messages
    content: str | list[dict[str, Any]]
    completion: str | None = None  # what is to follow a text
    keywords: GenerateKwargs | None = None  # for the chat template


# Takes a line's location, its JSON value, and the key that holds a text.
RecordReader = Callable[[str, Any, str], Iterator[Document]]


def read_record(location: str, record: Any, field: str) -> Iterator[Document]:
    content = record.get(field, record.get("messages")) if isinstance(record, dict) else record
    if isinstance(content, str):
        yield from split_text(location, content)
    elif isinstance(record, dict) and isinstance(content, list) and content and isinstance(content[0], dict):
        yield Document(location, content)
    else:
        raise InvalidRequestError(
            f'{location}: expected an object with a string "{field}" or a list of "messages". '
            "--field names another key."
        )


def read_documents(file: str, format: FileFormat, field: str, read: RecordReader = read_record) -> list[Document]:
    name = "Standard input" if file == "-" else file
    try:
        text = decode_text(sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes(), name)
    except OSError as error:
        raise InvalidRequestError(f"{name} cannot be read: {error.strerror}.") from None
    # Not `splitlines`, which also splits at characters that a JSON string may hold.
    lines = [(number, line.strip(LINE_PADDING)) for number, line in enumerate(text.split("\n"), 1)]
    lines = [(number, line) for number, line in lines if line.strip()]
    if not lines:
        raise InvalidRequestError(f"{name} is empty.")
    if format == "auto":
        format = "jsonl" if is_json_lines(file, [line for _, line in lines[:2]]) else "text"
    if format == "text":
        return list(split_text(name, text.strip()))
    documents: list[Document] = []
    for number, line in lines:
        location = f"{name}, line {number}"
        documents += read(location, _parse_json(location, line), field)
    return documents


def cut_into_windows(ids: Sequence[int], size: int) -> list[Sequence[int]]:
    """Cut a document's tokens into windows, each beginning with the last token of the one before."""
    return [ids[start : start + size] for start in range(0, len(ids) - 1, size - 1)]


def is_json_lines(file: str, first_lines: list[str]) -> bool:
    """Judge by the name and by how the lines begin, so that a bad first line is reported and not scored as prose."""
    has_json_suffix = Path(file).suffix.lower() in (".jsonl", ".ndjson", ".json")
    return has_json_suffix or any(line.startswith("{") and line[1:].lstrip().startswith('"') for line in first_lines)


def _parse_json(location: str, line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else "too deep"
        remedy = "Write one object on each line, with no array" if line == "[" else "For plain text, pass --format text"
        raise InvalidRequestError(f"{location}: this is not one JSON value ({reason}). {remedy}.") from None


def split_text(location: str, text: str) -> Iterator[Document]:
    start = 0
    while start < len(text):
        end = start + _MAX_DOCUMENT_BYTES
        while len(text[start:end].encode(errors="replace")) > _MAX_DOCUMENT_BYTES:
            end -= (end - start) // 4
        if end < len(text):
            last_newline = text.rfind("\n", start, end)
            if last_newline >= 0:
                end = last_newline + 1
        yield Document(location, text[start:end])
        start = end
