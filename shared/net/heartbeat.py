"""The timing of heartbeats, by which each side of a connection knows that the other is there."""

import math

HEARTBEAT_SECONDS = 1.0
SILENCE_SECONDS = 5.0


class HeartbeatTimer:
    """The timer of one connection to the broker: when a heartbeat is due, and when the connection counts as lost."""

    def __init__(self, now: float) -> None:
        self._last_received = now
        self._last_sent = -math.inf

    def heard(self, now: float) -> None:
        self._last_received = max(self._last_received, now)

    def is_lost(self, now: float) -> bool:
        return now - self._last_received > SILENCE_SECONDS

    def beat(self, now: float, interval: float = HEARTBEAT_SECONDS) -> bool:
        """Say whether a heartbeat is due, and if so count it as sent."""
        due = now - self._last_sent >= interval
        if due:
            self._last_sent = now
        return due
