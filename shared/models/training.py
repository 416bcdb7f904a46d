"""What a training job asks of a model's shards, and the memory that this takes."""

from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta, Struct

from shardctl.shared.errors import InvalidRequestError
from shardctl.shared.models.architecture import Architecture
from shardctl.shared.models.blocks import Attention, LayerEmbedding, Mlp
from shardctl.shared.models.footprint import FLOAT32_BYTES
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
    architecture = model.architecture
    if obstacles := sorted(set(_untrainable_parts(architecture))):
        raise InvalidRequestError(
            f"This {architecture.family} model has {' and '.join(obstacles)}, which training does not cover. "
            "It takes dense attention models that generate text, such as Llama, Qwen3 and Gemma."
        )


def _untrainable_parts(architecture: Architecture) -> Iterator[str]:
    if architecture.delegated_to:
        yield f"layers that only the {architecture.delegated_to} engine's library knows"
        return
    if architecture.pooling:
        yield "pooling"
    for block in architecture.blocks:
        if not isinstance(block, Attention | Mlp | LayerEmbedding):
            yield block.kind.replace("_", " ") + " blocks"
        elif isinstance(block, Attention) and block.sinks:
            yield "attention sinks"
        elif isinstance(block, Attention) and block.output_gate:
            yield "gated attention"


def training_bytes(spec: ShardSpec, training: TrainingSpec, in_flight: int) -> int:
    """The most that a shard's worker needs for a job, beside the shard itself.

    That is the adapter with its gradients and two moments, the activations of the micro-batches that have gone forward
    and not yet back, and the scratch of one pass.
    """
    architecture = spec.model.architecture
    hidden = architecture.hidden
    tokens = training.micro_batch_tokens
    layers = list(spec.layers.values())
    matrices = [each for layer in layers for weight in layer.weights(hidden).values() for each in weight.tensors]
    adapter = 4 * training.rank * sum(sum(each.shape) for each in matrices if len(each.shape) > 1)
    inputs = in_flight * tokens * hidden * (len(layers) + 1)
    scratch = 4 * tokens * max(sum(block.scratch_floats(hidden) for block in layer.blocks) for layer in layers)
    return FLOAT32_BYTES * (adapter + inputs + scratch)
