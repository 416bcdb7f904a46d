"""What comes before attention: the norms and the rope of each head, and storing keys and values."""

from typing import NamedTuple

from shardctl.worker.engines.tinygrad import language as k
from shardctl.worker.engines.tinygrad.kernels.norms import sum_of_squares
from shardctl.worker.engines.tinygrad.kernels.rope import DeviceRotation
from shardctl.worker.engines.tinygrad.kernels.spans import Visibility
from shardctl.worker.engines.tinygrad.language import Array, Index, Value
from shardctl.worker.engines.tinygrad.memory import result_for


class RawHeads(NamedTuple):
    """Queries, keys or values as their matrix gave them, with what is still to be done to each head."""

    values: Array
    size: int  # of a head
    eps: float | None = None  # of its RMS norm, if it has one
    gain: Array | None = None
    rotation: DeviceRotation | None = None

    @property
    def heads(self) -> int:
        return self.values.shape[1] // self.size


def prepare_heads(queries: RawHeads, cached: list[RawHeads], cache: Array, seen: Visibility) -> Array:
    """Store the `cached` parts of each row's token one after another, and return the finished queries."""
    out = result_for(queries.values)
    _prepare_heads(out, queries, cached, cache, seen)
    return out


@k.kernel
def _prepare_heads(out: Array, queries: RawHeads, cached: list[RawHeads], cache: Array, seen: Visibility) -> None:
    """A group takes one head of one row."""
    row, head = k.grid_of_rows(out, sum(part.heads for part in (queries, *cached)), threads=64)
    first_word = 0
    for part in cached:
        with k.when((head >= 0) & (head < part.heads)):
            token = seen.token(cache, seen.spans.of_row(row).sequence, seen.positions[row])
            finished = _Head(part, row, head)
            for word in k.spread(part.size // 2):
                token[first_word + head * (part.size // 2) + word] = k.pack_halves(*finished.pair(word))
        head -= part.heads
        first_word += part.heads * part.size // 2
    with k.when(head >= 0):
        finished = _Head(queries, row, head)
        for word in k.spread(queries.size // 2):
            out.store((row, head * queries.size + 2 * word), finished.pair(word))


class _Head:
    """One head of one row, inside the kernel."""

    def __init__(self, part: RawHeads, row: Value, head: Value) -> None:
        self._part = part
        self._row = row
        self._raw = part.values.at(row).reshape(-1, part.size).at(head)
        self._scale = 1.0 if part.eps is None else 1 / k.sqrt(sum_of_squares(self._raw) / part.size + part.eps)

    def pair(self, word: Value) -> list[Value]:
        """The two values that one word of the cache holds."""
        rotation = self._part.rotation
        dims = 2 * word, 2 * word + 1
        return [rotation.apply(self._normalised, self._row, dim) if rotation else self._normalised(dim) for dim in dims]

    def _normalised(self, dim: Index) -> Value:
        value = self._raw[dim] * self._scale
        return value * self._part.gain[dim] if self._part.gain else value
