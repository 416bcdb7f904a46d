"""A shard on a device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.protocol.progress import OnProgress, Progress
from shardctl.shared.protocol.steps import Sample, Span
from shardctl.worker.core.shard import SampleTask, StepInputs
from shardctl.worker.engines.common.device_sampling import DeviceSampledShard
from shardctl.worker.engines.common.pictures import NO_PICTURES, PictureInputs
from shardctl.worker.engines.common.shard import Tokens, output_width
from shardctl.worker.engines.tinygrad import backend
from shardctl.worker.engines.tinygrad.kv_cache import DeviceCache
from shardctl.worker.engines.tinygrad.language import Scratch
from shardctl.worker.engines.tinygrad.model import TinygradModel
from shardctl.worker.engines.tinygrad.sampling.sampler import DeviceSampler, Round
from shardctl.worker.engines.tinygrad.step_program import StepProgram, batch_sizes
from shardctl.worker.engines.tinygrad.weights import load_weights
from shardctl.worker.weights.checkpoint import Checkpoint


@dataclass(frozen=True)
class _Loaded:
    """A shard's cache and its programs."""

    cache: DeviceCache
    programs: dict[int, StepProgram]  # by the most rows that each takes
    sampler: DeviceSampler | None  # if the shard has the head

    def program_for(self, rows: int) -> StepProgram:
        return self.programs[min(size for size in self.programs if size >= rows)]


class TinygradShard(DeviceSampledShard[_Loaded, Round]):
    """A shard whose step is one launch of a recorded program."""

    def __init__(self, spec: ShardSpec, device: str, loaded: _Loaded) -> None:
        super().__init__(spec, loaded)
        self._device = device

    def _compute(
        self,
        loaded: _Loaded,
        spans: Sequence[Span],
        inputs: NDArray[Any],
        logit_rows: Sequence[int],
        tokens: Tokens | None,
        pictures: PictureInputs = NO_PICTURES,
    ) -> NDArray[np.float32]:
        wanted = len(logit_rows) if self.spec.is_last else len(inputs)
        program = loaded.program_for(max(len(inputs), wanted))
        if len(inputs):
            program.launch(spans, tokens, None if self.spec.is_first else inputs, logit_rows, pictures)
        if wanted:
            return program.outputs(wanted)
        backend.wait_for(self._device)  # the broker times each step, and blames it for a fault
        return np.empty((0, output_width(self.spec)), np.float32)

    def _check_task(self, loaded: _Loaded, task: SampleTask) -> None:
        super()._check_task(loaded, task)
        assert loaded.sampler
        loaded.sampler.check(task)

    def _start_round(self, loaded: _Loaded, inputs: StepInputs, earlier: Sequence[Round]) -> Round:
        rows = sum(span.count for span in inputs.spans)
        return loaded.program_for(max(rows, len(inputs.sample_tasks))).launch_round(inputs, earlier)

    def _read_samples(self, loaded: _Loaded, rounds: Sequence[Round]) -> list[Sample]:
        assert loaded.sampler
        return loaded.sampler.read(rounds)

    def _release(self) -> None:
        backend.empty_cache(self._device)


def load_shard(spec: ShardSpec, checkpoint: Checkpoint, device: str, on_progress: OnProgress) -> TinygradShard:
    weights = load_weights(spec, checkpoint, device, on_progress)
    sizes = batch_sizes(spec, device)
    total = 1 + len(sizes)  # the cache's copies, and the steps
    on_progress(Progress("compiling", 0, total))
    model = TinygradModel(spec, weights, DeviceCache(spec, device))
    on_progress(Progress("compiling", 1, total))
    sampler = None
    if spec.has_head:
        vocabulary = spec.model.architecture.vocabulary
        sampler = DeviceSampler(device, vocabulary, spec.limits.sampled_rows, spec.model.context)
    scratch = Scratch()
    programs = {}
    for rows in reversed(sizes):
        programs[rows] = StepProgram(model, sampler, spec, device, rows, scratch)
        on_progress(Progress("compiling", 1 + len(programs), total))
    return TinygradShard(spec, device, _Loaded(model.cache, programs, sampler))
