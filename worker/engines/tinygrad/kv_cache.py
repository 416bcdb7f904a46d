"""The memory of the KV cache and of the recurrent states, and the lists by which kernels find a sequence's pages."""

from collections.abc import Sequence
from typing import assert_never

import numpy as np

from shardctl.shared.models.blocks import Attention, GatedDelta, LatentAttention
from shardctl.shared.models.bounded_state import pages_for
from shardctl.shared.models.spec import ShardSpec
from shardctl.worker.engines.common.page_table import PAGE_TOKENS, PageRun, PageTable, Window, pool_pages
from shardctl.worker.engines.tinygrad import language as k
from shardctl.worker.engines.tinygrad.language import FLOAT, INT, WORD, Array
from shardctl.worker.engines.tinygrad.memory import WORD_BYTES, allocate, has_views, upload, write


class DeviceCache(PageTable):
    """A page table, and the memory that it hands out in every layer."""

    def __init__(self, spec: ShardSpec, device: str) -> None:
        self.memory: dict[int, Array] = {}  # by layer: pages of tokens of float16s, or slots of floats
        paged: dict[Window, list[Array]] = {}
        recurrent: list[Array] = []
        for index, layer in spec.layers.items():
            match block := layer.mixer:
                case Attention() if block.kv_layer is not None:
                    memory = self.memory[block.kv_layer]
                case Attention() | LatentAttention():
                    window = block.held_window(spec.model.context)
                    halves = 2 * block.kv_heads * block.head_dim if isinstance(block, Attention) else block.cached_dim
                    memory = allocate(device, WORD, pool_pages(spec, window), PAGE_TOKENS, halves // 2)
                    paged.setdefault(window, []).append(memory)
                case GatedDelta():
                    floats = block.state_bytes_per_sequence // WORD_BYTES
                    memory = allocate(device, FLOAT, spec.model.bounded_state.slots, floats)
                    recurrent.append(memory)
                case _:
                    assert_never(block)
            self.memory[index] = memory
        self.page_lists = {window: PageLists(spec, device) for window in paged}
        self._list_numbers: dict[int, int] = {}  # by handle
        self._unused_numbers = list(range(spec.limits.sequences))
        page_copiers = {window: _RowCopier(layers, device) for window, layers in paged.items()}
        super().__init__(
            spec,
            copy_page=lambda window, source, target: page_copiers[window](source, target),
            copy_slot=_RowCopier(recurrent, device),
        )

    def publish_pages(self, handle: int) -> int:
        """Bring the device's lists of that sequence's pages up to date, and return their row."""
        if handle not in self._list_numbers:
            self._list_numbers[handle] = self._unused_numbers.pop()
        number = self._list_numbers[handle]
        for window, lists in self.page_lists.items():
            lists.update(number, self.pages(handle, window))
        return number

    def free(self, handle: int) -> None:
        super().free(handle)
        if handle in self._list_numbers:
            self._unused_numbers.append(self._list_numbers.pop(handle))


class PageLists:
    """Each sequence's pages in one pool. They stay on the device, so that a step copies only the new ones."""

    def __init__(self, spec: ShardSpec, device: str) -> None:
        self._on_host = np.zeros((spec.limits.sequences, pages_for(spec.model.context)), np.int32)
        self._latest = [PageRun() for _ in self._on_host]
        self.array = upload(device, INT, self._on_host)

    def update(self, number: int, run: PageRun) -> None:
        if run == self._latest[number]:
            return
        listed = self._on_host[number, run.first : run.first + len(run.pages)]
        changed = np.flatnonzero(listed != run.pages)
        if has_views(self.array.device) and len(changed):
            write(self.array.at(number), [*run.pages][changed[0] :], run.first + int(changed[0]))
        listed[:] = run.pages  # only now, since a copy that failed must not count as done
        if not has_views(self.array.device):
            write(self.array, self._on_host)
        self._latest[number] = PageRun(run.first, [*run.pages])


class _RowCopier:
    """The program that copies a page or a slot in each of some layers."""

    def __init__(self, layers: Sequence[Array], device: str) -> None:
        rows = self._rows = allocate(device, INT, 2)  # the source and the target

        def copy() -> list[Array]:
            for memory in layers:
                _copy_row(memory.reshape(memory.shape[0], -1), rows)
            return []

        self._program = k.DeviceProgram(copy, k.Scratch())

    def __call__(self, source: int, target: int) -> None:
        write(self._rows, [source, target])
        self._program()


@k.kernel
def _copy_row(memory: Array, source_and_target: Array) -> None:
    _, column = k.each(source_and_target.reshape(1, 2), memory.shape[1])
    memory[source_and_target[1], column] = memory[source_and_target[0], column]
