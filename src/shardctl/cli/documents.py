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
_PIECE_BYTES = MAX_COUNTED_TOKENS - 1000


@dataclass(frozen=True)
class Document:
    where: str
    content: str | list[dict[str, Any]]


def read_documents(file: str, format: FileFormat, field: str) -> list[Document]:
    name = "Standard input" if file == "-" else file
    try:
        text = decode_text(sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes(), name)
    except OSError as error:
        raise InvalidRequestError(f"{name} cannot be read: {error.strerror}.") from None
    # Not `splitlines`, which also splits at characters that a JSON string may hold. Joined files bring their marks.
    lines = [(number, line.strip("\ufeff \t")) for number, line in enumerate(text.split("\n"), 1)]
    lines = [(number, line) for number, line in lines if line.strip()]
    if not lines:
        raise InvalidRequestError(f"{name} is empty.")
    if format == "text" or (format == "auto" and not _is_json_lines(file, [line for _, line in lines[:2]])):
        return list(_pieces(name, text.strip()))
    return [document for number, line in lines for document in _parse_line(f"{name}, line {number}", line, field)]


def _is_json_lines(file: str, first_lines: list[str]) -> bool:
    """By the look of it too, so that a bad first line is reported and not scored as prose."""
    named_so = Path(file).suffix.lower() in (".jsonl", ".ndjson", ".json")
    return named_so or any(line.startswith("{") and line[1:].lstrip().startswith('"') for line in first_lines)


def _parse_line(where: str, line: str, field: str) -> Iterator[Document]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else "too deep"
        raise InvalidRequestError(
            f"{where}: this is not one JSON value ({reason}). For plain text, pass --format text."
        ) from None
    content = record.get(field, record.get("messages")) if isinstance(record, dict) else record
    if isinstance(content, str):
        yield from _pieces(where, content)
    elif isinstance(record, dict) and isinstance(content, list) and content and isinstance(content[0], dict):
        yield Document(where, content)
    else:
        raise InvalidRequestError(
            f'{where}: expected an object with a string "{field}" or a list of "messages". --field names another key.'
        )


def _pieces(where: str, text: str) -> Iterator[Document]:
    start = 0
    while start < len(text):
        end = start + _PIECE_BYTES
        while len(text[start:end].encode(errors="replace")) > _PIECE_BYTES:
            end -= (end - start) // 4
        if end < len(text):
            end = text.rfind("\n", start, end) + 1 or end
        yield Document(where, text[start:end])
        start = end
