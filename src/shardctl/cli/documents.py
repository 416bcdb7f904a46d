"""The documents in a file of plain text or JSON Lines."""

import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from shardctl.cli.text_files import decode_text
from shardctl.shared.errors import InvalidRequestError
from shardctl.shared.protocol.options import MAX_COUNTED_TOKENS

FileFormat = Literal["auto", "text", "jsonl"]

# A longer text is cut at a line's end, since a broker tokenizes only so much at once.
_MAX_DOCUMENT_BYTES = MAX_COUNTED_TOKENS - 1000


@dataclass(frozen=True)
class Document:
    """A text or a chat to score."""

    location: str  # its file and line, for error messages
    content: str | list[dict[str, Any]]


def read_documents(file: str, format: FileFormat, field: str) -> list[Document]:
    name = "Standard input" if file == "-" else file
    try:
        text = decode_text(sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes(), name)
    except OSError as error:
        raise InvalidRequestError(f"{name} cannot be read: {error.strerror}.") from None
    # Not `splitlines`, which also splits at characters that a JSON string may hold.
    # Files that were concatenated have byte order marks at the starts of lines.
    lines = [(number, line.strip("\ufeff \t")) for number, line in enumerate(text.split("\n"), 1)]
    lines = [(number, line) for number, line in lines if line.strip()]
    if not lines:
        raise InvalidRequestError(f"{name} is empty.")
    if format == "auto":
        format = "jsonl" if _is_json_lines(file, [line for _, line in lines[:2]]) else "text"
    if format == "text":
        return list(_split_text(name, text.strip()))
    return [document for number, line in lines for document in _parse_line(f"{name}, line {number}", line, field)]


def _is_json_lines(file: str, first_lines: list[str]) -> bool:
    """Judge by the name and by how the lines begin, so that a bad first line is reported and not scored as prose."""
    has_json_suffix = Path(file).suffix.lower() in (".jsonl", ".ndjson", ".json")
    return has_json_suffix or any(line.startswith("{") and line[1:].lstrip().startswith('"') for line in first_lines)


def _parse_line(location: str, line: str, field: str) -> Iterator[Document]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else "too deep"
        raise InvalidRequestError(
            f"{location}: this is not one JSON value ({reason}). For plain text, pass --format text."
        ) from None
    content = record.get(field, record.get("messages")) if isinstance(record, dict) else record
    if isinstance(content, str):
        yield from _split_text(location, content)
    elif isinstance(record, dict) and isinstance(content, list) and content and isinstance(content[0], dict):
        yield Document(location, content)
    else:
        raise InvalidRequestError(
            f'{location}: expected an object with a string "{field}" or a list of "messages". '
            "--field names another key."
        )


def _split_text(location: str, text: str) -> Iterator[Document]:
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
