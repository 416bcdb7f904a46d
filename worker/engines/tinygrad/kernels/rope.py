"""The rotary position embedding."""

from collections.abc import Callable
from typing import NamedTuple

from shardctl.worker.engines.tinygrad import language as k
from shardctl.worker.engines.tinygrad.language import Array, Value
from shardctl.worker.engines.tinygrad.memory import result_for


class Frequencies(NamedTuple):
    """What a rope's angles follow from. The arrays have an element for each pair of dimensions that it turns."""

    frequencies: Array
    axes: Array
    magnitude: float


def angles_of(positions: Array, table: Frequencies) -> Array:
    """For each row and pair, the cosine and the sine. A row has a position for each axis, or one for all."""
    out = result_for(positions, table.frequencies.size, 2)
    _angles(out, positions, table)
    return out


@k.kernel
def _angles(out: Array, positions: Array, table: Frequencies) -> None:
    row, pair = k.each(out, out.shape[1])
    position = positions[row, table.axes[pair] if positions.shape[1] > 1 else 0]
    radians = position.cast(k.FLOAT) * table.frequencies[pair]
    out.store((row, pair, 0), [each * table.magnitude for each in k.cosine_and_sine(radians)])


class DeviceRotation(NamedTuple):
    """The turning of the first pairs of a head's dimensions."""

    angles: Array  # from `angles_of`
    interleaved: bool

    def apply(self, value_at: Callable[[Value], Value], row: Value, dim: Value) -> Value:
        """One value of a head after it has turned, inside a kernel."""
        pairs = self.angles.shape[1]
        # How far apart a pair's two dimensions are, and from one pair to the next.
        apart, step = (1, 2) if self.interleaved else (pairs, 1)
        pair = dim // step % pairs
        member = dim // apart % 2
        own, partner = value_at(dim), value_at(pair * step + (1 - member) * apart)
        cosine, sine = self.angles.load((row, pair, 0), 2)
        return k.where(dim < 2 * pairs, own * cosine + k.where(member.eq(0), -partner, partner) * sine, own)
