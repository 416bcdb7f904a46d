"""A clock for judging a peer's silence."""

import time

_LONGEST_GAP_SECONDS = 1.0


class AwakeClock:
    """The seconds for which this process has been running since the clock was made.

    Its owner reads it several times a second. So a long gap means that the process was stopped, as when a laptop
    sleeps, and that must not count as its peers' silence.
    """

    def __init__(self) -> None:
        self._seconds = 0.0
        self._last_reading = time.monotonic()

    def read(self) -> float:
        reading = time.monotonic()
        self._seconds += min(reading - self._last_reading, _LONGEST_GAP_SECONDS)
        self._last_reading = reading
        return self._seconds
