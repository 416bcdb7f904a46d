"""The rhythm by which each side of a connection knows that the other is there."""

import math

HEARTBEAT_SECONDS = 1.0
SILENCE_SECONDS = 5.0


class HeartbeatTimer:
    """One connection to the broker: when to speak, and when to give it up for a new one."""

    def __init__(self, now: float) -> None:
        self._heard = now
        self._spoke = -math.inf

    def heard(self, now: float) -> None:
        self._heard = max(self._heard, now)

    def is_lost(self, now: float) -> bool:
        return now - self._heard > SILENCE_SECONDS

    def beat(self, now: float, interval: float = HEARTBEAT_SECONDS) -> bool:
        """Say whether a heartbeat is due, and if so count it as sent."""
        due = now - self._spoke >= interval
        if due:
            self._spoke = now
        return due
