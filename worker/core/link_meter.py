"""Measures the link to the broker, with a few pings on a new connection."""

from shardctl.shared.protocol.messages import Ping

# The bytes in each ping. The empty ones measure the round trip, and the full ones the bandwidth.
_SIZES = (0, 0, 0, 0, 0, 128_000, 128_000)


class LinkMeter:
    """A measurement of one link's round trip and bandwidth.

    The quickest ping of each size counts, since whatever else happens only ever adds time.
    """

    def __init__(self) -> None:
        self._seconds: list[float] = []  # the round trip of each ping that was answered
        self._sent: float | None = None  # when the ping that is under way left

    @property
    def is_done(self) -> bool:
        return len(self._seconds) == len(_SIZES)

    def ping(self, now: float) -> Ping | None:
        """The next ping to send, if one is due."""
        if self._sent is not None or self.is_done:
            return None
        self._sent = now
        return Ping(bytes(_SIZES[len(self._seconds)]))

    def answered(self, now: float) -> None:
        if self._sent is not None:
            self._seconds.append(now - self._sent)
            self._sent = None

    def speeds(self) -> dict[str, float]:
        """The result, as fields of `Speeds`."""
        empty_pings = _SIZES.count(0)
        round_trip = min(self._seconds[:empty_pings])
        transfer_seconds = max(min(self._seconds[empty_pings:]) - round_trip, 1e-4)
        return {"round_trip_seconds": round_trip, "link_bytes_per_second": _SIZES[-1] / transfer_seconds}
