"""The gated delta rule, in float32. The recurrence is mlx-lm's, which is one kernel on Metal."""

import mlx.core as mx

from shardctl.shared.models.blocks import GatedDelta
from shardctl.shared.models.blocks.gated_delta import L2_NORM_EPS
from shardctl.worker.engines.mlx.batch import RaggedBatch
from shardctl.worker.engines.mlx.blocks.activations import GATED, silu
from shardctl.worker.engines.mlx.blocks.context import LayerContext
from shardctl.worker.engines.mlx.kv_cache import RecurrentState


def gated_delta(layer: LayerContext, block: GatedDelta, inputs: mx.array, batch: RaggedBatch) -> mx.array:
    projected = layer.project("qkv", inputs).astype(mx.float32)
    decay_beta = layer.project("decay_beta", inputs)
    outputs = []
    for span, rows in batch.spans:
        states = batch.cache.recurrent_states(span.handle)
        before = states[layer.index] if span.start else _initial_state(block)
        output, states[layer.index] = _recur(layer, block, projected[None, rows], decay_beta[None, rows], before)
        outputs.append(output[0])
    values = layer.normalise(mx.concatenate(outputs), "output_norm").reshape(len(inputs), -1)
    return layer.project_out("output", GATED["silu"](layer.project("output_gate", inputs), values))


def _initial_state(block: GatedDelta) -> RecurrentState:
    return RecurrentState(
        history=mx.zeros((1, block.conv_size - 1, block.channels)),
        matrices=mx.zeros((1, block.value_heads, block.value_dim, block.key_dim)),
    )


def _recur(
    layer: LayerContext, block: GatedDelta, projected: mx.array, decay_beta: mx.array, before: RecurrentState
) -> tuple[mx.array, RecurrentState]:
    """The outputs of one span, as a batch of one, and the state after it."""
    from mlx_lm.models.gated_delta import gated_delta_update  # late, since mlx-lm takes seconds to import

    count = projected.shape[1]
    seen = mx.concatenate([before.history, projected], axis=1)
    taps = layer.weights.vector("convolution").reshape(block.channels, block.conv_size, 1)
    convolved = silu(mx.conv1d(seen, taps, groups=block.channels))
    queries_keys, values = mx.split(convolved, [2 * block.key_heads * block.key_dim], axis=-1)
    # An RMS norm gives the root of `key_dim` times a length of 1.
    queries_keys = layer.normalise(queries_keys.reshape(1, count, -1, block.key_dim), None, L2_NORM_EPS / block.key_dim)
    queries, keys = mx.split(queries_keys, 2, axis=2)
    if block.tiled_heads:
        queries, keys = (mx.tile(heads, (1, 1, block.group, 1)) for heads in (queries, keys))
    decay, beta = mx.split(decay_beta, 2, axis=-1)
    outputs, matrices = gated_delta_update(
        queries / block.key_dim,
        keys * block.key_dim**-0.5,
        values.reshape(1, count, block.value_heads, block.value_dim),
        decay,
        beta,
        layer.weights.vector("decay_log"),
        layer.weights.vector("decay_bias"),
        before.matrices,
    )
    # A copy, since a slice would keep the whole span alive.
    return outputs, RecurrentState(seen[:, mx.arange(count, seen.shape[1])], matrices)
