"""A shard's part in a training job, from the task that prepares it to the one that ends it."""

import logging
from collections.abc import Callable
from typing import NamedTuple, Protocol

from shardctl.shared.errors import Failure, JobInterruptedError, ShardctlError, WorkerError
from shardctl.shared.protocol import training as t
from shardctl.shared.protocol.codec import Frame
from shardctl.shared.protocol.messages import StageTask, TaskDone

log = logging.getLogger(__name__)

TrainerTask = t.Forward | t.Backward | t.MeasureGradients | t.ApplyGradients | t.PutState | t.GetState


class TaskResult(NamedTuple):
    """What a task gives."""

    total: float = 0.0
    payload: bytes = b""


class Trainer(Protocol):
    """A shard's layers, with an adapter that is being trained."""

    def run(self, work: TrainerTask, payload: Frame) -> TaskResult: ...

    def close(self) -> None: ...


# The second argument is called again and again during a task, so that the shard can go on serving. It may raise.
StartTrainer = Callable[[t.Prepare, Callable[[], None]], Trainer]


class TaskCancelledError(BaseException):
    """The end of a task whose epoch is over. It is no Exception, so that no engine takes it for a fault."""


class TrainingSlot:
    """The trainer of one shard in one epoch, if it has one. A failure ends the job, and leaves the shard serving."""

    def __init__(self, start: StartTrainer | None) -> None:
        self._start = start  # None if its engine cannot train
        self._trainer: Trainer | None = None
        self._is_running = False
        self._is_closed = False

    def run(self, task: StageTask, payload: Frame, pause: Callable[[], None]) -> tuple[TaskDone, bytes] | None:
        """`pause` may close this slot, and then there is no answer."""

        def pause_or_cancel() -> None:
            pause()
            if self._is_closed:
                raise TaskCancelledError

        self._is_running = True
        try:
            result = self._run(task.work, payload, pause_or_cancel)
            return TaskDone(task.epoch, task.id, result.total), result.payload
        except TaskCancelledError:
            self._drop_trainer()
            return None
        except Exception as error:
            log.debug("training failed", exc_info=True)
            self._drop_trainer()
            known = error if isinstance(error, ShardctlError) else WorkerError(f"Training failed: {error!r:.300}")
            return TaskDone(task.epoch, task.id, failure=Failure.of(known)), b""
        finally:
            self._is_running = False

    def close(self) -> None:
        self._is_closed = True
        if not self._is_running:
            self._drop_trainer()

    def _run(self, work: t.TrainingTask, payload: Frame, pause: Callable[[], None]) -> TaskResult:
        if isinstance(work, t.Prepare | t.End):
            self._drop_trainer()
            if isinstance(work, t.Prepare) and self._start:
                self._trainer = self._start(work, pause)
            return TaskResult()
        if self._trainer is None:
            raise JobInterruptedError("The worker holds no adapter in training.")
        return self._trainer.run(work, payload)

    def _drop_trainer(self) -> None:
        if self._trainer:
            self._trainer.close()
            self._trainer = None
