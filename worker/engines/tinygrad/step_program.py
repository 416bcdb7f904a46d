"""The program that computes a whole step, from its inputs to its outputs or its samples."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.protocol.steps import Span
from shardctl.worker.core.shard import StepInputs
from shardctl.worker.engines.common.pictures import PictureInputs
from shardctl.worker.engines.common.shard import Tokens
from shardctl.worker.engines.tinygrad.batch import DeviceBatch
from shardctl.worker.engines.tinygrad.kernels.elementwise import take_rows
from shardctl.worker.engines.tinygrad.language import Array, DeviceProgram, Scratch, features_of
from shardctl.worker.engines.tinygrad.memory import Packet, read
from shardctl.worker.engines.tinygrad.model import TinygradModel
from shardctl.worker.engines.tinygrad.sampling.sampler import DeviceSampler, Round, TaskTable

# One stream; a few, or one with drafts; many. Kernels are arranged differently for each, and for prompts.
_SMALL_BATCHES = (1, 8, 64)


def batch_sizes(spec: ShardSpec, device: str) -> list[int]:
    """The most rows of each of a shard's programs, ascending. On a processor one serves every step."""
    largest = spec.limits.step_tokens
    smaller = _SMALL_BATCHES if features_of(device).has_threads else ()
    return [*(size for size in smaller if size < largest), largest]


class StepProgram:
    """A step of up to so many rows, as one upload and one launch."""

    def __init__(
        self,
        model: TinygradModel,
        sampler: DeviceSampler | None,
        spec: ShardSpec,
        device: str,
        rows: int,
        scratch: Scratch,
    ) -> None:
        """A shard has a sampler if it has the head."""
        self._packet = Packet(device)
        self._batch = batch = DeviceBatch(spec, model.cache, self._packet, rows)
        self._tasks = tasks = TaskTable(sampler, self._packet, batch.output_rows.shape[0]) if sampler else None

        def step() -> list[Array]:
            if sampler and spec.is_first:
                sampler.look_up(batch.tokens)
            hidden = model.hidden(batch)
            outputs = model.outputs(take_rows(hidden, batch.output_rows)) if spec.is_last else hidden
            if tasks:
                tasks.sample(outputs)
            return [outputs]

        self.program = DeviceProgram(step, scratch)

    def launch(
        self,
        spans: Sequence[Span],
        tokens: Tokens | None,
        hidden: NDArray[np.float32] | None,
        output_rows: Sequence[int],
        pictures: PictureInputs,
    ) -> None:
        """It samples nothing. The cache must have room for the spans."""
        self._batch.fill(spans, tokens, hidden, output_rows, pictures)
        if self._tasks:
            self._tasks.fill((), ())
        self._packet.send()
        self.program()

    def launch_round(self, inputs: StepInputs, earlier: Sequence[Round]) -> Round:
        """Like `launch`, with sampling. After `earlier` rounds, its tokens are the samples of the last."""
        assert self._tasks
        tokens = earlier[-1].tokens if earlier else inputs.tokens
        pictures = PictureInputs(inputs.tile_rows, inputs.rope_positions)
        self._batch.fill(inputs.spans, tokens, inputs.hidden, [task.row for task in inputs.sample_tasks], pictures)
        started = self._tasks.fill(inputs.sample_tasks, earlier)
        self._packet.send()
        self.program()
        return started

    def outputs(self, rows: int) -> NDArray[np.float32]:
        """The hidden states or, on the last stage, what the head gives for the output rows."""
        return read(self.program.results[0], rows)
