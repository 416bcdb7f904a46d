"""The memory of the KV cache, and of the recurrent states."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.models.blocks import Attention, GatedDelta, LatentAttention
from shardctl.shared.models.spec import ShardSpec
from shardctl.worker.engines.common.page_table import PAGE_TOKENS, PageTable, Window, pool_pages
from shardctl.worker.engines.cpu.formats import whole_vectors
from shardctl.worker.engines.cpu.jobs import allocate


class PagedCache(PageTable):
    """A page table, and the memory that it hands out in every layer."""

    def __init__(self, spec: ShardSpec) -> None:
        # By layer. Pages or slots are the last axis but one, after keys or values and the head where there are such.
        self.memory: dict[int, NDArray[Any]] = {}
        paged: dict[Window, list[NDArray[Any]]] = {}
        recurrent: list[NDArray[Any]] = []
        for index, layer in spec.layers.items():
            window = layer.mixer.held_window(spec.model.context)
            pages = pool_pages(spec, window)
            match block := layer.mixer:
                case Attention() if block.kv_layer is not None:
                    self.memory[index] = self.memory[block.kv_layer]
                    continue
                case Attention():
                    memory = allocate(np.float16, 2, block.kv_heads, pages, PAGE_TOKENS * block.head_dim)
                    paged.setdefault(window, []).append(memory)
                case LatentAttention():
                    memory = allocate(np.float16, pages, PAGE_TOKENS * whole_vectors(block.cached_dim))
                    paged.setdefault(window, []).append(memory)
                case GatedDelta():
                    memory = allocate(np.uint8, spec.model.bounded_state.slots, block.state_bytes_per_sequence)
                    memory = memory.view(np.float32)
                    recurrent.append(memory)
            self.memory[index] = memory
        super().__init__(
            spec, lambda window, source, target: _copy(paged[window], source, target), partial(_copy, recurrent)
        )


def _copy(layers: Sequence[NDArray[Any]], source: int, target: int) -> None:
    """A head at a time, since NumPy would copy through a buffer what it cannot tell apart."""
    for layer in layers:
        for head in layer.reshape(-1, *layer.shape[-2:]):
            head[target] = head[source]
