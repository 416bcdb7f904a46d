"""A shard of a language model on the cpu engine."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.models.training import TrainingSpec
from shardctl.shared.protocol.steps import Span
from shardctl.worker.core.communicator import Communicator
from shardctl.worker.engines.common.pictures import NO_PICTURES, PictureInputs
from shardctl.worker.engines.common.shard import BaseShard, Tokens
from shardctl.worker.engines.cpu.kv_cache import PagedCache
from shardctl.worker.engines.cpu.model import CpuModel
from shardctl.worker.engines.cpu.ranks import AllReduce, gather_logits
from shardctl.worker.engines.cpu.thread_pool import Phase, Program, ThreadPool
from shardctl.worker.engines.cpu.training.model import CpuBackprop
from shardctl.worker.engines.cpu.weights import MappedWeights
from shardctl.worker.engines.cpu.workspace import Phases
from shardctl.worker.training.backprop import Backprop, LoraPair


class LoadedModel(NamedTuple):
    """A forward pass, with its phases compiled."""

    model: CpuModel
    # A step is one program, unless the shard is a rank: then it is cut wherever the ranks add up their results.
    programs: list[Program | AllReduce]
    weights: Mapping[str, MappedWeights]  # by group

    @property
    def cache(self) -> PagedCache:
        return self.model.cache


class CpuShard(BaseShard[LoadedModel]):
    """A shard whose step is a compiled list of phases."""

    def __init__(
        self, spec: ShardSpec, loaded: LoadedModel, pool: ThreadPool, communicator: Communicator | None
    ) -> None:
        super().__init__(spec, loaded)
        self._pool = pool
        self._communicator = communicator
        self._vocabulary = spec.vocabulary

    def backprop(
        self, training: TrainingSpec, adapter: Mapping[int, Sequence[LoraPair]], pause: Callable[[], None]
    ) -> Backprop:
        return CpuBackprop(self.spec, self._open().weights, self._pool, training, adapter, pause)

    def _compute(
        self,
        loaded: LoadedModel,
        spans: Sequence[Span],
        inputs: NDArray[Any],
        logit_rows: Sequence[int],
        tokens: Tokens | None,
        pictures: PictureInputs = NO_PICTURES,
    ) -> NDArray[np.float32]:
        model = loaded.model
        communicator = self._communicator
        rows = len(inputs)
        model.batch.prepare(spans, model.cache, logit_rows, pictures)
        if tokens is not None:
            model.batch.tokens.array[:rows] = self._rows_of_own_embedding(tokens) if communicator else tokens
        if not self.spec.is_first:
            model.hidden.data.array[:rows] = inputs
        for program in loaded.programs:
            if isinstance(program, Program):
                self._pool.run(program)
            elif communicator:
                program.run(communicator, rows)
        if not self.spec.is_last:
            return model.hidden.data.array[:rows]
        if not self.spec.has_head:
            return model.outputs.data.array[: len(logit_rows)]
        logits = np.ascontiguousarray(model.outputs.data.array[: len(logit_rows), : len(self._vocabulary)])
        return gather_logits(communicator, logits) if communicator and len(logit_rows) else logits

    def _release(self) -> None:
        self._pool.close()
        if self._communicator:
            self._communicator.close()

    def _rows_of_own_embedding(self, tokens: NDArray[np.int32]) -> NDArray[np.int32]:
        """-1 for the tokens that another rank holds."""
        own = self._vocabulary
        return np.where((own.start <= tokens) & (tokens < own.stop), tokens - own.start, -1)


def compiled(phases: Phases) -> Iterator[Program | AllReduce]:
    run: list[Phase] = []
    for phase in phases:
        if isinstance(phase, Phase):
            run.append(phase)
        else:
            yield Program(run)
            yield phase
            run = []
    yield Program(run)
