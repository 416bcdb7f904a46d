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
from shardctl.worker.engines.mlx.batch import RaggedBatch
from shardctl.worker.engines.mlx.blocks.attention import attention, latent_attention
from shardctl.worker.engines.mlx.blocks.context import LayerContext
from shardctl.worker.engines.mlx.blocks.feed_forward import experts, experts_beside_mlp, mlp
from shardctl.worker.engines.mlx.blocks.gated_delta import gated_delta
from shardctl.worker.engines.mlx.blocks.layer_embedding import layer_embedding
from shardctl.worker.engines.mlx.matrices import look_up
from shardctl.worker.engines.mlx.rope import Rotation
from shardctl.worker.engines.mlx.weights import MlxWeights
from shardctl.worker.weights.layout import head_group


class MlxModel:
    """A shard's forward pass. The hidden state is float32 throughout, since some families' outgrows float16."""

    def __init__(self, spec: ShardSpec, weights: Mapping[str, MlxWeights], ring: mx.distributed.Group | None) -> None:
        self._architecture = spec.model.architecture
        self._weights = weights
        rotation = cache(partial(Rotation, context=spec.model.context))
        self._layers = [
            (layer, LayerContext(spec, index, weights[f"layer-{index}"], rotation, ring))
            for index, layer in spec.layers.items()
        ]

    def run_layers(self, hidden: mx.array | None, tokens: mx.array | None, batch: RaggedBatch) -> mx.array:
        embedded = None if tokens is None else batch.with_tiles(self._embed(tokens))
        hidden = embedded if hidden is None else hidden
        assert hidden is not None
        for layer, context in self._layers:
            hidden = _add_block(layer, context, "mixer", layer.mixer, hidden, batch)
            hidden = _add_block(layer, context, "feed_forward", layer.feed_forward, hidden, batch)
            if layer.embedding:
                assert tokens is not None and embedded is not None
                hidden = hidden + layer_embedding(context, layer.embedding, hidden, tokens, embedded)
            if layer.output_scale:
                hidden = hidden * context.weights.vector("output_scale")
            batch.start_computing(context.index, hidden)
        return hidden

    def final_norm(self, hidden: mx.array) -> mx.array:
        return mx.fast.rms_norm(hidden, self._weights["norm"].vector("gain"), self._architecture.norm_eps)

    def logits(self, normalised: mx.array) -> mx.array:
        architecture = self._architecture
        logits = self._weights[head_group(architecture)].matrices["table"].multiply(normalised).astype(mx.float32)
        cap = architecture.logit_softcap
        return cap * mx.tanh(logits / cap) if cap else logits

    def _embed(self, tokens: mx.array) -> mx.array:
        return scaled(look_up(self._weights["embedding"].matrices["table"], tokens), self._architecture.embedding_scale)


def scaled(values: mx.array, scale: float) -> mx.array:
    return values if scale == 1 else values * scale


def _add_block(
    layer: Layer, context: LayerContext, half: str, block: Mixer | FeedForward, hidden: mx.array, batch: RaggedBatch
) -> mx.array:
    inputs = context.normalise(hidden, f"{half}_norm")
    match block:
        case Attention():
            outputs = attention(context, block, inputs, batch)
        case LatentAttention():
            outputs = latent_attention(context, block, inputs, batch)
        case GatedDelta():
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
