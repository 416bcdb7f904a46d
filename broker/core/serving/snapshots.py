"""Snapshots of state that cannot be cut: where a sequence takes them, who holds them, and which to give up."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from shardctl.broker.core.interfaces import Boundaries
from shardctl.shared.models.bounded_state import BoundedState
from shardctl.shared.protocol.steps import CacheOperation, DropSnapshot, Fork, Free, Truncate

# A snapshot ends a chunk, and the step that this adds takes about as long as so many tokens of a prompt.
_MIN_SAVED_TOKENS = 8


class SnapshotKind(Enum):
    """Why a snapshot is held. The value says how likely it is to be forked from, compared with the others."""

    GUESS = 1  # at an interval, at the end of an answer, or of a turn that a later one has passed
    TURN = 8  # where a conversation is expected to go on
    LASTING = 32  # where many prompts are expected to part, as after a system prompt
    ROLLBACK = 1_000_000  # before drafts that are being verified


class DueSnapshot(NamedTuple):
    """A length at which a sequence is to take a snapshot."""

    length: int
    kind: SnapshotKind


def due_snapshots(start: int, end: int, boundaries: Boundaries, interval: int) -> Iterator[DueSnapshot]:
    """The snapshots of a sequence that grows from `start` to `end`: at its boundaries, and at intervals."""
    for boundary in sorted([boundaries.stable, *boundaries.lasting]):
        if boundary - start >= _MIN_SAVED_TOKENS:
            yield from _intervals(start, boundary, interval)
            yield DueSnapshot(boundary, SnapshotKind.LASTING if boundary in boundaries.lasting else SnapshotKind.TURN)
            start = boundary
    yield from _intervals(start, end, interval)


def _intervals(start: int, end: int, interval: int) -> Iterator[DueSnapshot]:
    return (DueSnapshot(length, SnapshotKind.GUESS) for length in range(start + interval, end, interval))


@dataclass(eq=False, slots=True)
class HeldSnapshot:
    """One snapshot in the workers' caches. Forks share it, so it is charged once."""

    length: int
    kind: SnapshotKind
    last_used: int | None = None  # on the ledger's clock; None while no request has had the chance
    holders: list[int] = field(default_factory=list)  # by handle

    def record_hit(self, clock: int) -> None:
        self.last_used = clock
        if self.kind in (SnapshotKind.GUESS, SnapshotKind.ROLLBACK):
            self.kind = SnapshotKind.TURN


class SnapshotLedger:
    """The snapshots that a pipeline's sequences hold. It follows the same cache operations as the stages do."""

    def __init__(self, state: BoundedState) -> None:
        self.bytes = 0
        self.cuts_anywhere = not state.exists  # if so, it stays empty
        self._state = state
        self._held: dict[int, list[HeldSnapshot]] = {}  # by handle, shortest first
        self._clock = 0  # counts the sequences that have entered the prefix cache

    def lengths(self, handle: int) -> list[int]:
        return [snapshot.length for snapshot in self._held.get(handle, ())]

    def rollback_lengths(self, handle: int) -> list[int]:
        return [snapshot.length for snapshot in self._held.get(handle, ()) if snapshot.kind is SnapshotKind.ROLLBACK]

    def last_cut(self, handle: int, length: int) -> int:
        """The most tokens, up to `length`, that a sequence can be forked at or cut back to."""
        if self.cuts_anywhere:
            return length
        return max((each for each in self.lengths(handle) if each <= length), default=0)

    def add(self, handle: int, length: int, kind: SnapshotKind) -> None:
        for earlier in self._held.get(handle, ()):
            if earlier.kind is SnapshotKind.TURN and kind in (SnapshotKind.TURN, SnapshotKind.LASTING):
                earlier.kind = SnapshotKind.GUESS
        self._hold(handle, HeldSnapshot(length, kind))
        self.bytes += self._state.charge(length)

    def apply(self, operation: CacheOperation) -> None:
        match operation:
            case Fork(handle, parent, length):
                self._inherit(handle, parent, length)
            case Truncate(handle, length):
                self._release(handle, [each for each in self.lengths(handle) if each > length])
            case DropSnapshot(handle, length):
                self._release(handle, [length])
            case Free(handle):
                self._release(handle, self.lengths(handle))
                self._held.pop(handle, None)

    def start_ageing(self, handle: int) -> None:
        """The sequence has entered the prefix cache, so that its snapshots can be used from now on."""
        self._clock += 1
        for snapshot in self._held.get(handle, ()):
            if snapshot.last_used is None:
                snapshot.last_used = self._clock
            if snapshot.kind is SnapshotKind.ROLLBACK:
                snapshot.kind = SnapshotKind.GUESS

    def least_valuable(self) -> HeldSnapshot:
        """The one that saves the fewest tokens for its kind and age. So those of a long sequence thin out evenly."""
        values: dict[HeldSnapshot, float] = {}
        # On a tie the newest sequence loses, or a burst of like prompts would keep every copy out of the cache.
        for snapshots in reversed(self._held.values()):
            previous = previous_boundary = 0
            for snapshot in snapshots:
                if snapshot.kind is SnapshotKind.GUESS:
                    saved = snapshot.length - previous
                else:  # a guess just before it is no reason to give it up
                    saved = snapshot.length - previous_boundary
                    previous_boundary = snapshot.length
                previous = snapshot.length
                age = 0 if snapshot.last_used is None else self._clock - snapshot.last_used
                values[snapshot] = saved * snapshot.kind.value / (1 + age)
        return min(values, key=values.__getitem__)

    def _inherit(self, handle: int, parent: int, length: int) -> None:
        for snapshot in self._held.get(parent, ()):
            if snapshot.length <= length:
                self._hold(handle, snapshot)
            if snapshot.length == length:
                snapshot.record_hit(self._clock)

    def _hold(self, handle: int, snapshot: HeldSnapshot) -> None:
        self._held.setdefault(handle, []).append(snapshot)
        snapshot.holders.append(handle)

    def _release(self, handle: int, lengths: list[int]) -> None:
        for snapshot in [each for each in self._held.get(handle, ()) if each.length in lengths]:
            self._held[handle].remove(snapshot)
            snapshot.holders.remove(handle)
            if not snapshot.holders:
                self.bytes -= self._state.charge(snapshot.length)
