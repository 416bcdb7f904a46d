"""The blocks that let a token see earlier ones."""

from typing import NamedTuple

from shardctl.shared.models.blocks import Attention, GatedDelta, LatentAttention
from shardctl.shared.models.blocks.latent_attention import LATENT_NORM_EPS
from shardctl.worker.engines.tinygrad.batch import Angles, DeviceBatch
from shardctl.worker.engines.tinygrad.kernels.attention import attend
from shardctl.worker.engines.tinygrad.kernels.attention.caching import RawHeads, prepare_heads
from shardctl.worker.engines.tinygrad.kernels.elementwise import Residual, activate, apply_gate, join_heads
from shardctl.worker.engines.tinygrad.kernels.gated_delta import Decay, convolve, recur
from shardctl.worker.engines.tinygrad.kernels.matrices import multiply, multiply_each
from shardctl.worker.engines.tinygrad.kernels.norms import Normalised, normalise
from shardctl.worker.engines.tinygrad.kernels.rope import DeviceRotation
from shardctl.worker.engines.tinygrad.language import Array
from shardctl.worker.engines.tinygrad.weights import DeviceWeights


class MixerContext(NamedTuple):
    """What a mixer needs beside its inputs and its weights."""

    batch: DeviceBatch
    angles: Angles
    memory: Array  # its layer's part of the cache


def attention(
    x: Normalised, block: Attention, weights: DeviceWeights, context: MixerContext, residual: Residual | None
) -> Array:
    seen = context.batch.visibility(block)
    names: list[str] = [name for name in ("query", "key", "value", "output_gate") if name in weights.matrices]
    products = dict(zip(names, multiply_each(x, [weights[name] for name in names]), strict=True))
    rotation = DeviceRotation(context.angles[block.rope, block.head_dim], block.rope.interleaved)

    def positioned(name: str) -> RawHeads:
        eps = weights.norm_eps if block.qk_norm else None
        return RawHeads(products[name], block.head_dim, eps, weights.vectors.get(f"{name}_norm"), rotation)

    cached = []
    if block.kv_layer is None:
        values = RawHeads(products["value"], block.head_dim, weights.norm_eps if block.value_norm else None)
        cached = [positioned("key"), values]
    queries = prepare_heads(positioned("query"), cached, context.memory, seen)
    attended = attend(queries, context.memory, seen, block, weights.vectors.get("sinks"))
    if block.output_gate:
        attended = apply_gate(attended, products["output_gate"])
    return multiply(attended, weights["output"], residual)


def latent_attention(
    x: Normalised, block: LatentAttention, weights: DeviceWeights, context: MixerContext, residual: Residual | None
) -> Array:
    rotation = DeviceRotation(context.angles[block.rope, block.rope_dim], block.rope.interleaved)
    seen = context.batch.visibility(block)
    latents, keys = multiply_each(x, [weights["latent"], weights["rope_key"]])
    cached = [
        RawHeads(latents, block.latent_dim, LATENT_NORM_EPS, weights.vectors["latent_norm"]),
        RawHeads(keys, block.rope_dim, rotation=rotation),
    ]
    if block.query_rank:
        x = weights.norm(multiply(x, weights["query_down"]), "query_norm", LATENT_NORM_EPS)
    plain, turning = multiply_each(x, [weights["nope_query"], weights["rope_query"]])
    turned = prepare_heads(RawHeads(turning, block.rope_dim, rotation=rotation), cached, context.memory, seen)
    queries = join_heads(multiply(plain, weights["key_up"], heads=block.heads), turned, block.heads)
    mixed_latents = attend(queries, context.memory, seen, block)
    return multiply(multiply(mixed_latents, weights["value_up"], heads=block.heads), weights["output"], residual)


def gated_delta(
    x: Normalised, block: GatedDelta, weights: DeviceWeights, context: MixerContext, residual: Residual | None
) -> Array:
    vectors, spans = weights.vectors, context.batch.spans
    channels, decay_beta, gates = multiply_each(x, [weights["qkv"], weights["decay_beta"], weights["output_gate"]])
    convolved = convolve(channels, vectors["convolution"], context.memory, spans, block)
    decay = Decay(decay_beta, vectors["decay_log"], vectors["decay_bias"])
    outputs = normalise(weights.norm(recur(convolved, decay, context.memory, spans, block), "output_norm"))
    return multiply(activate(gates, outputs, activation="silu"), weights["output"], residual)
