"""What a training job consists of: the calls of its client, and the tasks that the broker gives to its stages."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from shardctl.shared.models.training import TrainingSpec
from shardctl.shared.protocol.steps import Count

NO_TARGET = -1
MAX_CURVE_POINTS = 256

# The adapter's own values, and AdamW's two running averages.
StatePart = Literal["adapter", "first_moment", "second_moment"]
Curve = Annotated[tuple[tuple[int, float], ...], Meta(max_length=MAX_CURVE_POINTS)]  # of step and loss


class Example(Struct, frozen=True):
    """A sequence to train on, as the broker tokenizes it."""

    tokens: tuple[int, ...]
    answers: tuple[tuple[int, int], ...]  # the half-open spans of the tokens that are to be predicted


class MicroBatch(Struct, frozen=True):
    """Examples that pass through the stages together, one after another. No example sees another."""

    lengths: tuple[Count, ...]
    tokens: bytes  # an int32 for each row
    targets: bytes  # an int32 for each row: the token that it should predict, or `NO_TARGET`


class TrainingProgress(Struct, frozen=True):
    """How far a job is, as its client reports it for all to see."""

    step: Count
    steps: Count
    tokens_per_second: float
    losses: Curve
    validation_losses: Curve = ()


class TrainingStatus(Struct, frozen=True):
    """The latest job on a model."""

    is_running: bool
    progress: TrainingProgress


class Update(Struct, frozen=True):
    """The settings of one step of AdamW."""

    number: Annotated[int, Meta(ge=1)]  # of the step, for the correction of the moments' bias
    learning_rate: float
    weight_decay: float = 0.0


# Both a call and a task. The broker passes these on to the stage that holds the layer.


class PutState(Struct, frozen=True, tag="put"):
    """Replaces a part of a layer's state. The payload is a safetensors file, with tensors under PEFT's names."""

    layer: Count
    part: StatePart


class GetState(Struct, frozen=True, tag="get"):
    """Asks for a part of a layer's state, in the form that `PutState` takes."""

    layer: Count
    part: StatePart


# From the client. A job takes one call at a time.


class Begin(Struct, frozen=True, tag="begin"):
    """Starts the connection's job, with a new adapter."""

    model: str | None
    spec: TrainingSpec


class TrainOn(Struct, frozen=True, tag="train"):
    """One step of the optimiser. The payload is a msgpack list of `MicroBatch`, whose gradients are accumulated."""

    update: Update
    max_gradient_norm: Annotated[float, Meta(gt=0, le=1e30)]  # of the mean over all targets, which is clipped to it


class Validate(Struct, frozen=True, tag="validate"):
    """Asks only for the loss of the micro-batches in the payload."""


class Report(Struct, frozen=True, tag="report"):
    """The job's progress, for the cluster's status."""

    progress: TrainingProgress


class End(Struct, frozen=True, tag="end"):
    """Ends the job, and frees its memory. So does the end of its connection."""


TrainingCall = Begin | TrainOn | Validate | PutState | GetState | Report | End


class CallResult(Struct, frozen=True, omit_defaults=True):
    """The answer to a call."""

    loss: float = 0.0  # summed over the targets. If it or the norm is not finite, the adapter was not updated.
    gradient_norm: float = 0.0  # before clipping
    state: bytes = b""  # for `GetState`


# From the broker to a stage


class Prepare(Struct, frozen=True, tag="prepare"):
    """Sets up a new adapter and its optimiser, in place of any earlier one."""

    spec: TrainingSpec
    in_flight: int  # the most micro-batches that will have gone forward and not yet back


class Forward(Struct, frozen=True, tag="forward"):
    """Takes hidden states and gives the next. The last stage gives the loss and, to train, goes back at once."""

    number: int  # of the micro-batch
    batch: MicroBatch
    is_training: bool


class Backward(Struct, frozen=True, tag="backward"):
    """Takes the gradient of a stage's output, and gives that of its input."""

    number: int


class MeasureGradients(Struct, frozen=True, tag="measure"):
    """Asks for the sum of the squares of the stage's gradients."""


class ApplyGradients(Struct, frozen=True, tag="apply"):
    """Updates the adapter, and clears the gradients."""

    update: Update | None  # None only clears them
    scale: float = 1.0  # multiplies them first


TrainingTask = Prepare | Forward | Backward | MeasureGradients | ApplyGradients | PutState | GetState | End
