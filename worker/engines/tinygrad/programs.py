"""The handful of programs that a shard ever runs on its device. Each is compiled when it is made."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tinygrad import Tensor

from shardctl.shared.models.spec import ShardSpec
from shardctl.worker.engines.tinygrad.backend import JitProgram, allocate, read, write
from shardctl.worker.engines.tinygrad.batch import BatchRow, DeviceBatch
from shardctl.worker.engines.tinygrad.kernels.attention import copy_page
from shardctl.worker.engines.tinygrad.kernels.loops import SymbolicCount
from shardctl.worker.engines.tinygrad.model import TinygradModel


class LayersProgram:
    """The program that runs the layers, from inputs to hidden states, up to `rows` at a time."""

    def __init__(self, model: TinygradModel, spec: ShardSpec, device: str, rows: int) -> None:
        batch = DeviceBatch(spec, device, rows)
        self._batch = batch
        # The first run writes to page 0, which no sequence has yet.
        counts = batch.fill([BatchRow(0, [0])], np.zeros((1, *batch.inputs.shape[1:])))
        self._program = JitProgram(lambda: model.hidden(batch), *counts)

    def __call__(self, tokens: Sequence[BatchRow], inputs: NDArray[Any]) -> NDArray[np.float32]:
        results = []
        for rows in self._batch.cut(tokens):
            hidden = self._program(*self._batch.fill(tokens[rows], inputs[rows]))
            results.append(read(hidden)[: len(tokens[rows])])
        return np.concatenate(results)


class HeadProgram:
    """The program that runs the final norm and the head, from hidden states to logits, up to `rows` at a time."""

    def __init__(self, model: TinygradModel, spec: ShardSpec, device: str, rows: int) -> None:
        self._rows = SymbolicCount("rows", rows)
        hidden = allocate(device, "float32", rows, spec.model.architecture.hidden)
        self._hidden = hidden
        self._program = JitProgram(lambda: model.logits(hidden), self._rows.of(1))

    def __call__(self, hidden: NDArray[np.float32]) -> NDArray[np.float32]:
        results = []
        for rows in np.split(hidden, range(self._rows.most, len(hidden), self._rows.most)):
            write(self._hidden, rows)
            results.append(read(self._program(self._rows.of(len(rows))))[: len(rows)])
        return np.concatenate(results)


class PageCopier:
    """The program that copies a page in every layer's cache."""

    def __init__(self, caches: Sequence[Tensor], device: str) -> None:
        pages = allocate(device, "int32", 2)  # the source and the target
        self._pages = pages
        write(pages, np.zeros(2))
        self._program = JitProgram(lambda: [copy_page(cache, pages).realize() for cache in caches])

    def __call__(self, source: int, target: int) -> None:
        write(self._pages, np.array([source, target]))
        self._program()
