"""One step on one shard."""

from array import array
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.protocol.codec import Frame
from shardctl.shared.protocol.messages import Step
from shardctl.shared.protocol.steps import (
    CacheOperation,
    DropSnapshot,
    Fork,
    Free,
    Sample,
    SampleRequest,
    Snapshot,
    Span,
    Truncate,
)
from shardctl.worker.core.sequences import SequenceLog
from shardctl.worker.core.shard import SampleTask, Shard, StepInputs, StepOutputs


def run_step(shard: Shard, spec: ShardSpec, log: SequenceLog, step: Step, payload: Frame) -> StepOutputs:
    """`payload` holds the hidden states from the stage before. Only the first rank of a stage has outputs."""
    for operation in step.operations:
        apply_operation(operation, shard)
    outputs = _run_round(shard, spec, log, step, payload)
    samples = list(outputs.samples)
    for _ in range(step.rounds - 1):
        step = _next_round(step, outputs.samples)
        outputs = _run_round(shard, spec, log, step, b"")
        samples += outputs.samples
    return outputs._replace(samples=samples)


def _next_round(step: Step, samples: Sequence[Sample]) -> Step:
    """The step that the broker would send next, in which each sequence has its sampled token."""
    before = step.sample_requests
    rope_positions = b""
    if step.rope_positions:
        rows = [request.row for request in before]
        rope_positions = (_rope_positions(step)[rows] + 1).tobytes()
    return Step(
        epoch=step.epoch,
        id=step.id,
        spans=tuple(Span(request.handle, request.position, 1) for request in before),
        tokens=array("i", [sample.token for sample in samples]).tobytes(),
        sample_requests=tuple(SampleRequest(each.handle, row, each.position + 1) for row, each in enumerate(before)),
        rope_positions=rope_positions,
    )


def _rope_positions(step: Step) -> NDArray[np.int32]:
    return np.frombuffer(step.rope_positions, "<i4").reshape(-1, 3)


def _run_round(shard: Shard, spec: ShardSpec, log: SequenceLog, step: Step, payload: Frame) -> StepOutputs:
    tasks = _sample_tasks(log, step) if spec.is_last else []
    if not step.spans:
        return StepOutputs()
    tokens = np.frombuffer(step.tokens, "<i4")
    hidden = None if spec.is_first else np.frombuffer(payload, "<f4").reshape(-1, spec.model.architecture.hidden)
    inputs = StepInputs(
        spans=step.spans,
        tokens=tokens,
        hidden=hidden,
        sample_tasks=tasks,
        pool_requests=step.pool_requests,
        tile_rows=step.tile_rows,
        rope_positions=_rope_positions(step) if step.rope_positions else None,
    )
    outputs = shard.step(inputs)
    return outputs if spec.rank == 0 else StepOutputs()


def apply_operation(operation: CacheOperation, shard: Shard) -> None:
    match operation:
        case Fork(handle, parent, length):
            shard.fork(handle, parent, length)
        case Truncate(handle, length):
            shard.truncate(handle, length)
        case Free(handle):
            shard.free(handle)
        case Snapshot(handle, length):
            shard.snapshot(handle, length)
        case DropSnapshot(handle, length):
            shard.drop_snapshot(handle, length)


def _sample_tasks(log: SequenceLog, step: Step) -> list[SampleTask]:
    """Bring the log up to date with the step, and complete the step's sample requests from it."""
    for operation in step.operations:
        log.apply(operation)
    log.extend(step.spans, step.tokens)
    log.set_up(step.sampling_setups)
    return [log.task_for(request) for request in step.sample_requests]
