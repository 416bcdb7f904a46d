"""Decoding a user's text file, in whatever encoding their editor saved it."""

import codecs
import io
from collections.abc import Iterator
from typing import BinaryIO

from shardctl.shared.errors import InvalidRequestError

# UTF-32 comes first, because its little-endian mark begins with UTF-16's.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_SAMPLE_BYTES = 65_536  # of a file that is read line by line, to tell its encoding
# Files that were concatenated have byte order marks at the starts of lines.
LINE_PADDING = "\ufeff \t\n"
_NUL_FOR_UNDECODABLE = "shardctl.nul"
codecs.register_error(_NUL_FOR_UNDECODABLE, lambda error: ("\0", error.end))


def decode_text(content: bytes, name: str) -> str:
    """Read UTF-8, UTF-16 or UTF-32, with every kind of line ending as a newline."""
    encoding = _detect_encoding(content)
    try:
        text = _unify_newlines(content.decode(encoding))
    except UnicodeDecodeError as error:
        line = _unify_newlines(content[: error.start].decode(encoding, errors="replace")).count("\n") + 1
        kind = encoding.removesuffix("-sig").upper()
        raise InvalidRequestError(f"{name}, line {line}: this is not {kind} text. Save it as UTF-8.") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InvalidRequestError(f"{name}, line {line}: a NUL byte shows that this is not text. Save it as UTF-8.")
    return text


def stream_lines(file: BinaryIO) -> Iterator[str]:
    """Read what `decode_text` does a line at a time, without blank lines. Bytes that are not text become NULs."""
    file.seek(0)
    encoding = _detect_encoding(file.read(_SAMPLE_BYTES))
    file.seek(0)
    text = io.TextIOWrapper(file, encoding, errors=_NUL_FOR_UNDECODABLE)
    try:
        for padded in text:
            line = padded.strip(LINE_PADDING)
            if line.strip():
                yield line
    finally:
        if not file.closed:
            text.detach()  # or it would close the file


def _detect_encoding(content: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if content.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in its spaces, newlines and Latin letters, which each have a zero byte.
    even_zeros = content[0::2].count(0)
    odd_zeros = content[1::2].count(0)
    code_units = len(content) // 2
    if max(even_zeros, odd_zeros) <= code_units / 8:
        return "utf-8"
    return "utf-16-le" if odd_zeros > even_zeros else "utf-16-be"


def _unify_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
