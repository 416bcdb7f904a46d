"""What a training job asks of a model's shards, and the memory that this takes."""

from typing import Annotated

from msgspec import Meta, Struct

from shardctl.shared.models.spec import Model, ShardSpec

_Positive = Annotated[int, Meta(ge=1)]
# An engine that can train declares this among its blocks.
TRAINING = "training"


class TrainingSpec(Struct, frozen=True, omit_defaults=True):
    """The settings of a job that its workers need."""

    rank: _Positive
    alpha: float  # the low-rank product is scaled by `alpha / rank`
    micro_batch_tokens: _Positive  # the most in one micro-batch, and so in one example
    seed: Annotated[int, Meta(ge=0)] = 0  # of the adapter's first values, which do not depend on the split
    modules: tuple[str, ...] = ()  # the last parts of their names, such as `q_proj`; empty stands for all matrices


def check_trainable(model: Model) -> None:
    """Refuse, by the name of what it has, a model that is not of a dense attention family."""
    raise NotImplementedError


def training_bytes(spec: ShardSpec, training: TrainingSpec, in_flight: int) -> int:
    """The most that a shard's worker needs for a job, beside the shard itself.

    That is the adapter with its gradients and two moments, the activations of the micro-batches that have gone forward
    and not yet back, and the scratch of one pass.
    """
    raise NotImplementedError
