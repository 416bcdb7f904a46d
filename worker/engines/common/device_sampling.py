"""The part of a shard that is the same on every engine that samples on its device."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Generic, TypeVar

from shardctl.shared.protocol.steps import Sample
from shardctl.worker.core.shard import SampleTask, StepInputs, StepOutputs
from shardctl.worker.engines.common.pictures import PictureInputs
from shardctl.worker.engines.common.shard import BaseShard, ShardMemory
from shardctl.worker.sampling.rules import check_tokens

_Loaded = TypeVar("_Loaded", bound=ShardMemory)
_Round = TypeVar("_Round")  # what an engine keeps of a round until its samples are read


class DeviceSampledShard(BaseShard[_Loaded], Generic[_Loaded, _Round]):
    """A `BaseShard` whose logits stay on its device in a `step`. It is also a `RoundsShard`."""

    samples_on_host = False

    def step(self, inputs: StepInputs) -> StepOutputs:
        is_sampling = self.spec.has_head and self.spec.rank == 0 and inputs.sample_tasks
        if not is_sampling or inputs.pool_requests:
            return super().step(inputs)
        return StepOutputs(samples=self.step_rounds([inputs]))

    def step_rounds(self, rounds: Iterable[StepInputs]) -> list[Sample]:
        loaded = self._open()
        started: list[_Round] = []
        for inputs in rounds:
            for task in inputs.sample_tasks:
                self._check_task(loaded, task)
            rows = inputs.tokens if inputs.hidden is None else inputs.hidden
            logit_rows = [task.row for task in inputs.sample_tasks]
            pictures = PictureInputs(inputs.tile_rows, inputs.rope_positions)
            tokens = self._admit(inputs.spans, rows, logit_rows, inputs.tokens, pictures)
            checked = inputs if tokens is None else inputs._replace(tokens=tokens)
            started.append(self._start_round(loaded, checked, started))
        return self._read_samples(loaded, started)

    def _check_task(self, loaded: _Loaded, task: SampleTask) -> None:
        """Raise ValueError if it cannot be answered, before anything has changed."""
        check_tokens(task, self.spec.model.architecture.vocabulary)

    @abstractmethod
    def _start_round(self, loaded: _Loaded, inputs: StepInputs, earlier: Sequence[_Round]) -> _Round:
        """Give the device a step that is checked and has room in the cache, and its sampling. It should not wait.

        After `earlier` rounds, the tokens are those that the last of them samples, and each history lacks one of each.
        """

    @abstractmethod
    def _read_samples(self, loaded: _Loaded, rounds: Sequence[_Round]) -> list[Sample]:
        """Wait for the device, and return the samples round after round."""
