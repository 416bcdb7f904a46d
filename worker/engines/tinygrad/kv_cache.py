"""The memory of the KV cache, and of the recurrent states."""

from collections.abc import Sequence
from typing import assert_never

import numpy as np
from tinygrad import Tensor, UOp

from shardctl.shared.models.blocks import Attention, GatedDelta, LatentAttention
from shardctl.shared.models.spec import ShardSpec
from shardctl.worker.engines.common.page_table import PAGE_TOKENS, PageTable, Window, pool_pages
from shardctl.worker.engines.tinygrad.backend import JitProgram, allocate, write
from shardctl.worker.engines.tinygrad.kernels.loops import Loops, as_index, launch

_FLOAT32_BYTES = 4


class DeviceCache(PageTable):
    """A page table, and the memory that it hands out in every layer."""

    def __init__(self, spec: ShardSpec, device: str) -> None:
        self.memory: dict[int, Tensor] = {}  # by layer, with a row for each page or slot
        paged: dict[Window, list[Tensor]] = {}
        recurrent: list[Tensor] = []
        for index, layer in spec.layers.items():
            match block := layer.mixer:
                case Attention() if block.kv_layer is not None:
                    memory = self.memory[block.kv_layer]
                case Attention() | LatentAttention():
                    window = block.held_window(spec.model.context)
                    width = 2 * block.kv_heads * block.head_dim if isinstance(block, Attention) else block.cached_dim
                    memory = allocate(device, "float16", pool_pages(spec, window), PAGE_TOKENS * width)
                    paged.setdefault(window, []).append(memory)
                case GatedDelta():
                    floats = block.state_bytes_per_sequence // _FLOAT32_BYTES
                    memory = allocate(device, "float32", spec.model.bounded_state.slots, floats)
                    recurrent.append(memory)
                case _:
                    assert_never(block)
            self.memory[index] = memory
        page_copiers = {window: _RowCopier(layers, device) for window, layers in paged.items()}
        super().__init__(
            spec,
            copy_page=lambda window, source, target: page_copiers[window](source, target),
            copy_slot=_RowCopier(recurrent, device),
        )


class _RowCopier:
    """The program that copies a page or a slot in each of some layers."""

    def __init__(self, layers: Sequence[Tensor], device: str) -> None:
        rows = allocate(device, "int32", 2)  # the source and the target
        self._rows = rows
        if layers:
            self._program = JitProgram(lambda: [launch(_copy_row, memory, rows) for memory in layers])

    def __call__(self, source: int, target: int) -> None:
        write(self._rows, np.array([source, target]))
        self._program()


def _copy_row(loops: Loops, memory: UOp, source_and_target: UOp) -> UOp:
    _, column = loops.each(1, memory.shape[1])
    source, target = (as_index(source_and_target[which], memory.shape[0]) for which in (0, 1))
    return memory[target, column].store(memory[source, column])
