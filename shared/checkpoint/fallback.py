"""Where a checkpoint's bytes come from, and what to do when one place fails."""

import logging
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import Protocol

from shardctl.shared.checkpoint.manifest import Manifest
from shardctl.shared.checkpoint.repository import TransientError
from shardctl.shared.errors import ModelError

log = logging.getLogger(__name__)

_ATTEMPTS = 5
_FIRST_WAIT_SECONDS = 0.5
# The Hub counts requests over five minutes.
_LONGEST_WAIT_SECONDS = 300.0
_POLL_SECONDS = 0.1


class Origin(Protocol):
    """A place that has a checkpoint: its own container, or the broker."""

    def manifest(self) -> Manifest: ...

    def stream(self, name: str, start: int, end: int) -> Generator[bytes, None, None]:
        """Yield all of the range, or raise. An empty piece says that it is still trying."""


class OriginChain:
    """Several origins in order. Each is retried while its trouble may pass, and then given up for the next."""

    def __init__(self, origins: Sequence[Origin]) -> None:
        self._origins = origins
        self._given_up: list[ModelError] = []  # the last error of each origin before the current one
        self._failures = 0  # of the current origin, since it last gave any bytes

    def manifest(self, while_waiting: Callable[[], None] = lambda: None) -> Manifest:
        while True:
            try:
                return self._current.manifest()
            except ModelError as error:
                for _ in self._recover(error):
                    while_waiting()

    def stream(self, name: str, start: int, end: int) -> Generator[bytes, None, None]:
        """After a failure it goes on from the byte that it had reached."""
        while start < end:
            try:
                with closing(self._current.stream(name, start, end)) as pieces:
                    for piece in pieces:
                        start += len(piece)
                        if piece:
                            self._failures = 0
                        yield piece
            except ModelError as error:
                yield from self._recover(error)

    @property
    def _current(self) -> Origin:
        return self._origins[len(self._given_up)]

    def _recover(self, error: ModelError) -> Generator[bytes, None, None]:
        """Wait for a retry, yielding empty pieces meanwhile, or go on to the next origin. Raise if none is left."""
        self._failures += 1
        if isinstance(error, TransientError) and self._failures < _ATTEMPTS:
            backoff = _FIRST_WAIT_SECONDS * 2 ** (self._failures - 1)
            seconds = backoff if error.seconds is None else error.seconds
            log.info("%s Waiting %g s.", error, seconds)
            until = time.monotonic() + min(seconds, _LONGEST_WAIT_SECONDS)
            while time.monotonic() < until:
                time.sleep(_POLL_SECONDS)
                yield b""
            return
        self._given_up.append(error)
        self._failures = 0
        if len(self._given_up) < len(self._origins):
            log.info("%s Asking the broker instead.", error)
            return
        messages = dict.fromkeys(map(str, self._given_up))
        self._given_up = []
        raise type(error)(" From the broker: ".join(messages)) from None
