"""Incremental detokenizing, with stop strings."""

import codecs
from collections.abc import Callable


class Detokenizer:
    """Turns one answer's tokens into text: whole characters only, and nothing that may turn out to be a stop string."""

    def __init__(
        self,
        bytes_of: Callable[[int], bytes],
        stops: tuple[str, ...],
        prompt: list[int],
        drops_first_space: bool = False,
    ) -> None:
        self.matched_stop: str | None = None
        self._bytes_of = bytes_of
        self._stops = stops
        self._drops_space = drops_first_space  # until the first character has come
        self._held = ""  # text that may be the start of a stop string
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        for token in prompt[-3:]:  # a prompt of token ids can end inside a character
            self._utf8.decode(bytes_of(token))

    def push(self, token: int) -> str:
        text = self._held + self._utf8.decode(self._bytes_of(token))
        if text and self._drops_space:
            text = text.removeprefix(" ")
            self._drops_space = False
        # Of several stops, the first to be complete wins, as it would if the text came a character at a time.
        matches = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if matches:
            _, at, self.matched_stop = min(matches)
            self._held = ""
            return text[:at]
        safe = min((start_of_partial_match(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """Return what was held back. The bytes of a character that the answer did not finish are dropped."""
        held, self._held = self._held, ""
        return held


def start_of_partial_match(text: str, stop: str) -> int:
    """Return where the longest end of `text` that begins `stop` starts, or the length of `text` if there is none."""
    at = text.find(stop[0])
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)


def hold_back(text: str, marker: str) -> tuple[str, str]:
    """Split text into what is safe to release, and what may start the marker, with the white space before it."""
    released = text[: start_of_partial_match(text, marker)].rstrip()
    return released, text[len(released) :]
