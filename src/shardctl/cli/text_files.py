"""Users' text, however their editor saved it."""

import codecs

from shardctl.shared.errors import InvalidRequestError

# UTF-32 comes first, because its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def decode_text(content: bytes, name: str) -> str:
    """Read UTF-8, UTF-16 or UTF-32, with every kind of line ending as a newline."""
    encoding = next((encoding for mark, encoding in _MARKS if content.startswith(mark)), None) or _guess(content)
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


def _guess(content: bytes) -> str:
    """UTF-16 without a mark shows in the zero half of its spaces, newlines and Latin letters."""
    even, odd = content[0::2].count(0), content[1::2].count(0)
    if max(even, odd) * 8 <= len(content) // 2:
        return "utf-8"
    return "utf-16-le" if odd > even else "utf-16-be"


def _unify_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
