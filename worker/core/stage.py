"""One step on one shard."""

from array import array
from collections.abc import Iterator, Sequence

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
from shardctl.worker.core.shard import MAX_ROUNDS_IN_A_ROW, RoundsShard, SampleTask, Shard, StepInputs, StepOutputs


def run_step(shard: Shard, spec: ShardSpec, log: SequenceLog, step: Step, payload: Frame) -> StepOutputs:
    """`payload` holds the hidden states from the stage before. Only the first rank of a stage has outputs."""
    for operation in step.operations:
        apply_operation(operation, shard)
    if step.rounds == 1 or not step.sample_requests:
        return _run_round(shard, spec, log, step, payload)
    samples: list[Sample] = []
    rounds_left = step.rounds
    while rounds_left:
        if isinstance(shard, RoundsShard) and _can_run_in_a_row(spec, step):
            rounds = min(rounds_left, MAX_ROUNDS_IN_A_ROW)
            samples += _run_in_a_row(shard, spec, log, step, rounds)
        else:
            rounds = 1
            samples += _run_round(shard, spec, log, step, b"").samples
        step = _later_round(step, rounds, [sample.token for sample in samples[-len(step.sample_requests) :]])
        rounds_left -= rounds
    return StepOutputs(samples=samples)


def _can_run_in_a_row(spec: ShardSpec, step: Step) -> bool:
    """The task for a given token has no history, which the rounds after it may need."""
    is_whole = spec.is_first and spec.has_head and spec.ranks == 1
    return is_whole and all(request.given is None for request in step.sample_requests)


def _run_in_a_row(shard: RoundsShard, spec: ShardSpec, log: SequenceLog, step: Step, rounds: int) -> Sequence[Sample]:
    streams = len(step.sample_requests)
    later: list[Step] = []

    def all_inputs() -> Iterator[StepInputs]:
        """Each is prepared while the device computes the one before."""
        yield _inputs(spec, step, b"", _sample_tasks(log, step))
        for distance in range(1, rounds):
            later.append(_later_round(step, distance, [0] * streams))
            yield _inputs(spec, later[-1], b"", [log.task_for(request) for request in later[-1].sample_requests])

    samples = shard.step_rounds(all_inputs())
    spans = [span for each in later for span in each.spans]
    log.extend(spans, array("i", [sample.token for sample in samples[: len(spans)]]).tobytes())
    return samples


def _later_round(step: Step, distance: int, tokens: Sequence[int]) -> Step:
    """The step that the broker would send so many rounds later, in which each sequence has one of those tokens."""
    before = step.sample_requests
    rope_positions = b""
    if step.rope_positions:
        rows = [request.row for request in before]
        rope_positions = (_rope_positions(step)[rows] + distance).tobytes()
    return Step(
        epoch=step.epoch,
        id=step.id,
        spans=tuple(Span(request.handle, request.position + distance - 1, 1) for request in before),
        tokens=array("i", tokens).tobytes(),
        sample_requests=tuple(
            SampleRequest(each.handle, row, each.position + distance) for row, each in enumerate(before)
        ),
        rope_positions=rope_positions,
    )


def _rope_positions(step: Step) -> NDArray[np.int32]:
    return np.frombuffer(step.rope_positions, "<i4").reshape(-1, 3)


def _run_round(shard: Shard, spec: ShardSpec, log: SequenceLog, step: Step, payload: Frame) -> StepOutputs:
    tasks = _sample_tasks(log, step) if spec.is_last else []
    if not step.spans:
        return StepOutputs()
    outputs = shard.step(_inputs(spec, step, payload, tasks))
    return outputs if spec.rank == 0 else StepOutputs()


def _inputs(spec: ShardSpec, step: Step, payload: Frame, tasks: Sequence[SampleTask]) -> StepInputs:
    tokens = np.frombuffer(step.tokens, "<i4")
    hidden = None if spec.is_first else np.frombuffer(payload, "<f4").reshape(-1, spec.model.architecture.hidden)
    return StepInputs(
        spans=step.spans,
        tokens=tokens,
        hidden=hidden,
        sample_tasks=tasks,
        pool_requests=step.pool_requests,
        tile_rows=step.tile_rows,
        rope_positions=_rope_positions(step) if step.rope_positions else None,
    )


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
