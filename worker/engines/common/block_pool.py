"""Numbered pieces of a cache's memory, which sequences share until one of them writes."""

from collections import Counter
from collections.abc import Callable, Iterable
from heapq import heappop, heappush


class BlockPool:
    """The reference counts of equal blocks: the pages of a KV cache, or the slots of recurrent states."""

    def __init__(self, size: int, copy: Callable[[int, int], None]) -> None:
        self._copy = copy  # takes a source and a target
        self._ref_counts = [0] * size
        # Lowest first, so that memory is touched only as far as the pool has ever been full.
        self._free = list(range(size))

    def allocate(self) -> int:
        block = heappop(self._free)
        self._ref_counts[block] = 1
        return block

    def share(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._ref_counts[block] += 1

    def release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._ref_counts[block] -= 1
            if not self._ref_counts[block]:
                heappush(self._free, block)

    def for_writing(self, block: int) -> int:
        """The block itself, or a copy if anything else holds it too."""
        if self._ref_counts[block] == 1:
            return block
        own = self.allocate()
        self._copy(block, own)
        self.release([block])
        return own

    def check_room(self, new: int, written: Iterable[int], what: str) -> None:
        """Raise unless there are `new` blocks, and the copies that writing to `written` takes."""
        # The last holder of a block keeps it.
        needed = new + sum(min(count, self._ref_counts[block] - 1) for block, count in Counter(written).items())
        free = len(self._free)
        if needed > free:
            raise ValueError(f"The KV cache is full: a step needs {needed} more {what}, and {free} are free.")
