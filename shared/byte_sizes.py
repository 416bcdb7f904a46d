"""Sizes as people write them."""

import re

from shardctl.shared.errors import InvalidRequestError

_PREFIXES = ("", "k", "m", "g", "t")
# Below this, a number without a unit is hardly meant as bytes.
_LEAST_PLAIN_BYTES = 1_000_000


def format_bytes(size: float) -> str:
    """Write a size in decimal units, to three digits."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= 100 * scale:
            return f"{size / scale:.0f} {unit}"
        if size >= 10 * scale:
            return f"{size / scale:.1f} {unit}"
        if size >= scale:
            return f"{size / scale:.2f} {unit}"
    return f"{size:.0f} B"


def parse_bytes(text: str) -> int:
    """Read `8GB`, `8G`, `1.5 GiB` or a plain number of bytes."""
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+) *(?:([kmgt])(i?))?b?", text.strip().lower())
    if not match:
        raise InvalidRequestError(f"{text!r} is not a size. Write it like 8GB or 512MiB.")
    number, prefix, binary = match.groups("")
    if text.strip() == number and float(number) < _LEAST_PLAIN_BYTES:
        raise InvalidRequestError(f"{text!r} has no unit. Write it like {number}GB or {number}MB.")
    scale: int = (1024 if binary else 1000) ** _PREFIXES.index(prefix)
    return int(float(number) * scale)
