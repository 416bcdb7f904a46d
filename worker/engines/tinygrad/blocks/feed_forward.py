"""The blocks that work on each token by itself."""

from shardctl.shared.models.blocks import Experts, ExpertsBesideMlp, LayerEmbedding, Mlp
from shardctl.shared.models.blocks.experts import SHARED
from shardctl.worker.engines.tinygrad.kernels.elementwise import Residual, activate
from shardctl.worker.engines.tinygrad.kernels.experts import SharedExpert, combine, route
from shardctl.worker.engines.tinygrad.kernels.matrices import (
    embed,
    multiply,
    multiply_chosen,
    multiply_each,
    multiply_gated,
)
from shardctl.worker.engines.tinygrad.kernels.norms import Normalised, normalise
from shardctl.worker.engines.tinygrad.language import Array
from shardctl.worker.engines.tinygrad.weights import DeviceWeights


def mlp(x: Normalised, block: Mlp, weights: DeviceWeights, residual: Residual | None, prefix: str = "") -> Array:
    activated = multiply_gated(x, weights[f"{prefix}gate"], weights[f"{prefix}up"], block.activation)
    return multiply(activated, weights[f"{prefix}down"], residual)


def experts(x: Normalised, block: Experts, weights: DeviceWeights, residual: Residual | None) -> Array:
    logits, *gates = multiply_each(
        x, [weights[name] for name in ("router", "shared_router") if name in weights.matrices]
    )
    outputs, shares = _chosen_experts(x, logits, block, weights)
    shared = None
    if block.shared:
        shared = SharedExpert(mlp(x, block.shared, weights, None, SHARED), gates[0] if gates else None)
    return combine(outputs, shares, shared, residual)


def experts_beside_mlp(
    x: Normalised, block: ExpertsBesideMlp, weights: DeviceWeights, residual: Residual | None
) -> Array:
    """The router and the experts each have a norm of their own."""
    dense = normalise(weights.norm(mlp(x, block.mlp, weights, None, SHARED), "shared_output_norm"), residual)
    logits = multiply(weights.norm(x.values, "router_norm"), weights["router"])
    sparse = combine(*_chosen_experts(weights.norm(x.values, "experts_norm"), logits, block.experts, weights))
    return normalise(weights.norm(sparse, "experts_output_norm"), Residual(dense, residual.scale if residual else 1.0))


def _chosen_experts(x: Normalised, logits: Array, block: Experts, weights: DeviceWeights) -> tuple[Array, Array]:
    """Their outputs, with a stretch of a row for each choice, and their shares."""
    choices, shares = route(logits, block, weights.vectors.get("choice_bias"), weights.vectors.get("expert_scales"))
    activation = block.clamped or block.activation
    return multiply_chosen(x, weights["gate"], weights["up"], weights["down"], activation, choices), shares


def layer_embedding(
    hidden: Array, block: LayerEmbedding, weights: DeviceWeights, tokens: Array, embedded: Array
) -> Array:
    """It reads the hidden state through no norm, and adds to it. `embedded` is from the model's own embedding."""
    # Dividing by the root of the hidden size first would change only the part that epsilon plays.
    eps = weights.norm_eps * hidden.shape[1]
    projected = weights.norm(multiply(embedded, weights["token_projection"]), "token_norm", eps)
    inputs = normalise(projected, Residual(embed(tokens, weights.matrices["token_table"], block.table_scale)))
    activated = activate(multiply(hidden, weights["token_gate"]), inputs, activation=block.activation)
    return normalise(weights.norm(multiply(activated, weights["token_output"]), "token_output_norm"), Residual(hidden))
