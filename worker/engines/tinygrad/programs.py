"""The handful of programs that a shard ever runs on its device. Each is compiled when it is made."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.models.spec import ShardSpec
from shardctl.worker.engines.tinygrad.backend import JitProgram, allocate, read, write
from shardctl.worker.engines.tinygrad.batch import BatchRow, DeviceBatch
from shardctl.worker.engines.tinygrad.kernels.loops import SymbolicCount
from shardctl.worker.engines.tinygrad.model import TinygradModel


class LayersProgram:
    """The program that runs the layers, from inputs to hidden states, up to `rows` at a time."""

    def __init__(self, model: TinygradModel, spec: ShardSpec, device: str, rows: int) -> None:
        batch = DeviceBatch(spec, device, rows)
        self._batch = batch
        self._cache = model.cache
        self._program = JitProgram(lambda: model.hidden(batch), *batch.least_counts)

    def __call__(
        self, rows: Sequence[BatchRow], inputs: NDArray[Any], tokens: NDArray[np.int32] | None
    ) -> NDArray[np.float32]:
        results = []
        for run in self._batch.cut(rows):
            counts = self._batch.fill(rows[run], self._cache, inputs[run], None if tokens is None else tokens[run])
            results.append(read(self._program(*counts))[: len(rows[run])])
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
