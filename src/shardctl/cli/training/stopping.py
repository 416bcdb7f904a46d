"""Ctrl-C and SIGTERM, put off until the step under way is done and saved."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from shardctl.cli.terminal import say


class StopRequest:
    """The user's wish to stop. A second one, or one outside `deferred`, raises `KeyboardInterrupt`."""

    def __init__(self) -> None:
        self.is_made = False
        self._is_deferred = False
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._on_signal)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        self._is_deferred = True
        try:
            yield
        finally:
            self._is_deferred = False

    def _on_signal(self, *_: object) -> None:
        if self.is_made or not self._is_deferred:
            raise KeyboardInterrupt
        self.is_made = True
        say("Finishing this step and saving. Ctrl-C again stops at once.", "yellow")
