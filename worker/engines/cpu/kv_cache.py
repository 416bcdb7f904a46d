"""The memory of the KV cache."""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.models.blocks import Attention
from shardctl.shared.models.spec import ShardSpec
from shardctl.worker.engines.common.page_table import PAGE_TOKENS, PageTable, pool_pages
from shardctl.worker.engines.cpu.jobs import allocate


class PagedCache(PageTable):
    """A page table, and the float16 pages that it hands out in every layer of attention."""

    def __init__(self, spec: ShardSpec) -> None:
        # By layer. Each array runs over keys or values, head and page.
        self.memory: dict[int, NDArray[np.float16]] = {
            index: allocate(np.float16, 2, layer.mixer.kv_heads, pool_pages(spec), PAGE_TOKENS * layer.mixer.head_dim)
            for index, layer in spec.layers.items()
            if isinstance(layer.mixer, Attention)
        }
        super().__init__(spec, partial(_copy_page, list(self.memory.values())))


def _copy_page(layers: list[NDArray[np.float16]], source: int, target: int) -> None:
    for layer in layers:
        for head in layer.reshape(-1, *layer.shape[2:]):
            head[target] = head[source]
