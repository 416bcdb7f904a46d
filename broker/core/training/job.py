"""One training job: its client's calls, as tasks for the stages of one pipeline."""

import math
from array import array
from collections.abc import Callable
from functools import partial

import msgspec

from shardctl.broker.core.placement.deployment import Deployment
from shardctl.broker.core.serving.client_session import ClientSession
from shardctl.broker.core.serving.pipeline import Pipeline
from shardctl.broker.core.training.passes import Passes, most_in_flight
from shardctl.broker.core.training.tasks import StageTasks
from shardctl.shared.errors import InvalidRequestError
from shardctl.shared.models.training import TrainingSpec
from shardctl.shared.protocol.codec import Frame
from shardctl.shared.protocol.training import (
    NO_TARGET,
    ApplyGradients,
    CallResult,
    GetState,
    MeasureGradients,
    MicroBatch,
    Prepare,
    PutState,
    TrainOn,
)

Answer = Callable[[CallResult], None]

_ID_BYTES = 4


class TrainingJob:
    """A job lives for one connection and one epoch. Its client keeps the checkpoints, from which the next begins."""

    def __init__(
        self, client: ClientSession, deployment: Deployment, pipeline: Pipeline, spec: TrainingSpec, tasks: StageTasks
    ) -> None:
        self.client = client
        self.deployment = deployment
        self.pipeline = pipeline
        self.spec = spec
        self.tasks = tasks
        self.open_call: str | None = None  # the id of the one that is being answered
        self.last_active_at = 0.0  # when a call came or a task was done

    def prepare(self, answer: Answer) -> None:
        prepare = Prepare(self.spec, most_in_flight(self.tasks.stage_count))
        self.tasks.send_to_all(prepare, lambda _: answer(CallResult()))

    def validate(self, payload: Frame, answer: Answer) -> None:
        Passes(self.tasks, self._read(payload), is_training=False, done=lambda loss: answer(CallResult(loss))).start()

    def train(self, call: TrainOn, payload: Frame, answer: Answer) -> None:
        """Accumulate the gradients, measure them on all stages together, and then update."""
        batches = self._read(payload)
        targets = sum(sum(batch.lengths) - array("i", batch.targets).count(NO_TARGET) for batch in batches)
        if not targets:
            raise InvalidRequestError("A step of training needs at least one token to predict.")

        def measure(loss: float) -> None:
            self.tasks.send_to_all(MeasureGradients(), partial(update, loss))

        def update(loss: float, sum_of_squares: float) -> None:
            norm = math.sqrt(sum_of_squares) / targets
            if math.isfinite(loss) and math.isfinite(norm):
                clipping = call.max_gradient_norm / max(norm, call.max_gradient_norm)
                apply = ApplyGradients(call.update, scale=clipping / targets)
            else:
                apply = ApplyGradients(None)
            self.tasks.send_to_all(apply, lambda _: answer(CallResult(loss, norm)))

        Passes(self.tasks, batches, is_training=True, done=measure).start()

    def move_state(self, call: PutState | GetState, payload: Frame, answer: Answer) -> None:
        for stage in self.pipeline.stages:
            if call.layer < stage.ranks[0].spec.end:
                self.tasks.send(stage.index, call, payload, lambda _, state: answer(CallResult(state=bytes(state))))
                return
        raise InvalidRequestError(f"{self.deployment.name} has no layer {call.layer}.")

    def _read(self, payload: Frame) -> list[MicroBatch]:
        try:
            batches = msgspec.msgpack.decode(payload, type=list[MicroBatch])
        except msgspec.DecodeError as error:
            raise InvalidRequestError(f"The micro-batches are malformed: {error}.") from None
        if not batches:
            raise InvalidRequestError("There are no micro-batches.")
        for batch in batches:
            rows = sum(batch.lengths)
            if not (batch.lengths and all(batch.lengths) and rows <= self.spec.micro_batch_tokens):
                most = self.spec.micro_batch_tokens
                raise InvalidRequestError(f"A micro-batch must have 1 to {most:,} tokens, and no empty example.")
            if not len(batch.tokens) == len(batch.targets) == _ID_BYTES * rows:
                raise InvalidRequestError("A micro-batch must have a token and a target for each row.")
        return batches
