"""The blocks that work on each token by itself."""

from shardctl.shared.models.blocks import Experts, ExpertsBesideMlp, LayerEmbedding, Mlp
from shardctl.shared.models.blocks.experts import SHARED
from shardctl.worker.engines.tinygrad.kernels.elementwise import Residual, activate, add, add_residual, apply_gate
from shardctl.worker.engines.tinygrad.kernels.experts import combine, route
from shardctl.worker.engines.tinygrad.kernels.matrices import embed, multiply, multiply_chosen, multiply_gated
from shardctl.worker.engines.tinygrad.kernels.norms import Normalised, normalise
from shardctl.worker.engines.tinygrad.language import Array
from shardctl.worker.engines.tinygrad.weights import DeviceWeights


def mlp(x: Normalised, block: Mlp, weights: DeviceWeights, residual: Residual | None, prefix: str = "") -> Array:
    activated = multiply_gated(x, weights[f"{prefix}gate"], weights[f"{prefix}up"], block.activation)
    return multiply(activated, weights[f"{prefix}down"], residual)


def experts(x: Normalised, block: Experts, weights: DeviceWeights, residual: Residual | None) -> Array:
    outputs = _chosen_experts(x, multiply(x, weights["router"]), block, weights)
    if block.shared:
        shared = mlp(x, block.shared, weights, None, SHARED)
        gated = apply_gate(shared, multiply(x, weights["shared_router"])) if block.shared_router else shared
        outputs = add(outputs, gated)
    return add_residual(outputs, residual)


def experts_beside_mlp(
    x: Normalised, block: ExpertsBesideMlp, weights: DeviceWeights, residual: Residual | None
) -> Array:
    """The router and the experts each have a norm of their own."""
    dense = normalise(weights.norm(mlp(x, block.mlp, weights, None, SHARED), "shared_output_norm"))
    logits = multiply(weights.norm(x.values, "router_norm"), weights["router"])
    sparse = _chosen_experts(weights.norm(x.values, "experts_norm"), logits, block.experts, weights)
    return add_residual(normalise(weights.norm(sparse, "experts_output_norm"), Residual(dense)), residual)


def _chosen_experts(x: Normalised, logits: Array, block: Experts, weights: DeviceWeights) -> Array:
    """Between routing and combining, a row has a stretch for each of its choices."""
    choices, shares = route(logits, block, weights.vectors.get("choice_bias"), weights.vectors.get("expert_scales"))
    inputs = normalise(x)
    gates, ups = (multiply_chosen(inputs, weights[name], choices, block.count) for name in ("gate", "up"))
    activated = activate(gates, ups, activation=block.clamped or block.activation)
    return combine(multiply_chosen(activated, weights["down"], choices, block.count), shares)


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
