"""One epoch of one placement: steps on their way from stage to stage."""

import math
from collections import deque
from dataclasses import dataclass, field

from shardctl.broker.core.outbox import Outbox, Peer
from shardctl.broker.core.pool import Pool
from shardctl.broker.core.requests import Request
from shardctl.broker.core.roster import Worker
from shardctl.broker.core.scheduler import Batch, Scheduler
from shardctl.broker.core.settings import Settings
from shardctl.shared.codec import Frame
from shardctl.shared.errors import ProtocolError
from shardctl.shared.messages import Step, StepDone
from shardctl.shared.model import ShardSpec

# A step is late when it takes this many times what the stage's pace predicts.
_LATENESS = 8
_ASSUMED_BYTES_PER_SECOND = 1e9


@dataclass(eq=False)
class Stage:
    """`queue` holds the steps that it has been sent. It has been working on the first since `busy_since`."""

    worker: Worker
    spec: ShardSpec
    link: str
    peer: Peer
    # Seconds for each unit of `_effort`.
    pace: float
    busy_since: float
    queue: deque[Batch] = field(default_factory=deque)

    @property
    def is_lost(self) -> bool:
        return self.worker.link != self.link


class Pipeline:
    def __init__(
        self, epoch: str, shards: dict[Worker, ShardSpec], pool: Pool, settings: Settings, outbox: Outbox, now: float
    ) -> None:
        self.epoch = epoch
        self.pool = pool
        self.stages = [
            Stage(worker, spec, worker.link, worker.data, spec.streamed_bytes / _ASSUMED_BYTES_PER_SECOND, now)
            for worker, spec in shards.items()
            if worker.data is not None
        ]
        self.is_ready = False
        self._indexes = {stage.peer: index for index, stage in enumerate(self.stages)}
        self._scheduler = Scheduler(pool, len(self.stages), settings)
        self._settings = settings
        self._outbox = outbox

    def stage_at(self, peer: Peer) -> Stage | None:
        return self.stages[self._indexes[peer]] if peer in self._indexes else None

    def dispatch(self, now: float) -> None:
        while self.is_ready and (batch := self._scheduler.next_batch()):
            self._send(self.stages[0], batch, batch.tokens.tobytes(), now)

    def advance(self, stage: Stage, done: StepDone, hidden: Frame, now: float) -> list[Request]:
        """Pass a step on to the next stage, unopened, or record its tokens. Return the requests that it ended."""
        batch = self._check(stage, done, hidden)
        stage.queue.popleft()
        # Timed here rather than at the worker, so that a slow link counts too.
        measured = (now - stage.busy_since) / _effort(batch)
        stage.pace, stage.busy_since = max(measured, (stage.pace + measured) / 2), now
        stage.worker.steps += 1
        stage.worker.busy_seconds += done.seconds
        if stage.spec.is_last:
            return self._scheduler.record(batch, done.samples, now)
        self._send(self.stages[self._indexes[stage.peer] + 1], batch, hidden, now)
        return []

    def overdue(self, now: float) -> Stage | None:
        return next((stage for stage in self.stages if not stage.is_lost and now > self._deadline(stage)), None)

    def abandon(self) -> None:
        """A step cannot be recalled, so the next pipeline must allow for it."""
        for stage in self.stages:
            if stage.queue and not stage.is_lost:
                stage.worker.busy_until = self._deadline(stage)

    def _deadline(self, stage: Stage) -> float:
        worker, timeout = stage.worker, self._settings.step_timeout
        if stage.queue:
            return stage.busy_since + (timeout + _LATENESS * stage.pace * _effort(stage.queue[0])) * worker.patience
        if worker.report(self.epoch) is None:  # it may be stuck in a step of an earlier epoch
            return max(stage.busy_since + timeout * worker.patience, worker.busy_until)
        return math.inf

    def _send(self, stage: Stage, batch: Batch, inputs: Frame, now: float) -> None:
        if not stage.queue:
            stage.busy_since = now
        stage.queue.append(batch)
        draws = tuple(batch.draws) if stage.spec.is_last else ()
        self._outbox.send(stage.peer, Step(self.epoch, batch.id, batch.operations, tuple(batch.spans), draws), inputs)

    def _check(self, stage: Stage, done: StepDone, hidden: Frame) -> Batch:
        if not stage.queue or stage.queue[0].id != done.id:
            raise ProtocolError(f"answered step {done.id} out of turn")
        batch, architecture = stage.queue[0], stage.spec.model.architecture
        if stage.spec.is_last:
            if len(done.samples) != len(batch.draws) or any(s.token >= architecture.vocabulary for s in done.samples):
                raise ProtocolError("answered with the wrong tokens")
        elif len(hidden) != len(batch.tokens) * architecture.hidden * 4:
            raise ProtocolError(f"answered {len(batch.tokens)} tokens with a tensor of {len(hidden):,} bytes")
        return batch


def _effort(batch: Batch) -> float:
    """Roughly, in passes over the weights: rows share a pass, and attention grows with their position."""
    return 1 + sum(span.count * (1 + span.start / 2048) for span in batch.spans) / 4
