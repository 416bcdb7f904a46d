"""Lengths of time, as Ollama spells them."""

import math
import re
from contextlib import suppress

from shardctl.shared.errors import InvalidRequestError

FOR_EVER = -1.0

_UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_PART = re.compile(rf"(\d+(?:\.\d*)?|\.\d+)({'|'.join(_UNIT_SECONDS)})")
_DURATION = re.compile(rf"[-+]?(?:{_PART.pattern})+")
_MAX_LENGTH = 100


def parse_keep_alive(given: object) -> float:
    """Return the seconds of a number, or of a text such as `90`, `5m` or `1h30m`. A negative one gives `FOR_EVER`."""
    seconds = math.nan
    if isinstance(given, str) and len(given) <= _MAX_LENGTH and _DURATION.fullmatch(text := given.strip()):
        seconds = sum(float(number) * _UNIT_SECONDS[unit] for number, unit in _PART.findall(text))
        if text.startswith("-"):
            seconds = -seconds
    elif isinstance(given, str | int | float) and not isinstance(given, bool):
        with suppress(ValueError, OverflowError):
            seconds = float(given)
    if math.isnan(seconds):
        raise InvalidRequestError(
            f"keep_alive must be seconds, a duration such as 5m or 1h30m, or -1 for no limit, not {given!r:.80}."
        )
    return seconds if 0 <= seconds < math.inf else FOR_EVER
