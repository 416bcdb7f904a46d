"""What a training job asks of a model's shards, and the memory that this takes."""

from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta, Struct

from shardctl.shared.errors import InvalidRequestError
from shardctl.shared.models.architecture import Architecture
from shardctl.shared.models.blocks import Attention, LayerEmbedding, Mlp
from shardctl.shared.models.footprint import FLOAT32_BYTES
from shardctl.shared.models.layers import Layer
from shardctl.shared.models.spec import Model, ShardSpec

_Positive = Annotated[int, Meta(ge=1)]
# An engine that can train declares this among its blocks.
TRAINING = "training"
# The cpu engine holds the logits of so many rows at once, and the mlx engine so many columns of all rows.
HEAD_ROWS = 128
_MLX_HEAD_COLUMNS = 1024
_MLX_SCORE_ROWS = 64
# The most that all stages together keep of one micro-batch's activations. Recomputing takes half as long again.
_KEPT_BYTES = 640 * 2**20
# The most by which the cpu engine rounds up the rows and the columns of a buffer.
_PADDING = 48
# The floats for each token that the cpu engine's attention needs, on as many as 64 threads.
_ATTENTION_SCRATCH = 64 * 64
# What compiling the kernels of a job leaves in a worker's memory.
_COMPILER_BYTES = 128 * 2**20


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


def kept_layers(spec: ShardSpec, training: TrainingSpec) -> range:
    """The layers whose activations a `cpu` shard keeps for the pass back. It computes those of the others again.

    Every stage keeps the same share of its layers, which is all of them if the model or the micro-batch is small.
    """
    architecture = spec.model.architecture
    floats = sum(_activation_floats(layer, architecture.hidden, training.rank) for layer in architecture.layers)
    share = min(_KEPT_BYTES / (FLOAT32_BYTES * training.micro_batch_tokens * floats), 1)
    return range(spec.end - int(share * (spec.end - spec.start)), spec.end)


def training_bytes(spec: ShardSpec, training: TrainingSpec, in_flight: int) -> int:
    """The most that a shard's worker needs for a job, beside the shard itself.

    That is the adapter with its gradients and two moments, the activations of the micro-batches that have gone forward
    and not yet back, and the scratch of one pass.
    """
    hidden = spec.model.architecture.hidden
    adapters = [_adapter_floats(layer, hidden, training) for layer in spec.layers.values()]
    # A layer's part is copied to be multiplied, updated or saved.
    floats = 4 * sum(adapters) + 8 * max(adapters)
    held = 1 if spec.is_last else in_flight  # the last stage goes back at once
    floats += max(_cpu_floats(spec, training, held), _mlx_floats(spec, training, held))
    # Hidden states and gradients wait as messages, and are copied on their way in and out.
    floats += (in_flight + 3) * training.micro_batch_tokens * hidden
    return FLOAT32_BYTES * floats + _COMPILER_BYTES


def _cpu_floats(spec: ShardSpec, training: TrainingSpec, held: int) -> int:
    """Layers of different shapes share no scratch."""
    architecture = spec.model.architecture
    hidden = architecture.hidden
    kept = kept_layers(spec, training)
    shapes = set(spec.layers.values())
    tape = sum(
        _activation_floats(layer, hidden, training.rank) if index in kept else hidden + _PADDING
        for index, layer in spec.layers.items()
    )
    # The embedded tokens and the output, and then the rotations and the keys and values that layers share.
    tape += 2 * (hidden + _PADDING) + sum(layer.mixer.scratch_floats(hidden) for layer in shapes)
    scratch = 2 * sum(_activation_floats(layer, hidden, training.rank) for layer in shapes) + _ATTENTION_SCRATCH
    head = HEAD_ROWS * (architecture.vocabulary + _PADDING + 2 * hidden) if spec.is_last else 0
    return (training.micro_batch_tokens + _PADDING) * (held * tape + scratch) + head


def _mlx_floats(spec: ShardSpec, training: TrainingSpec, held: int) -> int:
    """It keeps each layer's input, and differentiates one layer at a time, with the scores of a chunk of rows."""
    hidden = spec.model.architecture.hidden
    tokens = training.micro_batch_tokens
    layers = spec.layers.values()
    adapter = 2 * sum(_adapter_floats(layer, hidden, training) for layer in layers)
    inputs = held * tokens * hidden * (len(layers) + 2)
    heads = max(layer.mixer.heads for layer in layers if isinstance(layer.mixer, Attention))
    activations = max(_activation_floats(layer, hidden, training.rank) for layer in layers)
    scratch = tokens * (4 * activations + 8 * _MLX_SCORE_ROWS * heads)
    head = _MLX_HEAD_COLUMNS * (8 * tokens + hidden) if spec.is_last else 0
    return adapter + inputs + scratch + head


def _adapter_floats(layer: Layer, hidden: int, training: TrainingSpec) -> int:
    """As if all its matrices were trained, since only a checkpoint knows the names of its modules."""
    matrices = [each for weight in layer.weights(hidden).values() if weight.is_matrix for each in weight.tensors]
    return training.rank * sum(sum(each.shape) for each in matrices if each.layer_axis is None)


def _activation_floats(layer: Layer, hidden: int, rank: int) -> int:
    """What the pass back needs of one token: the inputs of all products, norms and activations."""
    attention, mlp = layer.mixer, layer.feed_forward
    assert isinstance(attention, Attention) and isinstance(mlp, Mlp), "check_trainable refuses the others"
    queries = attention.heads * attention.head_dim
    keys = attention.kv_heads * attention.head_dim
    widths = [hidden, hidden, queries + 2 * keys, 3 * rank, queries, rank]
    widths += [hidden, hidden, 2 * mlp.width, 2 * rank, mlp.width, rank]
    if attention.qk_norm:
        widths += [queries, keys]
    if attention.value_norm:
        widths += [keys]
    if layer.output_norms:
        widths += [hidden, hidden]
    if layer.embedding:
        widths += [hidden, rank, 2 * layer.embedding.width, layer.embedding.width, rank, hidden]
    return sum(width + _PADDING for width in widths)
