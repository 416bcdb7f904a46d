"""A worker's speeds: at first as it measured them itself, and then as its real steps show them."""

from dataclasses import dataclass

from shardctl.broker.core.planning.costs import HOP_SECONDS
from shardctl.shared.protocol.speeds import Speeds

_WEIGHT_OF_A_STEP = 0.1
# One odd step, such as the first after a pause, counts as no worse than this.
_MOST_SURPRISE = 3.0
_FEW_ROWS, _MANY_ROWS = 2, 8


@dataclass
class SpeedEstimate:
    """For one model, since its dtype and its shapes change what the same machine achieves."""

    stated: Speeds
    seconds_per_byte: float
    seconds_per_multiply_add: float
    round_trip_seconds: float

    @classmethod
    def starting_at(cls, speeds: Speeds) -> "SpeedEstimate":
        bandwidth, compute = speeds.memory_bytes_per_second, speeds.multiply_adds_per_second
        return cls(speeds, 1 / bandwidth, 1 / compute, speeds.round_trip_seconds)

    @property
    def speeds(self) -> Speeds:
        rates = 1 / self.seconds_per_byte, 1 / self.seconds_per_multiply_add
        return Speeds(*rates, self.round_trip_seconds, self.stated.link_bytes_per_second)

    def step_took(self, seconds: float, rows: int, read: float, multiply_adds: float) -> None:
        """Few rows wait for memory and many for arithmetic. Any step shows that the other is at least that fast."""
        per_byte, per_multiply_add = seconds / read, seconds / multiply_adds
        is_compute_bound = rows >= _MANY_ROWS and per_byte > 1.2 * self.seconds_per_byte
        if rows <= _FEW_ROWS or per_byte < self.seconds_per_byte:
            self.seconds_per_byte = _follow(self.seconds_per_byte, per_byte)
        if is_compute_bound or per_multiply_add < self.seconds_per_multiply_add:
            self.seconds_per_multiply_add = _follow(self.seconds_per_multiply_add, per_multiply_add)

    def hop_took(self, seconds: float, wire_bytes: int) -> None:
        hop = _follow(self.round_trip_seconds + HOP_SECONDS, seconds - wire_bytes / self.stated.link_bytes_per_second)
        self.round_trip_seconds = min(max(hop - HOP_SECONDS, 0.0), 1e3)


def _follow(old: float, new: float) -> float:
    return min(old + _WEIGHT_OF_A_STEP * (min(max(new, old / 100), _MOST_SURPRISE * old) - old), 1.0) or old
