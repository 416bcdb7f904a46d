"""A worker's speeds: at first as it measured them itself, and then as its real steps show them."""

from shardctl.broker.core.planning.costs import HOP_SECONDS
from shardctl.shared.protocol.speeds import Speeds

_WEIGHT_OF_A_STEP = 0.1
# One odd step, such as the first after a pause, counts as no more than so many times slower or faster.
_MAX_SLOWDOWN = 3.0
_MAX_SPEEDUP = 100
# A step of few rows waits for memory. One of many waits for arithmetic, if it is that much slower than memory allows.
_FEW_ROWS = 2
_MANY_ROWS = 8
_COMPUTE_BOUND_FACTOR = 1.2
# The bounds of `Speeds`.
_MAX_SECONDS_PER_UNIT = 1.0
_MAX_ROUND_TRIP_SECONDS = 1e3


class SpeedEstimate:
    """Moving averages of one worker's speeds with one model, whose dtype and shapes change what a machine achieves."""

    def __init__(self, initial: Speeds) -> None:
        self._seconds_per_byte = 1 / initial.memory_bytes_per_second
        self._seconds_per_multiply_add = 1 / initial.multiply_adds_per_second
        self._round_trip_seconds = initial.round_trip_seconds
        self._link_bytes_per_second = initial.link_bytes_per_second

    @property
    def speeds(self) -> Speeds:
        return Speeds(
            memory_bytes_per_second=1 / self._seconds_per_byte,
            multiply_adds_per_second=1 / self._seconds_per_multiply_add,
            round_trip_seconds=self._round_trip_seconds,
            link_bytes_per_second=self._link_bytes_per_second,
        )

    def record_step(self, seconds: float, rows: int, bytes_read: float, multiply_adds: float) -> None:
        """A step measures the resource that it waited for, and shows that the other is at least that fast."""
        per_byte = seconds / bytes_read
        per_multiply_add = seconds / multiply_adds
        is_memory_bound = rows <= _FEW_ROWS
        is_compute_bound = rows >= _MANY_ROWS and per_byte > _COMPUTE_BOUND_FACTOR * self._seconds_per_byte
        if is_memory_bound or per_byte < self._seconds_per_byte:
            self._seconds_per_byte = _moving_average(self._seconds_per_byte, per_byte)
        if is_compute_bound or per_multiply_add < self._seconds_per_multiply_add:
            self._seconds_per_multiply_add = _moving_average(self._seconds_per_multiply_add, per_multiply_add)

    def record_round_trip(self, seconds: float, wire_bytes: float) -> None:
        """`seconds` includes the transfer of `wire_bytes`, and the broker's own time for a hop."""
        latency = seconds - wire_bytes / self._link_bytes_per_second
        hop_seconds = _moving_average(self._round_trip_seconds + HOP_SECONDS, latency)
        self._round_trip_seconds = min(max(hop_seconds - HOP_SECONDS, 0.0), _MAX_ROUND_TRIP_SECONDS)


def _moving_average(average: float, measured: float) -> float:
    clipped = min(max(measured, average / _MAX_SPEEDUP), _MAX_SLOWDOWN * average)
    updated = min(average + _WEIGHT_OF_A_STEP * (clipped - average), _MAX_SECONDS_PER_UNIT)
    return updated if updated > 0 else average  # speeds are its reciprocal
