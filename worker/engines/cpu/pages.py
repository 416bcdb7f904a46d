"""The KV cache: which pages each sequence holds. A fork shares its parent's pages until either writes to one."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from heapq import heappop, heappush

import numpy as np

from shardctl.shared.model import MAX_SEQUENCES, ShardSpec
from shardctl.shared.steps import Span
from shardctl.worker.engines.cpu.attention import PAGE_TOKENS
from shardctl.worker.engines.cpu.jobs import allocate


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass
class CachedSequence:
    length: int = 0
    pages: list[int] = field(default_factory=list)


class PagedCache:
    def __init__(self, spec: ShardSpec) -> None:
        a = spec.model.architecture
        pages = spec.model.kv_tokens // PAGE_TOKENS + MAX_SEQUENCES
        shape = spec.end - spec.start, 2, a.kv_heads, pages, PAGE_TOKENS * a.head_dim
        self.memory = allocate(np.float16, *shape)
        """By layer, keys or values, head and page."""
        self.sequences: dict[int, CachedSequence] = {}
        self._context = spec.model.context
        self._holders = [0] * pages
        # Lowest first, so that memory is touched only as far as the cache has ever been full.
        self._free = list(range(pages))

    def extend(self, spans: Sequence[Span]) -> None:
        """Give every span pages of its own to write to, or raise and change nothing."""
        self._check(spans)
        for span in spans:
            sequence = self.sequences.setdefault(span.handle, CachedSequence())
            if self._writes_to_shared_page(sequence, span):
                shared, own = sequence.pages[-1], self._take()
                for head in self.memory.reshape(-1, *self.memory.shape[3:]):
                    head[own] = head[shared]
                self._holders[shared] -= 1
                sequence.pages[-1] = own
            sequence.length += span.count
            while len(sequence.pages) < pages_for(sequence.length):
                sequence.pages.append(self._take())

    def fork(self, handle: int, parent: int, length: int) -> None:
        if handle in self.sequences:
            raise ValueError(f"The sequence {handle} exists already.")
        pages = self._holding(parent, length).pages[: pages_for(length)]
        for page in pages:
            self._holders[page] += 1
        self.sequences[handle] = CachedSequence(length, pages)

    def truncate(self, handle: int, length: int) -> None:
        sequence = self._holding(handle, length)
        sequence.length = length
        while len(sequence.pages) > pages_for(length):
            page = sequence.pages.pop()
            self._holders[page] -= 1
            if not self._holders[page]:
                heappush(self._free, page)

    def free(self, handle: int) -> None:
        self.truncate(handle, 0)
        del self.sequences[handle]

    def _check(self, spans: Sequence[Span]) -> None:
        if len({span.handle for span in spans}) < len(spans):
            raise ValueError("A step has two spans of one sequence.")
        needed = 0
        copies: dict[int, int] = {}
        for span in spans:
            sequence = (
                self._holding(span.handle, 0) if span.start else self.sequences.get(span.handle, CachedSequence())
            )
            if span.start != sequence.length or span.count < 0:
                raise ValueError(f"{span} does not continue its sequence, which has {sequence.length} tokens.")
            if span.start + span.count > self._context:
                raise ValueError(f"{span} runs past the context of {self._context} tokens.")
            needed += pages_for(span.start + span.count) - len(sequence.pages)
            if self._writes_to_shared_page(sequence, span):
                copies[sequence.pages[-1]] = copies.get(sequence.pages[-1], 0) + 1
        # The last holder of a page keeps it.
        needed += sum(min(count, self._holders[page] - 1) for page, count in copies.items())
        if needed > len(self._free):
            raise ValueError(f"The KV cache is full: a step needs {needed} more pages, and {len(self._free)} are free.")

    def _holding(self, handle: int, length: int) -> CachedSequence:
        sequence = self.sequences.get(handle)
        if sequence is None:
            raise ValueError(f"There is no sequence {handle}.")
        if not 0 <= length <= sequence.length:
            raise ValueError(f"The sequence {handle} has {sequence.length} tokens, not {length}.")
        return sequence

    def _writes_to_shared_page(self, sequence: CachedSequence, span: Span) -> bool:
        return span.count > 0 and span.start % PAGE_TOKENS > 0 and self._holders[sequence.pages[-1]] > 1

    def _take(self) -> int:
        page = heappop(self._free)
        self._holders[page] = 1
        return page
