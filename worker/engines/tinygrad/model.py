"""The forward pass, for any range of layers. It runs only while a program is being recorded."""

from collections.abc import Mapping
from typing import assert_never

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
from shardctl.shared.models.spec import ShardSpec
from shardctl.worker.engines.tinygrad.batch import DeviceBatch
from shardctl.worker.engines.tinygrad.blocks.feed_forward import experts, experts_beside_mlp, layer_embedding, mlp
from shardctl.worker.engines.tinygrad.blocks.mixers import MixerContext, attention, gated_delta, latent_attention
from shardctl.worker.engines.tinygrad.kernels.elementwise import Residual, replace_rows, scale_by, softcap
from shardctl.worker.engines.tinygrad.kernels.matrices import embed, multiply
from shardctl.worker.engines.tinygrad.kernels.norms import Normalised, normalise
from shardctl.worker.engines.tinygrad.kv_cache import DeviceCache
from shardctl.worker.engines.tinygrad.language import Array
from shardctl.worker.engines.tinygrad.weights import DeviceWeights
from shardctl.worker.weights.layout import head_group


class TinygradModel:
    """A shard's forward pass, over its weights and its cache on the device. Each kind of block is in `blocks/`."""

    def __init__(self, spec: ShardSpec, weights: Mapping[str, DeviceWeights], cache: DeviceCache) -> None:
        self.cache = cache
        self._spec = spec
        self._architecture = spec.model.architecture
        self._weights = weights

    def hidden(self, batch: DeviceBatch) -> Array:
        embedded = self._embedded(batch)
        angles = batch.angles()
        x = batch.hidden or embedded
        assert x
        for index, layer in self._spec.layers.items():
            weights = self._weights[f"layer-{index}"]
            context = MixerContext(batch, angles, self.cache.memory[index])
            for half, block in (("mixer", layer.mixer), ("feed_forward", layer.feed_forward)):
                inputs = weights.norm(x, f"{half}_norm")
                residual = Residual(x, layer.residual_scale)
                if layer.output_norms:
                    outputs = _block(block, inputs, weights, context, residual=None)
                    x = normalise(weights.norm(outputs, f"{half}_output_norm"), residual)
                else:
                    x = _block(block, inputs, weights, context, residual)
            if layer.embedding:
                assert embedded
                x = layer_embedding(x, layer.embedding, weights, batch.tokens, embedded)
            if layer.output_scale:
                x = scale_by(x, weights.vectors["output_scale"])
        return x

    def outputs(self, hidden: Array) -> Array:
        """The logits or, of a model that pools, the rows after the final norm."""
        normalised = self._weights["norm"].norm(hidden, "gain")
        if not self._spec.has_head:
            return normalise(normalised)
        logits = multiply(normalised, self._weights[head_group(self._architecture)]["table"])
        cap = self._architecture.logit_softcap
        return softcap(logits, cap=cap) if cap else logits

    def _embedded(self, batch: DeviceBatch) -> Array | None:
        """None on a stage that does not embed."""
        if not self._spec.embeds:
            return None
        table = self._weights["embedding"].matrices["table"]
        x = embed(batch.tokens, table, self._architecture.embedding_scale)
        return replace_rows(x, batch.tiles.embeddings, batch.tiles.places) if batch.tiles else x


def _block(
    block: Mixer | FeedForward, x: Normalised, weights: DeviceWeights, context: MixerContext, residual: Residual | None
) -> Array:
    match block:
        case Attention():
            return attention(x, block, weights, context, residual)
        case LatentAttention():
            return latent_attention(x, block, weights, context, residual)
        case GatedDelta():
            return gated_delta(x, block, weights, context, residual)
        case Mlp():
            return mlp(x, block, weights, residual)
        case Experts():
            return experts(x, block, weights, residual)
        case ExpertsBesideMlp():
            return experts_beside_mlp(x, block, weights, residual)
        case _:
            assert_never(block)
