"""Finished sequences, kept in the workers' KV caches until their room is needed."""

from array import array
from bisect import bisect_left

from shardctl.shared.protocol.steps import CacheOperation, Fork, Free, Truncate


class PrefixCache:
    """Only bookkeeping: what the stages must do is appended to `operations`, which ride in the next step."""

    def __init__(self, operations: list[CacheOperation]) -> None:
        self._operations = operations
        self._entries: dict[int, array[int]] = {}  # by handle, least recently used first
        self.tokens = 0

    def __len__(self) -> int:
        return len(self._entries)

    def keep(self, handle: int, tokens: "array[int]") -> None:
        for other, held in list(self._entries.items()):
            if held == tokens[: len(held)]:
                self._evict(other)
        self._entries[handle] = tokens
        self.tokens += len(tokens)

    def longest_match(self, tokens: "array[int]") -> int:
        return max((_common_length(held, tokens) for held in self._entries.values()), default=0)

    def fork(self, handle: int, tokens: "array[int]", room: int, slots: int) -> int:
        """Start `handle` from the longest cached prefix of `tokens`, and return its length.

        The cache shrinks to `room` tokens in `slots` sequences first, since a fork is charged in full.
        """
        lengths = {other: _common_length(held, tokens) for other, held in self._entries.items()}
        parent = max(reversed(lengths), key=lengths.__getitem__, default=None)
        if parent is None or not lengths[parent]:
            self.shrink(room, slots)
            return 0
        held = self._entries.pop(parent)
        self.tokens -= len(held)
        parent_stays = len(held) <= room and slots > 0
        self.shrink(room - len(held) * parent_stays, slots - parent_stays)
        self._operations.append(Fork(handle, parent, lengths[parent]))
        if parent_stays:
            self._entries[parent] = held
            self.tokens += len(held)
        else:
            self._operations.append(Free(parent))
        return lengths[parent]

    def shrink(self, room: int, slots: int) -> None:
        while self.tokens > room or len(self._entries) > slots:
            handle, held = next(iter(self._entries.items()))
            excess = self.tokens - room
            if len(self._entries) > slots or excess >= len(held):
                self._evict(handle)
            else:  # the start of a sequence is what others are most likely to share
                del held[-excess:]
                self.tokens -= excess
                self._operations.append(Truncate(handle, len(held)))

    def _evict(self, handle: int) -> None:
        self.tokens -= len(self._entries.pop(handle))
        self._operations.append(Free(handle))


def _common_length(a: "array[int]", b: "array[int]") -> int:
    return bisect_left(range(1, min(len(a), len(b)) + 1), True, key=lambda length: a[:length] != b[:length])
