"""The state that stops growing with a sequence, and so cannot be cut back: recurrent state, and sliding windows."""

from collections import Counter
from dataclasses import dataclass
from functools import lru_cache

from shardctl.shared.models.architecture import Architecture

# Engines may keep their KV cache in pages of up to this many tokens, and so waste that much on every sequence.
MAX_PAGE_TOKENS = 32
# A window rarely begins where a page does, and a step may add to it before its oldest page goes.
_SPARE_WINDOW_PAGES = 2

# The budget holds one long sequence's state for so many tokens of the KV cache, and never fewer than the minimum.
_KV_TOKENS_FOR_EACH_STATE = 4096
_MIN_STATES = 8
# Small states are given more, as long as all of them together stay small.
_MAX_SMALL_STATES = 128
_SMALL_BYTES = 256 << 20


def pages_for(tokens: int) -> int:
    return -(-tokens // MAX_PAGE_TOKENS)


@dataclass(frozen=True)
class BoundedState:
    """What such state costs in all of a model's layers, and how much of it a pipeline holds.

    Every sequence is charged for it, and every snapshot. A shard has room for whatever stays within `budget`.
    """

    recurrent_bytes: int  # of one sequence
    page_bytes: dict[int, int]  # for each size of window, one page in all layers that have it
    kv_tokens: int

    @property
    def exists(self) -> bool:
        """If so, a sequence can be forked or cut back only at its end, or where it has a snapshot."""
        return bool(self.recurrent_bytes or self.page_bytes)

    def charge(self, length: int) -> int:
        """The bytes for a sequence, or a snapshot, of that many tokens."""
        total = self.recurrent_bytes
        for window, page_bytes in self.page_bytes.items():
            total += page_bytes * (pages_for(min(length, window)) + _SPARE_WINDOW_PAGES)
        return total

    @property
    def budget(self) -> int:
        largest = self.charge(self.kv_tokens)
        states = max(self.kv_tokens // _KV_TOKENS_FOR_EACH_STATE, _MIN_STATES)
        return max(states * largest, min(_MAX_SMALL_STATES * largest, _SMALL_BYTES))

    @property
    def slots(self) -> int:
        """How many recurrent states a shard has room for."""
        return self.budget // self.recurrent_bytes if self.recurrent_bytes else 0

    def window_pages(self, window: int, step_tokens: int) -> int:
        """How many pages a shard has for that size of window, with those that one step adds for a while."""
        return self.budget // self.page_bytes[window] + pages_for(step_tokens)


@lru_cache(maxsize=256)
def bounded_state(architecture: Architecture, context: int, kv_tokens: int) -> BoundedState:
    blocks = [block for layer in architecture.layers for block in layer.blocks]
    page_bytes: Counter[int] = Counter()
    for block in blocks:
        if window := block.held_window(context):
            page_bytes[window] += MAX_PAGE_TOKENS * block.state_bytes_per_token
    return BoundedState(sum(block.state_bytes_per_sequence for block in blocks), dict(page_bytes), kv_tokens)
