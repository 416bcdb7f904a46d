"""Attention, over keys and values or over latents."""

import mlx.core as mx

from shardctl.shared.models.blocks import Attention, LatentAttention
from shardctl.shared.models.blocks.latent_attention import LATENT_NORM_EPS
from shardctl.worker.engines.common.pictures import looks_ahead
from shardctl.worker.engines.mlx.batch import Batch, RaggedBatch
from shardctl.worker.engines.mlx.blocks.context import LayerContext


def attention(layer: LayerContext, block: Attention, inputs: mx.array, batch: Batch) -> mx.array:
    rows = len(inputs)
    rotate = layer.rotation(block.rope, block.head_dim)
    projected = layer.project("qkv", inputs).reshape(rows, -1, 1, block.head_dim)
    queries = projected[:, : block.heads]
    if block.qk_norm:
        queries = layer.normalise(queries, "query_norm")
    if block.kv_layer is None:
        keys, values = mx.split(projected[:, block.heads :], 2, axis=1)
        if block.qk_norm:
            keys = layer.normalise(keys, "key_norm")
        if block.value_norm:
            values = layer.normalise(values, None)
        batch.store(layer.index, rotate(keys, batch.rope_positions), values)
    attended = batch.attend(
        layer.index if block.kv_layer is None else block.kv_layer,
        rotate(queries, batch.rope_positions),
        scale=block.scale,
        window=block.window or layer.spec.model.context,
        sinks=layer.weights.vector("sinks", queries.dtype) if block.sinks else None,
        looks_ahead=looks_ahead(layer.spec, block),
    ).reshape(rows, -1)
    if block.output_gate:
        attended = attended * mx.sigmoid(layer.project("output_gate", inputs))
    return layer.project_out("output", attended)


def latent_attention(layer: LayerContext, block: LatentAttention, inputs: mx.array, batch: RaggedBatch) -> mx.array:
    rows = len(inputs)
    rotate = layer.rotation(block.rope, block.rope_dim)
    projected = layer.project("latent", inputs).reshape(rows, 1, 1, -1)
    latents, keys = mx.split(projected, [block.latent_dim], axis=-1)
    latents = layer.normalise(latents, "latent_norm", LATENT_NORM_EPS)
    batch.store(layer.index, mx.concatenate([latents, rotate(keys, batch.rope_positions)], axis=-1))

    if block.query_rank:
        inputs = layer.normalise(layer.project("query_down", inputs), "query_norm", LATENT_NORM_EPS)
    queries = layer.project("query", inputs).reshape(rows, block.heads, 1, -1)
    unrotated, rotated = mx.split(queries, [block.nope_dim], axis=-1)
    absorbed = _multiply_heads(layer, "key_up", unrotated)
    queries = mx.concatenate([absorbed, rotate(rotated, batch.rope_positions)], axis=-1)
    mixed = batch.attend(layer.index, queries, block.scale, layer.spec.model.context, value_dim=block.latent_dim)
    return layer.project_out("output", _multiply_heads(layer, "value_up", mixed).reshape(rows, -1))


def _multiply_heads(layer: LayerContext, name: str, heads: mx.array) -> mx.array:
    """Each head's rows by its own matrix."""
    by_head = heads.squeeze(2).swapaxes(0, 1)
    return layer.weights.multiply_each(name, by_head).swapaxes(0, 1)[:, :, None]
