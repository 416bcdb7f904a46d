"""One epoch of one replica: steps on their way from stage to stage."""

import dataclasses
import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field

from shardctl.broker.core.outbox import Outbox, Peer
from shardctl.broker.core.planning import costs
from shardctl.broker.core.planning.costs import Machine, Replica, Workload
from shardctl.broker.core.serving.kv_pool import KvPool
from shardctl.broker.core.serving.request import Request
from shardctl.broker.core.serving.scheduler import Batch, Scheduler
from shardctl.broker.core.settings import Settings
from shardctl.broker.core.workers.registry import Worker
from shardctl.shared.errors import ProtocolError
from shardctl.shared.models.spec import Model, ShardSpec
from shardctl.shared.protocol.codec import Frame
from shardctl.shared.protocol.messages import Step, StepDone
from shardctl.shared.protocol.options import ServeOptions
from shardctl.shared.protocol.status import Totals

# A step is late when it takes this many times what the stage's pace predicts.
_LATENESS = 8
_ASSUMED_BYTES_PER_SECOND = 1e9


class Rank:
    """One worker's part in a stage, over the data connection that it had when it was placed."""

    def __init__(self, worker: Worker, spec: ShardSpec) -> None:
        assert worker.data is not None
        self.worker, self.spec, self.link, self.peer = worker, spec, worker.link, worker.data
        self.memory_bytes = spec.memory_bytes
        self.sizes = costs.sizes_of(spec.model, spec.rank, spec.ranks, spec.whole_tables)

    @property
    def is_lost(self) -> bool:
        return self.worker.link != self.link


@dataclass(eq=False)
class Stage:
    """`queue` holds the steps that it has been sent. It has been working on the first since `busy_since`."""

    ranks: list[Rank]
    busy_since: float
    # Seconds for each unit of `_effort`.
    pace: float
    queue: deque[Batch] = field(default_factory=deque)
    broken_link: str = ""

    @property
    def loss(self) -> str:
        """What has put it out of action, if anything has."""
        for rank in self.ranks:
            if rank.is_lost:
                return f"Worker {rank.worker.name!r} {rank.worker.trouble}."
        return self.broken_link


class Pipeline:
    """`is_spare` lets another model have its memory. `is_bystander` says that another model brought its worker down."""

    def __init__(
        self,
        order: ServeOptions,
        epoch: str,
        model: Model,
        planned: Replica,
        workers: Mapping[str, Worker],
        context: "PipelineContext",
        now: float,
    ) -> None:
        self.order, self.name, self.epoch, self.model, self.planned = order, order.name, epoch, model, planned
        self.planned_seconds = costs.step_seconds(model, planned)
        self.pool = KvPool(model.kv_tokens, context.totals)
        self.requests: dict[Request, None] = {}
        self.stages: list[Stage] = []
        for stage in planned:
            ranks = [Rank(workers[m.name], spec) for m, spec in zip(stage.unit, stage.specs(model), strict=True)]
            rate = min(_ASSUMED_BYTES_PER_SECOND, stage.unit[0].speeds.memory_bytes_per_second)
            self.stages.append(Stage(ranks, now, ranks[0].spec.streamed_bytes / rate))
        self.ranks = [rank for stage in self.stages for rank in stage.ranks]
        self.is_ready = self.was_ready = self.is_spare = self.is_bystander = False
        self._places = {rank.peer: (index, rank) for index, stage in enumerate(self.stages) for rank in stage.ranks}
        self._scheduler = Scheduler(self.pool, len(self.stages), context.settings)
        self._settings, self._outbox = context.settings, context.outbox

    @property
    def is_idle(self) -> bool:
        return not (self.requests or self.pool.operations or any(stage.queue for stage in self.stages))

    @property
    def is_draining(self) -> bool:
        return any(rank.worker.is_draining for rank in self.ranks)

    def planned_on(self, machines: Mapping[str, Machine]) -> Replica:
        """The same placement, with what is known of its machines now."""
        return tuple(s._replace(unit=tuple(machines.get(m.name, m) for m in s.unit)) for s in self.planned)

    def as_measured(self) -> Replica:
        planned = (machine for stage in self.planned for machine in stage.unit)
        gauges = zip(planned, (rank.worker.gauges.get(self.model) for rank in self.ranks), strict=True)
        return self.planned_on({m.name: dataclasses.replace(m, speeds=gauge.speeds) for m, gauge in gauges if gauge})

    def place_of(self, peer: Peer) -> tuple[Stage, Rank] | None:
        index, rank = self._places.get(peer, (0, None))
        return (self.stages[index], rank) if rank and not self.stages[index].loss else None

    def dispatch(self, now: float) -> None:
        while self.is_ready and (batch := self._scheduler.next_batch()):
            self._send(self.stages[0], batch, batch.tokens.tobytes(), now)

    def advance(self, stage: Stage, rank: Rank, done: StepDone, hidden: Frame, now: float) -> list[Request]:
        """Pass a step on to the next stage, unopened, or record its tokens. Return the requests that it ended."""
        worker = rank.worker
        batch = None if rank.spec.rank else self._check(stage, done, hidden)
        if batch:
            self._learn(stage, batch, done.seconds, now)
        worker.steps, worker.busy_seconds, worker.answered = worker.steps + 1, worker.busy_seconds + done.seconds, now
        if batch is None:
            return []
        stage.queue.popleft()
        if rank.spec.is_last:
            return self._scheduler.record(batch, done.samples, now)
        self._send(self.stages[self._places[rank.peer][0] + 1], batch, hidden, now)
        return []

    def abandon(self) -> None:
        """A step cannot be recalled, so the next pipeline must allow for it."""
        self.is_ready = False
        for stage in self.stages:
            for rank in (rank for rank in stage.ranks if stage.queue and not rank.is_lost):
                rank.worker.busy_until = max(rank.worker.busy_until, self.deadline(stage))

    def deadline(self, stage: Stage) -> float:
        workers, timeout = [rank.worker for rank in stage.ranks], self._settings.step_timeout
        if not stage.queue and all(worker.report(self.epoch) for worker in workers):
            return math.inf
        # Without a step, it may be stuck in one of an earlier epoch. It may also be at work for another model.
        allowed = timeout + (_LATENESS * stage.pace * _effort(stage.queue[0]) if stage.queue else 0)
        return max(max(max(stage.busy_since, w.answered) + allowed * w.patience, w.busy_until) for w in workers)

    def _learn(self, stage: Stage, batch: Batch, seconds: float, now: float) -> None:
        # Timed here rather than at the worker, so that a slow link counts too.
        taken, rank, rows = now - stage.busy_since, stage.ranks[0], len(batch.tokens)
        measured = taken / _effort(batch)
        was_alone = len(stage.queue) == 1 and rank.worker.answered < stage.busy_since
        stage.pace, stage.busy_since = max(measured, (stage.pace + measured) / 2), now
        if not rows or len(stage.ranks) > 1:  # a rank's time includes waiting for the others
            return
        spec, gauge = rank.spec, rank.worker.gauge(self.model, self.planned[self._places[rank.peer][0]].unit[0].speeds)
        load = Workload(rows, len(batch.draws), sum(span.start for span in batch.spans))
        gauge.step_took(seconds, rows, *rank.sizes.work(spec.end - spec.start, spec.is_last, load))
        if was_alone:
            gauge.hop_took(
                taken - seconds, 4 * rows * self.model.architecture.hidden * (2 - spec.is_first - spec.is_last)
            )

    def _send(self, stage: Stage, batch: Batch, inputs: Frame, now: float) -> None:
        if not stage.queue:
            stage.busy_since = now
        stage.queue.append(batch)
        draws = tuple(batch.draws) if stage is self.stages[-1] else ()
        step = Step(self.epoch, batch.id, batch.operations, tuple(batch.spans), draws)
        for rank in stage.ranks:
            self._outbox.send(rank.peer, step, inputs)

    def _check(self, stage: Stage, done: StepDone, hidden: Frame) -> Batch:
        if not stage.queue or stage.queue[0].id != done.id:
            raise ProtocolError(f"answered step {done.id} out of turn")
        batch, architecture = stage.queue[0], self.model.architecture
        if stage is self.stages[-1]:
            if len(done.samples) != len(batch.draws) or any(s.token >= architecture.vocabulary for s in done.samples):
                raise ProtocolError("answered with the wrong tokens")
        elif len(hidden) != len(batch.tokens) * architecture.hidden * 4:
            raise ProtocolError(f"answered {len(batch.tokens)} tokens with a tensor of {len(hidden):,} bytes")
        return batch


@dataclass(frozen=True)
class PipelineContext:
    settings: Settings
    outbox: Outbox
    totals: Totals


def _effort(batch: Batch) -> float:
    """Roughly, in passes over the weights: rows share a pass, and attention grows with their position."""
    return 1 + sum(span.count * (1 + span.start / 2048) for span in batch.spans) / 4
