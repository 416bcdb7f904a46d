"""The forward pass, for any range of layers. It runs only while a program is being recorded."""

from collections.abc import Mapping
from typing import assert_never

from tinygrad import Tensor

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
from shardctl.worker.engines.tinygrad.blocks.mixers import attention, fill_cache, gated_delta, latent_attention
from shardctl.worker.engines.tinygrad.kernels.elementwise import add, replace_rows, scale_by, softcap
from shardctl.worker.engines.tinygrad.kernels.matrices import embed
from shardctl.worker.engines.tinygrad.kv_cache import DeviceCache
from shardctl.worker.engines.tinygrad.weights import DeviceWeights
from shardctl.worker.weights.layout import head_group


class TinygradModel:
    """A shard's forward pass, over its weights and its cache on the device. Each kind of block is in `blocks/`."""

    def __init__(self, spec: ShardSpec, weights: Mapping[str, DeviceWeights], cache: DeviceCache) -> None:
        self.cache = cache
        self._spec = spec
        self._architecture = spec.model.architecture
        self._layers = spec.layers
        self._weights = weights

    def hidden(self, batch: DeviceBatch) -> Tensor:
        embedded = self.embedded(batch)
        x = embedded if self._spec.is_first else batch.hidden
        for index in self._layers:
            x = self.layer(x, index, batch, embedded)
        return x

    def outputs(self, hidden: Tensor) -> Tensor:
        """The logits or, of a model that pools, the rows after the final norm."""
        normalised = self._weights["norm"].norm(hidden, "gain")
        if not self._spec.has_head:
            return normalised
        logits = self._weights[head_group(self._architecture)].linear(normalised, "table")
        cap = self._architecture.logit_softcap
        return softcap(logits, cap=cap) if cap else logits

    def embedded(self, batch: DeviceBatch) -> Tensor | None:
        """None on a stage that does not embed."""
        if batch.tokens is None:
            return None
        table = self._weights["embedding"].matrices["table"]
        x = embed(batch.tokens, table, self._architecture.hidden, self._architecture.embedding_scale)
        return replace_rows(x, batch.tiles.embeddings, batch.tiles.is_tile) if batch.tiles else x

    def fill_cache(self, x: Tensor, index: int, block: Attention, batch: DeviceBatch) -> None:
        """Only store the keys and values that `layer` would."""
        weights = self._weights[f"layer-{index}"]
        fill_cache(weights.norm(x, "mixer_norm"), block, weights, self.cache.memory[index], batch)

    def layer(self, x: Tensor, index: int, batch: DeviceBatch, embedded: Tensor | None) -> Tensor:
        layer = self._layers[index]
        weights = self._weights[f"layer-{index}"]
        for half, block in (("mixer", layer.mixer), ("feed_forward", layer.feed_forward)):
            outputs = _block(block, weights.norm(x, f"{half}_norm"), x, weights, self.cache.memory[index], batch)
            if layer.output_norms:
                outputs = weights.norm(outputs, f"{half}_output_norm")
            x = add(x, outputs, scale=layer.residual_scale)
        if layer.embedding:
            x = add(x, layer_embedding(x, layer.embedding, weights, batch.tokens, embedded))
        return scale_by(x, weights.vectors["output_scale"]) if layer.output_scale else x


def _block(
    block: Mixer | FeedForward, x: Tensor, hidden: Tensor, weights: DeviceWeights, memory: Tensor, batch: DeviceBatch
) -> Tensor:
    """`x` is the hidden state after the block's norm, and `memory` the layer's part of the cache."""
    match block:
        case Attention():
            return attention(x, block, weights, memory, batch)
        case LatentAttention():
            return latent_attention(x, block, weights, memory, batch)
        case GatedDelta():
            return gated_delta(x, block, weights, memory, batch)
        case Mlp():
            return mlp(x, block, weights)
        case Experts():
            return experts(x, block, weights)
        case ExpertsBesideMlp():
            return experts_beside_mlp(x, hidden, block, weights)
        case _:
            assert_never(block)
