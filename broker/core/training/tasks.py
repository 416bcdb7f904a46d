"""The tasks that a job's stages have been sent, and what follows when each is done."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from shardctl.broker.core.outbox import Outbox, Peer
from shardctl.broker.core.serving.pipeline import Pipeline
from shardctl.broker.core.serving.stage import StageRank
from shardctl.broker.core.workers.worker import Worker
from shardctl.shared.protocol.codec import Frame
from shardctl.shared.protocol.messages import StageTask, TaskDone
from shardctl.shared.protocol.training import TrainingTask

# Takes a task's total, and its payload.
Continuation = Callable[[float, Frame], None]


class _Sent(NamedTuple):
    rank: StageRank
    then: Continuation


class StageTasks:
    """The unanswered tasks of one job. `ids` never gives the same twice, so an earlier job's answers are ignored."""

    def __init__(self, pipeline: Pipeline, outbox: Outbox, ids: Iterator[int]) -> None:
        self.stage_count = len(pipeline.stages)
        self._pipeline = pipeline
        self._outbox = outbox
        self._ids = ids
        self._sent: dict[int, _Sent] = {}  # oldest first

    @property
    def slowest_worker(self) -> Worker | None:
        """The one with the oldest unanswered task."""
        return next((sent.rank.worker for sent in self._sent.values()), None)

    def send(self, stage: int, work: TrainingTask, payload: Frame, then: Continuation) -> None:
        (rank,) = self._pipeline.stages[stage].ranks
        id = next(self._ids)
        self._sent[id] = _Sent(rank, then)
        self._outbox.send(rank.peer, StageTask(self._pipeline.epoch, id, work), payload)

    def send_to_all(self, work: TrainingTask, then: Callable[[float], None]) -> None:
        """`then` gets the sum of their totals."""
        totals: list[float] = []

        def collect(total: float, _: Frame) -> None:
            totals.append(total)
            if len(totals) == self.stage_count:
                then(sum(totals))

        for stage in range(self.stage_count):
            self.send(stage, work, b"", collect)

    def awaits(self, peer: Peer, done: TaskDone) -> bool:
        sent = self._sent.get(done.id)
        return sent is not None and sent.rank.peer == peer and done.epoch == self._pipeline.epoch

    def finish(self, done: TaskDone, payload: Frame) -> None:
        self._sent.pop(done.id).then(done.total, payload)
