"""The blocks that let a token see earlier ones. Each takes its layer's memory in the cache."""

from tinygrad import Tensor

from shardctl.shared.models.blocks import Attention, GatedDelta, LatentAttention
from shardctl.shared.models.blocks.latent_attention import LATENT_NORM_EPS
from shardctl.worker.engines.tinygrad.batch import DeviceBatch
from shardctl.worker.engines.tinygrad.kernels.attention import attend, store_kv
from shardctl.worker.engines.tinygrad.kernels.elementwise import activate, apply_gate
from shardctl.worker.engines.tinygrad.kernels.gated_delta import convolve, decay_factors, recur
from shardctl.worker.engines.tinygrad.kernels.rowwise import join_heads, normalise_without_gain, rotate
from shardctl.worker.engines.tinygrad.weights import DeviceWeights


def attention(x: Tensor, block: Attention, weights: DeviceWeights, cache: Tensor, batch: DeviceBatch) -> Tensor:
    if block.kv_layer is None:
        fill_cache(x, block, weights, cache, batch)
    queries = _positioned(x, "query", block, weights, batch)
    attended = attend(queries, cache, batch.visits(block), block, weights.vectors.get("sinks"))
    if block.output_gate:
        attended = apply_gate(attended, weights.linear(x, "output_gate"))
    return weights.linear(attended, "output")


def fill_cache(x: Tensor, block: Attention, weights: DeviceWeights, cache: Tensor, batch: DeviceBatch) -> None:
    """The first half of attention, which stores the rows' keys and values."""
    values = weights.linear(x, "value")
    if block.value_norm:
        values = normalise_without_gain(values, block.head_dim, weights.norm_eps)
    store_kv(cache, _positioned(x, "key", block, weights, batch), values, batch.visits(block))


def _positioned(x: Tensor, name: str, block: Attention, weights: DeviceWeights, batch: DeviceBatch) -> Tensor:
    """The queries or the keys."""
    heads = weights.linear(x, name)
    if block.qk_norm:
        heads = weights.norm(heads, f"{name}_norm")
    return rotate(heads, batch.angles[block.rope, block.head_dim], block.rope, block.head_dim)


def latent_attention(
    x: Tensor, block: LatentAttention, weights: DeviceWeights, cache: Tensor, batch: DeviceBatch
) -> Tensor:
    angles = batch.angles[block.rope, block.rope_dim]
    visits = batch.visits(block)
    latents = weights.norm(weights.linear(x, "latent"), "latent_norm", LATENT_NORM_EPS)
    rotated_keys = rotate(weights.linear(x, "rope_key"), angles, block.rope, block.rope_dim)
    store_kv(cache, latents, rotated_keys, visits)

    if block.query_rank:
        x = weights.norm(weights.linear(x, "query_down"), "query_norm", LATENT_NORM_EPS)
    absorbed = weights.linear(weights.linear(x, "nope_query"), "key_up", block.heads)
    rotated = rotate(weights.linear(x, "rope_query"), angles, block.rope, block.rope_dim)
    mixed_latents = attend(join_heads(absorbed, rotated, block.heads), cache, visits, block)
    return weights.linear(weights.linear(mixed_latents, "value_up", block.heads), "output")


def gated_delta(x: Tensor, block: GatedDelta, weights: DeviceWeights, states: Tensor, batch: DeviceBatch) -> Tensor:
    assert batch.spans
    vectors = weights.vectors
    convolved = convolve(weights.linear(x, "qkv"), vectors["convolution"], states, batch.spans, block)
    factors = decay_factors(weights.linear(x, "decay_beta"), vectors["decay_log"], vectors["decay_bias"])
    outputs = weights.norm(recur(convolved, factors, states, batch.spans, block), "output_norm")
    return weights.linear(activate(weights.linear(x, "output_gate"), outputs, activation="silu"), "output")
