"""Finished sequences, kept in the workers' KV caches until their room is needed."""

from array import array
from bisect import bisect_left
from collections.abc import Callable, Sequence

from shardctl.broker.core.serving.snapshots import SnapshotLedger
from shardctl.shared.protocol.steps import CacheOperation, DropSnapshot, Fork, Free, Truncate


class PrefixCache:
    """The tokens of the finished sequences that a pipeline's stages still hold.

    It is only bookkeeping. What the stages must do is given to `emit`, and reaches them with the next step.

    If the model's state cannot be cut, each of them ends at a snapshot, and so needs no state of its own.
    """

    def __init__(self, emit: Callable[[CacheOperation], None], snapshots: SnapshotLedger) -> None:
        self.tokens = 0  # in all entries
        self._entries: dict[int, array[int]] = {}  # by handle, least recently used first
        self._emit = emit
        self._snapshots = snapshots

    def __len__(self) -> int:
        return len(self._entries)

    def keep(self, handle: int, tokens: "array[int]") -> None:
        """Add a sequence, in place of those that are prefixes of it and have no snapshot that it lacks."""
        own_snapshots = set(self._snapshots.lengths(handle))
        for other, held in list(self._entries.items()):
            if held == tokens[: len(held)] and own_snapshots.issuperset(self._snapshots.lengths(other)):
                self._evict(other)
        self._insert(handle, tokens)
        self._snapshots.start_ageing(handle)

    def longest_match(self, tokens: "array[int]") -> int:
        """How many of the tokens a fork would have."""
        return max(self._matches(tokens).values(), default=0)

    def branch_point(self, tokens: "array[int]") -> int:
        """Where the tokens part from the sequence that is most like them, whether or not it has a snapshot there."""
        return max((common_length(held, tokens) for held in self._entries.values()), default=0)

    def fork(self, handle: int, tokens: "array[int]", room: int, slots: int) -> int:
        """Start `handle` from the longest cached prefix of `tokens`, and return its length.

        The cache shrinks to `room` tokens in `slots` sequences first, since a fork is charged in full.
        """
        lengths = self._matches(tokens)
        parent = max(reversed(lengths), key=lengths.__getitem__, default=None)
        if parent is None or not lengths[parent]:
            self.shrink(room, slots)
            return 0
        fork = Fork(handle, parent, lengths[parent])
        held = self._remove(parent)  # so that shrinking spares it
        if len(held) <= room and slots > 0:
            self.shrink(room - len(held), slots - 1)
            self._emit(fork)
            self._insert(parent, held)
        else:
            self.shrink(room, slots)
            self._emit(fork)
            self._emit(Free(parent))
        return fork.length

    def shrink(self, room: int, slots: int) -> None:
        """Keep at most `room` tokens in `slots` sequences."""
        while self.tokens > room or len(self._entries) > slots:
            handle, held = next(iter(self._entries.items()))
            excess = self.tokens - room
            if len(self._entries) > slots or excess >= len(held):
                self._evict(handle)
            else:  # the start of a sequence is what others are most likely to share
                self._shorten(handle, len(held) - excess)

    def shrink_snapshots(self, room: int) -> None:
        """Keep at most `room` bytes of snapshots, those of running sequences included."""
        while self._snapshots.bytes > room:
            snapshot = self._snapshots.least_valuable()
            for handle in list(snapshot.holders):
                if len(self._entries.get(handle, ())) == snapshot.length:
                    self._shorten(handle, snapshot.length - 1)
                else:
                    self._emit(DropSnapshot(handle, snapshot.length))

    def _matches(self, tokens: "array[int]") -> dict[int, int]:
        return {
            handle: self._snapshots.last_cut(handle, common_length(held, tokens))
            for handle, held in self._entries.items()
        }

    def _shorten(self, handle: int, at_most: int) -> None:
        length = self._snapshots.last_cut(handle, at_most)
        if not length:
            self._evict(handle)
            return
        held = self._entries[handle]
        self.tokens -= len(held) - length
        del held[length:]
        self._emit(Truncate(handle, length))

    def _insert(self, handle: int, tokens: "array[int]") -> None:
        self._entries[handle] = tokens
        self.tokens += len(tokens)

    def _remove(self, handle: int) -> "array[int]":
        tokens = self._entries.pop(handle)
        self.tokens -= len(tokens)
        return tokens

    def _evict(self, handle: int) -> None:
        self._remove(handle)
        self._emit(Free(handle))


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    """Of two sequences of one type. By bisection, since comparing slices runs in C and a loop over tokens would not."""
    return bisect_left(range(1, min(len(a), len(b)) + 1), True, key=lambda length: a[:length] != b[:length])
