"""The memory of the KV cache."""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.models.spec import ShardSpec
from shardctl.worker.engines.common.page_table import PAGE_TOKENS, PageTable, pool_pages
from shardctl.worker.engines.cpu.jobs import allocate


class PagedCache(PageTable):
    def __init__(self, spec: ShardSpec) -> None:
        a = spec.architecture
        shape = spec.end - spec.start, 2, a.kv_heads, pool_pages(spec), PAGE_TOKENS * a.head_dim
        self.memory = allocate(np.float16, *shape)
        """By layer, keys or values, head and page."""
        super().__init__(spec, partial(_copy_page, self.memory))


def _copy_page(memory: NDArray[np.float16], source: int, target: int) -> None:
    for head in memory.reshape(-1, *memory.shape[3:]):
        head[target] = head[source]
