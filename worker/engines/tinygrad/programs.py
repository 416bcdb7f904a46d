"""The handful of programs that a shard ever runs on its device. Each is compiled when it is made."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray
from tinygrad import Tensor

from shardctl.shared.models.blocks import Attention
from shardctl.shared.models.spec import ShardSpec
from shardctl.worker.engines.common.pictures import looks_ahead
from shardctl.worker.engines.tinygrad.backend import JitProgram, TemporaryProgram, allocate, read, write
from shardctl.worker.engines.tinygrad.batch import BatchRow, DeviceBatch
from shardctl.worker.engines.tinygrad.kernels.loops import SymbolicCount
from shardctl.worker.engines.tinygrad.model import TinygradModel

_Hidden = NDArray[np.float32]


class LayersProgram:
    """The program that runs the layers, from inputs to hidden states, up to `rows` at a time."""

    def __init__(self, model: TinygradModel, spec: ShardSpec, device: str, rows: int) -> None:
        batch = DeviceBatch(spec, device, rows)
        self._batch = batch
        self._model = model
        self._layers = spec.layers
        self._looking_ahead = {
            index: layer.mixer
            for index, layer in self._layers.items()
            if isinstance(layer.mixer, Attention) and looks_ahead(spec, layer.mixer)
        }
        self._program = JitProgram(lambda: model.hidden(batch), *batch.least_counts)

    def __call__(self, rows: Sequence[BatchRow], hidden: _Hidden | None) -> _Hidden:
        """The first stage is given no hidden states."""
        runs = list(self._batch.cut(rows))
        last_rows = (rows[run.stop - 1] for run in runs)
        if self._looking_ahead and any(row.last_seen > row.position for row in last_rows):
            return self._layer_by_layer(rows, runs, hidden)
        return self._run(self._program, rows, runs, hidden)

    def _layer_by_layer(self, rows: Sequence[BatchRow], runs: Sequence[slice], hidden: _Hidden | None) -> _Hidden:
        """For a step with a tile that lies in several runs. A layer stores the keys of all before any run attends."""
        model, batch = self._model, self._batch
        if hidden is None:
            hidden = self._run(TemporaryProgram(partial(model.embedded, batch)), rows, runs, None)
        for index in self._layers:
            block = self._looking_ahead.get(index)
            if block and block.kv_layer is None:
                fill_cache = TemporaryProgram(partial(model.fill_cache, batch.hidden, index, block, batch))
                for run in runs[1:]:  # no run looks ahead to the first
                    fill_cache(*batch.fill(rows[run], model.cache, hidden[run]))
            hidden = self._run(TemporaryProgram(partial(self._layer, index)), rows, runs, hidden)
        return hidden

    def _layer(self, index: int) -> Tensor:
        embedded = self._model.embedded(self._batch) if self._layers[index].embedding else None
        return self._model.layer(self._batch.hidden, index, self._batch, embedded)

    def _run(
        self, program: Callable[..., Tensor], rows: Sequence[BatchRow], runs: Sequence[slice], hidden: _Hidden | None
    ) -> _Hidden:
        results = []
        for run in runs:
            counts = self._batch.fill(rows[run], self._model.cache, None if hidden is None else hidden[run])
            results.append(read(program(*counts))[: len(rows[run])])
        return np.concatenate(results)


class HeadProgram:
    """The program that runs the final norm and any head on hidden states, up to `rows` at a time."""

    def __init__(self, model: TinygradModel, spec: ShardSpec, device: str, rows: int) -> None:
        self._rows = SymbolicCount("rows", rows)
        hidden = allocate(device, "float32", rows, spec.model.architecture.hidden)
        self._hidden = hidden
        self._program = JitProgram(lambda: model.outputs(hidden), self._rows.of(1))

    def __call__(self, hidden: _Hidden) -> _Hidden:
        results = []
        for rows in np.split(hidden, range(self._rows.most, len(hidden), self._rows.most)):
            write(self._hidden, rows)
            results.append(read(self._program(self._rows.of(len(rows))))[: len(rows)])
        return np.concatenate(results)
