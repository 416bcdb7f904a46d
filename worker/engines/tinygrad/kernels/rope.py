"""The rotary position embedding."""

from typing import NamedTuple

from shardctl.shared.models.rope import Rope
from shardctl.worker.engines.tinygrad import language as k
from shardctl.worker.engines.tinygrad.language import Array, Value
from shardctl.worker.engines.tinygrad.memory import result_for


class RopeTable(NamedTuple):
    """What a rope's angles follow from. The arrays have an element for each pair of dimensions that it turns."""

    frequencies: Array
    axes: Array
    magnitude: float


def angles_of(positions: Array, table: RopeTable) -> Array:
    """For each row and pair, the cosine and the sine. A row has a position for each axis, or one for all."""
    out = result_for(positions, table.frequencies.size, 2)
    _angles(out, positions, table)
    return out


@k.kernel
def _angles(out: Array, positions: Array, table: RopeTable) -> None:
    row, pair = k.each(out, out.shape[1])
    position = positions[row, table.axes[pair] if positions.shape[1] > 1 else 0]
    radians = position.cast(k.FLOAT) * table.frequencies[pair]
    out.store((row, pair, 0), [each * table.magnitude for each in k.cosine_and_sine(radians)])


def rotate(x: Array, angles: Array, rope: Rope, head_dim: int) -> Array:
    """Turn the first pairs of each head."""
    out = result_for(x)
    _rotate(out, x.reshape(x.shape[0], -1, head_dim), angles, rope.interleaved)
    return out


@k.kernel
def _rotate(out: Array, x: Array, angles: Array, interleaved: bool) -> None:
    row, column = k.each(out, out.shape[1])
    out[row, column] = rotated(x.at(row, column // x.shape[2]), column % x.shape[2], angles.at(row), interleaved)


def rotated(head: Array, dim: Value, angles: Array, interleaved: bool) -> Value:
    """One value of a head after it has turned, inside a kernel."""
    pairs = angles.shape[0]
    # How far apart a pair's two dimensions are, and from one pair to the next.
    apart, step = (1, 2) if interleaved else (pairs, 1)
    pair = dim // step % pairs
    member = dim // apart % 2
    own, partner = head[dim], head[pair * step + (1 - member) * apart]
    cosine, sine = angles.load((pair, 0), 2)
    return k.where(dim < 2 * pairs, own * cosine + k.where(member.eq(0), -partner, partner) * sine, own)
