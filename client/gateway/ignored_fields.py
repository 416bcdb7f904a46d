"""Names the fields of a request that had no effect: in a response header, and once in the log."""

import logging
import re
from collections.abc import Iterable

log = logging.getLogger(__name__)

IGNORED_FIELDS_HEADER = "x-shardctl-ignored-fields"

# The names come from clients, so everything about them is bounded.
MAX_NAME_LENGTH = 64
MAX_NAMES_PER_REQUEST = 16
MAX_NAMES_LOGGED = 256

_UNSAFE_CHARACTER = re.compile(r"[^\w.-]", re.ASCII)


class IgnoredFields:
    """One gateway's reporter of ignored fields, which remembers the names that it has logged."""

    def __init__(self) -> None:
        self._logged: set[str] = set()

    def report(self, fields: list[str]) -> dict[str, str]:
        """Log the names that are new, and return the headers for the response."""
        if not fields:
            return {}
        names = [_UNSAFE_CHARACTER.sub("?", name[:MAX_NAME_LENGTH]) or "?" for name in fields[:MAX_NAMES_PER_REQUEST]]
        self._log_new(names)
        if len(fields) > len(names):
            names.append("...")
        return {IGNORED_FIELDS_HEADER: ", ".join(names)}

    def _log_new(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._logged and len(self._logged) < MAX_NAMES_LOGGED:
                self._logged.add(name)
                log.warning("ignoring the request field %s", name)
