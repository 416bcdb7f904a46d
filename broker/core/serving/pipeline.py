"""One epoch of one replica: steps on their way from stage to stage."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from shardctl.broker.core.outbox import Outbox, Peer
from shardctl.broker.core.planning import costs
from shardctl.broker.core.planning.plan import Machine, Replica
from shardctl.broker.core.planning.step_times import StepTimes
from shardctl.broker.core.serving.kv_pool import KvPool
from shardctl.broker.core.serving.request import Request
from shardctl.broker.core.serving.stage import HIDDEN_VALUE_BYTES, Stage, StageRank
from shardctl.broker.core.serving.step import ScheduledStep
from shardctl.broker.core.settings import BrokerSettings
from shardctl.broker.core.workers.worker import Worker
from shardctl.shared.errors import ProtocolError
from shardctl.shared.models.spec import Model
from shardctl.shared.models.support import Limits
from shardctl.shared.protocol.codec import Frame
from shardctl.shared.protocol.messages import Step, StepDone
from shardctl.shared.protocol.options import ServeOptions
from shardctl.shared.protocol.status import Totals
from shardctl.shared.protocol.steps import Sample, TileRows

# The predicted times of steps follow the measured speeds at this interval.
_STEPS_BETWEEN_PREDICTIONS = 16


class PipelineState(Enum):
    """Where a pipeline is in its life. It only moves down this list, except from RELOADING back to READY."""

    LOADING = auto()  # its workers are loading their shards
    READY = auto()  # it runs steps
    RELOADING = auto()  # it has been ready, but a worker no longer reports its shard as ready
    STOPPED = auto()  # its epoch is over


class StepSource(Protocol):
    """What fills a pipeline's steps: a `Scheduler`, or for a draft model a `DraftScheduler`."""

    def next_step(self, times: StepTimes) -> ScheduledStep | None: ...

    def record(self, step: ScheduledStep, samples: tuple[Sample, ...], floats: Frame, now: float) -> list[Request]:
        """Return the requests that the step ended."""


@dataclass(frozen=True)
class PipelineContext:
    """The parts of the broker that a pipeline uses."""

    settings: BrokerSettings
    outbox: Outbox
    totals: Totals
    make_scheduler: Callable[["Pipeline"], StepSource]


class Pipeline:
    """One replica of a model for one epoch: its stages, its requests, and the steps in flight."""

    def __init__(
        self,
        *,
        serve_options: ServeOptions,
        epoch: str,
        model: Model,
        planned: Replica,
        workers: Mapping[str, Worker],
        context: PipelineContext,
        now: float,
    ) -> None:
        self.serve_options = serve_options
        self.model_name = serve_options.id
        self.epoch = epoch
        self.model = model
        self.planned = planned  # its placement, with the speeds that the planner assumed
        self.planned_seconds = costs.step_seconds(model, planned)  # for one token of one stream
        self.state = PipelineState.LOADING
        self.is_spare = False  # another model may take its memory
        self.is_bystander = False  # another model brought its worker down, so its own requests are not suspected
        self.limits = Limits.within(spec.limits for stage in planned for spec in stage.specs(model))
        self.pool = KvPool(model, self.limits, context.totals)
        self.requests: dict[Request, None] = {}  # an ordered set: those that run or wait in the pool

        self.stages: list[Stage] = []
        for index, stage in enumerate(planned):
            shards = zip(stage.group, stage.specs(model), strict=True)
            ranks = [StageRank(workers[machine.name], spec) for machine, spec in shards]
            self.stages.append(Stage(index, ranks, stage.group[0].speeds, now))
        self.ranks = [rank for stage in self.stages for rank in stage.ranks]

        self._by_peer = {rank.peer: (stage, rank) for stage in self.stages for rank in stage.ranks}
        self.times = StepTimes(model, planned)
        self._scheduler = context.make_scheduler(self)
        self._step_timeout = context.settings.step_timeout
        self._outbox = context.outbox

    @property
    def is_ready(self) -> bool:
        return self.state is PipelineState.READY

    @property
    def is_idle(self) -> bool:
        return not (self.requests or self.pool.operations or any(stage.queue for stage in self.stages))

    @property
    def is_training(self) -> bool:
        return self.ranks[0].training_bytes > 0

    @property
    def is_draining(self) -> bool:
        return any(rank.worker.is_draining for rank in self.ranks)

    @property
    def lost_stage(self) -> Stage | None:
        return next((stage for stage in self.stages if stage.loss), None)

    def planned_on(self, machines: Mapping[str, Machine]) -> Replica:
        """The same placement, with what is known of its machines now."""
        return tuple(
            stage._replace(group=tuple(machines.get(machine.name, machine) for machine in stage.group))
            for stage in self.planned
        )

    def as_measured(self) -> Replica:
        """The same placement, with the speeds that its steps have shown."""
        planned = [machine for stage in self.planned for machine in stage.group]
        measured = {}
        for machine, rank in zip(planned, self.ranks, strict=True):
            if speeds := rank.worker.measured_speeds(self.model):
                measured[machine.name] = dataclasses.replace(machine, speeds=speeds)
        return self.planned_on(measured)

    def find_rank(self, peer: Peer) -> tuple[Stage, StageRank] | None:
        """The rank that has this data connection, unless its stage is lost."""
        if peer not in self._by_peer:
            return None
        stage, rank = self._by_peer[peer]
        return None if stage.loss else (stage, rank)

    def deadline(self, stage: Stage) -> float:
        return stage.deadline(self.epoch, self._step_timeout)

    def update_readiness(self) -> None:
        """Follow what the workers have reported of their shards."""
        reports = [rank.worker.shard_report(self.epoch) for rank in self.ranks]
        if all(report and report.state == "ready" for report in reports):
            self.state = PipelineState.READY
        elif self.state is PipelineState.READY:
            self.state = PipelineState.RELOADING

    def stop(self) -> None:
        """End the epoch. A step cannot be recalled, so the next pipeline must allow its workers time to finish."""
        self.state = PipelineState.STOPPED
        for stage in self.stages:
            for rank in stage.ranks:
                if stage.queue and not rank.is_lost:
                    rank.worker.allow_busy_until(self.deadline(stage))

    def mark_spare(self) -> None:
        self.is_spare = True

    def mark_needed(self) -> None:
        self.is_spare = False

    def mark_bystander(self) -> None:
        self.is_bystander = True

    def add(self, request: Request) -> None:
        self.requests[request] = None
        self.pool.add(request)

    def remove(self, request: Request) -> None:
        del self.requests[request]
        if not request.stream.is_closed:  # the scheduler has taken a finished request out of the pool
            self.pool.remove(request, keep_prefix=False)

    def dispatch(self, now: float) -> None:
        """Send the first stage as many steps as the scheduler has."""
        while self.is_ready and (step := self._scheduler.next_step(self.times)):
            self._send(self.stages[0], step, b"", now)

    def advance(self, stage: Stage, rank: StageRank, done: StepDone, hidden: Frame, now: float) -> list[Request]:
        """Pass a step's hidden states on to the next stage, or record its tokens. Return the requests that it ended."""
        if rank.spec.rank > 0:  # the first rank answers for its stage
            rank.worker.record_step(done.seconds, now)
            return []
        self._check_result(stage, done, hidden)
        step = stage.finish_step(done.seconds, now)
        rank.worker.record_step(done.seconds, now)
        if stage is self.stages[-1] or step.to_encode:
            if step.id % _STEPS_BETWEEN_PREDICTIONS == 0:
                self.times = StepTimes(self.model, self.as_measured())
            return self._scheduler.record(step, done.samples, hidden, now)
        if step.is_stale and self.pool.snapshots.cuts_anywhere:  # a later snapshot needs the rows before it
            step.drop_rows()
            hidden = b""
        self._send(self.stages[stage.index + 1], step, hidden, now)
        return []

    def _send(self, stage: Stage, step: ScheduledStep, hidden: Frame, now: float) -> None:
        stage.enqueue(step, now)
        if step.to_encode:
            self._outbox.send(stage.ranks[0].peer, Step(self.epoch, step.id, tile=step.to_encode.placed.tile), b"")
            return
        is_last = stage is self.stages[-1]
        embeds = stage.ranks[0].spec.embeds
        message = Step(
            epoch=self.epoch,
            id=step.id,
            operations=step.operations,
            spans=step.spans,
            tokens=step.tokens.tobytes(),
            sampling_setups=tuple(step.sampling_setups) if is_last else (),
            sample_requests=tuple(step.sample_requests) if is_last else (),
            rounds=step.rounds,
            pool_requests=tuple(step.pool_requests),
            tile_rows=tuple(rows if embeds else TileRows(rows.row, rows.count) for rows in step.tile_rows),
            rope_positions=step.rope_positions,
        )
        for rank in stage.ranks:
            self._outbox.send(rank.peer, message, hidden)

    def _check_result(self, stage: Stage, done: StepDone, hidden: Frame) -> None:
        """Each message completes a sentence that begins with the worker's name."""
        if not stage.queue or stage.queue[0].id != done.id:
            raise ProtocolError(f"answered step {done.id} out of order")
        step = stage.queue[0]
        architecture = self.model.architecture
        if step.to_encode:
            _check_floats(hidden, step.to_encode.placed.end - step.to_encode.placed.start, architecture.hidden)
        elif stage is not self.stages[-1]:
            _check_floats(hidden, len(step.tokens), architecture.hidden)
        elif architecture.pooling:
            _check_floats(hidden, len(step.pool_requests), architecture.pooling.width)
        elif len(done.samples) != (expected := len(step.sample_requests) * step.rounds):
            raise ProtocolError(f"returned {len(done.samples)} tokens in place of {expected}")
        elif any(sample.token >= architecture.vocabulary for sample in done.samples):
            raise ProtocolError("returned a token that is not in the vocabulary")


def _check_floats(floats: Frame, rows: int, width: int) -> None:
    if len(floats) != rows * width * HIDDEN_VALUE_BYTES:
        raise ProtocolError(f"answered {rows} tokens with a tensor of {len(floats):,} bytes")
