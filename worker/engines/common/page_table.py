"""Which pages of a KV cache each sequence holds. A fork shares its parent's pages until either writes to one."""

from collections import Counter
from collections.abc import Callable, Sequence
from heapq import heappop, heappush

from shardctl.shared.models.spec import MAX_PAGE_TOKENS, ShardSpec
from shardctl.shared.protocol.steps import Span
from shardctl.worker.engines.common.checks import check_prefix, check_spans

PAGE_TOKENS = MAX_PAGE_TOKENS


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def pool_pages(spec: ShardSpec) -> int:
    return spec.kv_capacity // PAGE_TOKENS


class PageTable:
    """The pages that each sequence holds in a paged KV cache, shared copy-on-write. The engine owns their memory."""

    def __init__(self, spec: ShardSpec, copy_page: Callable[[int, int], None]) -> None:
        self.lengths: dict[int, int] = {}  # in tokens, by handle
        self.pages: dict[int, list[int]] = {}  # in order, by handle
        self._spec = spec
        self._copy_page = copy_page  # takes a source and a target
        self._ref_counts = [0] * pool_pages(spec)  # for each page, the number of sequences that hold it
        # Lowest first, so that memory is touched only as far as the cache has ever been full.
        self._free = list(range(pool_pages(spec)))

    def extend(self, spans: Sequence[Span]) -> None:
        """Give every span pages of its own to write to, or raise and change nothing."""
        check_spans(self._spec, spans, self.lengths)
        self._check_room(spans)
        for span in spans:
            pages = self.pages.setdefault(span.handle, [])
            if self._writes_to_shared_page(span):
                shared = pages[-1]
                own = self._allocate_page()
                self._copy_page(shared, own)
                self._ref_counts[shared] -= 1
                pages[-1] = own
            self.lengths[span.handle] = span.start + span.count
            while len(pages) < pages_for(span.start + span.count):
                pages.append(self._allocate_page())

    def fork(self, handle: int, parent: int, length: int) -> None:
        if handle in self.lengths:
            raise ValueError(f"The sequence {handle} exists already.")
        check_prefix(parent, length, self.lengths)
        self.lengths[handle] = length
        self.pages[handle] = self.pages[parent][: pages_for(length)]
        for page in self.pages[handle]:
            self._ref_counts[page] += 1

    def truncate(self, handle: int, length: int) -> None:
        check_prefix(handle, length, self.lengths)
        self.lengths[handle] = length
        self._release(handle, keep=pages_for(length))

    def free(self, handle: int) -> None:
        check_prefix(handle, 0, self.lengths)
        self._release(handle, keep=0)
        del self.lengths[handle], self.pages[handle]

    def _release(self, handle: int, keep: int) -> None:
        while len(self.pages[handle]) > keep:
            page = self.pages[handle].pop()
            self._ref_counts[page] -= 1
            if not self._ref_counts[page]:
                heappush(self._free, page)

    def _check_room(self, spans: Sequence[Span]) -> None:
        needed = sum(pages_for(span.start + span.count) - pages_for(span.start) for span in spans)
        copies = Counter(self.pages[span.handle][-1] for span in spans if self._writes_to_shared_page(span))
        # The last holder of a page keeps it.
        needed += sum(min(count, self._ref_counts[page] - 1) for page, count in copies.items())
        if needed > len(self._free):
            raise ValueError(f"The KV cache is full: a step needs {needed} more pages, and {len(self._free)} are free.")

    def _writes_to_shared_page(self, span: Span) -> bool:
        appends_to_last_page = span.count > 0 and span.start % PAGE_TOKENS > 0
        return appends_to_last_page and self._ref_counts[self.pages[span.handle][-1]] > 1

    def _allocate_page(self) -> int:
        page = heappop(self._free)
        self._ref_counts[page] = 1
        return page
