"""The forward pass over an architecture's blocks."""

from collections.abc import Mapping
from functools import cache, partial
from typing import assert_never

import mlx.core as mx

from shardctl.shared.models.blocks import (
    Attention,
    Experts,
    ExpertsBesideMlp,
    FeedForward,
    GatedDelta,
    LatentAttention,
    Mixer,
    Mlp,
)
from shardctl.shared.models.layers import Layer
from shardctl.shared.models.spec import ShardSpec
from shardctl.worker.engines.mlx.batch import Batch, RaggedBatch
from shardctl.worker.engines.mlx.blocks.attention import attention, latent_attention
from shardctl.worker.engines.mlx.blocks.context import LayerContext
from shardctl.worker.engines.mlx.blocks.feed_forward import experts, experts_beside_mlp, mlp
from shardctl.worker.engines.mlx.blocks.gated_delta import gated_delta
from shardctl.worker.engines.mlx.blocks.layer_embedding import layer_embedding
from shardctl.worker.engines.mlx.matrices import Matrix, look_up
from shardctl.worker.engines.mlx.rope import Rotation
from shardctl.worker.engines.mlx.weights import MlxWeights
from shardctl.worker.weights.layout import head_group


class MlxModel:
    """A shard's forward pass. The hidden state is float32 throughout, since some families' outgrows float16."""

    def __init__(self, spec: ShardSpec, weights: Mapping[str, MlxWeights], ring: mx.distributed.Group | None) -> None:
        self._architecture = spec.model.architecture
        self._weights = weights
        rotation = cache(partial(Rotation, context=spec.model.context))
        self.layers = [
            (layer, LayerContext(spec, index, weights[f"layer-{index}"], rotation, ring))
            for index, layer in spec.layers.items()
        ]

    def run_layers(self, hidden: mx.array | None, tokens: mx.array | None, batch: RaggedBatch) -> mx.array:
        embedded = None if tokens is None else batch.with_tiles(self.embed(tokens))
        hidden = embedded if hidden is None else hidden
        assert hidden is not None
        for layer, context in self.layers:
            hidden = run_layer(layer, context, hidden, batch, tokens, embedded)
            batch.start_computing(context.index, hidden)
        return hidden

    def final_norm(self, hidden: mx.array) -> mx.array:
        return mx.fast.rms_norm(hidden, self._weights["norm"].vector("gain"), self._architecture.norm_eps)

    @property
    def head(self) -> Matrix:
        return self._weights[head_group(self._architecture)].matrices["table"]

    def logits(self, normalised: mx.array) -> mx.array:
        return self.capped(self.head.multiply(normalised).astype(mx.float32))

    def capped(self, logits: mx.array) -> mx.array:
        cap = self._architecture.logit_softcap
        return cap * mx.tanh(logits / cap) if cap else logits

    def embed(self, tokens: mx.array) -> mx.array:
        return scaled(look_up(self._weights["embedding"].matrices["table"], tokens), self._architecture.embedding_scale)


def run_layer(
    layer: Layer,
    context: LayerContext,
    hidden: mx.array,
    batch: Batch,
    tokens: mx.array | None,
    embedded: mx.array | None,
) -> mx.array:
    """Only a per-layer embedding needs the tokens and their rows of the model's own embedding."""
    hidden = _add_block(layer, context, "mixer", layer.mixer, hidden, batch)
    hidden = _add_block(layer, context, "feed_forward", layer.feed_forward, hidden, batch)
    if layer.embedding:
        assert tokens is not None and embedded is not None
        hidden = hidden + layer_embedding(context, layer.embedding, hidden, tokens, embedded)
    return hidden * context.weights.vector("output_scale") if layer.output_scale else hidden


def scaled(values: mx.array, scale: float) -> mx.array:
    return values if scale == 1 else values * scale


def _add_block(
    layer: Layer, context: LayerContext, half: str, block: Mixer | FeedForward, hidden: mx.array, batch: Batch
) -> mx.array:
    inputs = context.normalise(hidden, f"{half}_norm")
    match block:
        case Attention():
            outputs = attention(context, block, inputs, batch)
        case LatentAttention():
            assert isinstance(batch, RaggedBatch)
            outputs = latent_attention(context, block, inputs, batch)
        case GatedDelta():
            assert isinstance(batch, RaggedBatch)
            outputs = gated_delta(context, block, inputs, batch)
        case Mlp():
            outputs = mlp(context, block, inputs)
        case Experts():
            outputs = experts(context, block, inputs)
        case ExpertsBesideMlp():
            outputs = experts_beside_mlp(context, block, inputs, hidden)
        case _:
            assert_never(block)
    outputs = outputs.astype(mx.float32)
    if layer.output_norms:
        outputs = context.normalise(outputs, f"{half}_output_norm")
    return hidden + scaled(outputs, layer.residual_scale)
