"""Micro-batches on their way through the stages and back."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

from shardctl.broker.core.training.tasks import StageTasks
from shardctl.shared.protocol.codec import Frame
from shardctl.shared.protocol.training import Backward, Forward, MicroBatch


def most_in_flight(stage_count: int) -> int:
    """One micro-batch for each stage keeps them all busy, and one more hides the hops."""
    return stage_count + 1 if stage_count > 1 else 1


class Passes:
    """The micro-batches of one call. Each that has come back makes room for the next. `done` gets the summed loss."""

    def __init__(
        self, tasks: StageTasks, batches: Sequence[MicroBatch], is_training: bool, done: Callable[[float], None]
    ) -> None:
        self._tasks = tasks
        self._waiting = deque(enumerate(batches))
        self._unfinished = len(batches)
        self._is_training = is_training
        self._done = done
        self._loss = 0.0

    def start(self) -> None:
        for _ in range(most_in_flight(self._tasks.stage_count)):
            self._start_next()

    def _start_next(self) -> None:
        if self._waiting:
            number, batch = self._waiting.popleft()
            self._forward(0, Forward(number, batch, self._is_training), b"")

    def _forward(self, stage: int, forward: Forward, hidden: Frame) -> None:
        self._tasks.send(stage, forward, hidden, partial(self._on_forward, stage, forward))

    def _on_forward(self, stage: int, forward: Forward, loss: float, rows: Frame) -> None:
        """`rows` are hidden states or, from the last stage, their gradient."""
        if stage < self._tasks.stage_count - 1:
            self._forward(stage + 1, forward, rows)
            return
        self._loss += loss
        if self._is_training:
            self._on_backward(stage, forward.number, loss, rows)
        else:
            self._finish_one()

    def _on_backward(self, stage: int, number: int, _: float, gradient: Frame) -> None:
        if stage > 0:
            self._tasks.send(stage - 1, Backward(number), gradient, partial(self._on_backward, stage - 1, number))
        else:
            self._finish_one()

    def _finish_one(self) -> None:
        self._unfinished -= 1
        self._start_next()
        if not self._unfinished:
            self._done(self._loss)
