"""A per-layer embedding."""

import mlx.core as mx

from shardctl.shared.models.blocks import LayerEmbedding
from shardctl.worker.engines.mlx.blocks.activations import GATED
from shardctl.worker.engines.mlx.blocks.context import LayerContext
from shardctl.worker.engines.mlx.matrices import look_up


def layer_embedding(
    layer: LayerContext, block: LayerEmbedding, hidden: mx.array, tokens: mx.array, embedded: mx.array
) -> mx.array:
    """`embedded` has the tokens' rows of the model's own embedding."""
    projected = layer.project("token_projection", embedded * hidden.shape[-1] ** -0.5)
    looked_up = look_up(layer.weights.matrices["token_table"], tokens)
    inputs = layer.normalise(projected, "token_norm") + looked_up * block.table_scale
    activated = GATED[block.activation](layer.project("token_gate", hidden), inputs)
    return layer.normalise(layer.project("token_output", activated), "token_output_norm")
