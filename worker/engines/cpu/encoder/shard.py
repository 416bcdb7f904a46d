"""A shard of an encoder on the cpu engine."""

from typing import NoReturn

import numpy as np

from shardctl.shared.models.spec import ShardSpec
from shardctl.worker.core.shard import StepInputs, StepOutputs
from shardctl.worker.engines.common.checks import check_prefix, check_spans, check_step
from shardctl.worker.engines.cpu.encoder.model import EncoderModel
from shardctl.worker.engines.cpu.thread_pool import Program, ThreadPool


class EncoderShard:
    """A `Shard` whose every span is a whole text. Of a sequence it keeps only the length, until that is freed."""

    def __init__(self, spec: ShardSpec, model: EncoderModel, program: Program, pool: ThreadPool) -> None:
        self.spec = spec
        self._loaded: tuple[EncoderModel, Program] | None = model, program
        self._pool = pool
        self._lengths: dict[int, int] = {}

    def step(self, inputs: StepInputs) -> StepOutputs:
        if self._loaded is None:
            raise ValueError("The shard is closed.")
        model, program = self._loaded
        self._check(inputs)
        self._lengths |= {span.handle: span.count for span in inputs.spans}
        model.prepare([span.count for span in inputs.spans], inputs.tokens, inputs.pool_requests)
        if not self.spec.is_first:
            model.hidden[:] = inputs.hidden
        self._pool.run(program)
        return StepOutputs(hidden=np.ascontiguousarray(model.vectors if self.spec.is_last else model.hidden))

    def free(self, handle: int) -> None:
        check_prefix(handle, 0, self._lengths)
        del self._lengths[handle]

    def lengths(self) -> dict[int, int]:
        return dict(self._lengths)

    def close(self) -> None:
        self._loaded = None
        self._pool.close()

    def _refuse(self, *arguments: int, **keywords: int) -> NoReturn:
        raise ValueError("An encoder keeps nothing of a sequence, which can thus only be freed.")

    fork = truncate = snapshot = drop_snapshot = _refuse

    def _check(self, inputs: StepInputs) -> None:
        spec = self.spec
        spans = inputs.spans
        if inputs.sample_tasks or inputs.tile_rows:
            raise ValueError("The step asks for tokens or has pictures, but the model only gives vectors of texts.")
        for span in spans:
            if span.start or span.count < 1:
                raise ValueError(f"{span} is not a whole text, which an encoder needs.")
        check_spans(spec, spans, self._lengths)
        check_step(spec, spans, inputs.tokens if spec.is_first or inputs.hidden is None else inputs.hidden, ())
        vocabulary = spec.model.architecture.vocabulary
        if spec.is_first and ((inputs.tokens < 0) | (inputs.tokens >= vocabulary)).any():
            raise ValueError(f"A token id is outside the vocabulary of {vocabulary}.")
        if len(inputs.pool_requests) > spec.limits.sampled_rows:
            raise ValueError(f"A step may give {spec.limits.sampled_rows} vectors, not {len(inputs.pool_requests)}.")
        for request in inputs.pool_requests:
            if request.span >= len(spans):
                raise ValueError(f"A vector is wanted for span {request.span}, which is not in this step.")
