"""Measures the link to the broker, with a few pings on a new connection."""

from shardctl.shared.protocol.messages import Ping

_SIZES = (0, 0, 0, 0, 0, 128_000, 128_000)


class LinkMeter:
    """The quickest of each size counts, since whatever else happens only ever adds time."""

    def __init__(self) -> None:
        self._seconds: list[float] = []
        self._sent: float | None = None

    @property
    def is_done(self) -> bool:
        return len(self._seconds) == len(_SIZES)

    def ping(self, now: float) -> Ping | None:
        if self._sent is not None or self.is_done:
            return None
        self._sent = now
        return Ping(bytes(_SIZES[len(self._seconds)]))

    def answered(self, now: float) -> None:
        if self._sent is not None:
            self._seconds.append(now - self._sent)
            self._sent = None

    def figures(self) -> dict[str, float]:
        """As fields of `Speeds`."""
        small = _SIZES.count(0)
        round_trip, loaded = min(self._seconds[:small]), min(self._seconds[small:])
        return {"round_trip_seconds": round_trip, "link_bytes_per_second": _SIZES[-1] / max(loaded - round_trip, 1e-4)}
