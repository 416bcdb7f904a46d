"""The blocks that work on each token by itself."""

from tinygrad import Tensor

from shardctl.shared.models.blocks import Experts, ExpertsBesideMlp, LayerEmbedding, Mlp
from shardctl.shared.models.blocks.experts import SHARED
from shardctl.worker.engines.tinygrad.kernels.elementwise import activate, add, apply_gate
from shardctl.worker.engines.tinygrad.kernels.experts import add_chosen_bias, combine, route
from shardctl.worker.engines.tinygrad.kernels.matrices import embed, multiply_chosen
from shardctl.worker.engines.tinygrad.weights import DeviceWeights


def mlp(x: Tensor, block: Mlp, weights: DeviceWeights, prefix: str = "") -> Tensor:
    gates = weights.linear(x, f"{prefix}gate")
    activated = activate(gates, weights.linear(x, f"{prefix}up"), activation=block.activation)
    return weights.linear(activated, f"{prefix}down")


def experts(x: Tensor, block: Experts, weights: DeviceWeights) -> Tensor:
    outputs = _chosen_experts(x, weights.linear(x, "router"), block, weights)
    if not block.shared:
        return outputs
    shared = mlp(x, block.shared, weights, SHARED)
    return add(outputs, apply_gate(shared, weights.linear(x, "shared_router")) if block.shared_router else shared)


def experts_beside_mlp(x: Tensor, hidden: Tensor, block: ExpertsBesideMlp, weights: DeviceWeights) -> Tensor:
    """`hidden` is `x` before its norm, since the router and the experts each have their own."""
    dense = mlp(x, block.mlp, weights, SHARED)
    logits = weights.linear(weights.norm(hidden, "router_norm"), "router")
    sparse = _chosen_experts(weights.norm(hidden, "experts_norm"), logits, block.experts, weights)
    return add(weights.norm(dense, "shared_output_norm"), weights.norm(sparse, "experts_output_norm"))


def _chosen_experts(x: Tensor, logits: Tensor, block: Experts, weights: DeviceWeights) -> Tensor:
    """Between routing and combining, a row has a stretch for each of its choices."""
    choices, shares = route(logits, block, weights.vectors.get("choice_bias"), weights.vectors.get("expert_scales"))

    def linear(inputs: Tensor, name: str, columns: int) -> Tensor:
        product = multiply_chosen(inputs, weights.matrices[name], choices, block.count, columns)
        return add_chosen_bias(product, weights.vectors[f"{name}_bias"], choices) if block.bias else product

    hidden = x.shape[1]
    activated = activate(
        linear(x, "gate", hidden), linear(x, "up", hidden), activation=block.clamped or block.activation
    )
    return combine(linear(activated, "down", block.width), shares)


def layer_embedding(
    hidden: Tensor, block: LayerEmbedding, weights: DeviceWeights, tokens: Tensor, embedded: Tensor
) -> Tensor:
    """It reads the hidden state through no norm. `embedded` has the tokens' rows of the model's own embedding."""
    # Dividing by the root of the hidden size first would change only the part that epsilon plays.
    eps = weights.norm_eps * hidden.shape[1]
    projected = weights.norm(weights.linear(embedded, "token_projection"), "token_norm", eps)
    inputs = add(projected, embed(tokens, weights.matrices["token_table"], block.width, block.table_scale))
    activated = activate(weights.linear(hidden, "token_gate"), inputs, activation=block.activation)
    return weights.norm(weights.linear(activated, "token_output"), "token_output_norm")
