"""An MLP, and experts."""

import mlx.core as mx

from shardctl.shared.models.blocks import Experts, ExpertsBesideMlp, Mlp
from shardctl.shared.models.blocks.experts import SHARED
from shardctl.worker.engines.mlx.blocks.activations import GATED, clamped_swiglu
from shardctl.worker.engines.mlx.blocks.context import LayerContext

# From so many choices in a step, it pays to sort them, so that each expert's weights are read once.
_SORTED_CHOICES = 64
# Sigmoids can all round to 0.
_SMALLEST_SUM = 1e-20


def mlp(layer: LayerContext, block: Mlp, inputs: mx.array) -> mx.array:
    return layer.project_out("down", _activated(layer, block, "gate_up", inputs))


def experts(layer: LayerContext, block: Experts, inputs: mx.array) -> mx.array:
    outputs = _routed(layer, block, inputs, layer.project("router", inputs))
    if block.shared:
        shared = _shared_mlp(layer, block.shared, inputs)
        if block.shared_router:
            shared = shared * mx.sigmoid(layer.project("shared_router", inputs))
        outputs = outputs + shared
    return layer.add_up_ranks(outputs)


def experts_beside_mlp(layer: LayerContext, block: ExpertsBesideMlp, inputs: mx.array, hidden: mx.array) -> mx.array:
    """The router and the experts read `hidden` through norms of their own."""
    router_outputs = layer.project("router", layer.normalise(hidden, "router_norm"))
    sparse = _routed(layer, block.experts, layer.normalise(hidden, "experts_norm"), router_outputs)
    dense = _shared_mlp(layer, block.mlp, inputs)
    if layer.ring:  # as one sum, since ranks must agree on the order of their sums
        dense, sparse = layer.add_up_ranks(mx.stack([dense, sparse]))
    return layer.normalise(dense, "shared_output_norm") + layer.normalise(sparse, "experts_output_norm")


def _activated(layer: LayerContext, block: Mlp, name: str, inputs: mx.array) -> mx.array:
    return GATED[block.activation](*mx.split(layer.project(name, inputs), 2, axis=-1))


def _shared_mlp(layer: LayerContext, block: Mlp, inputs: mx.array) -> mx.array:
    """This rank's share of its output."""
    activated = _activated(layer, block, f"{SHARED}gate_up", inputs)
    outputs = layer.weights.multiply(f"{SHARED}down", activated)
    return layer.add_bias(f"{SHARED}down", outputs) if layer.spec.rank == 0 else outputs


def _routed(layer: LayerContext, block: Experts, inputs: mx.array, router_outputs: mx.array) -> mx.array:
    """This rank's share of the chosen experts' weighted sum."""
    chosen, shares = _route(layer, block, router_outputs)
    if chosen.size < _SORTED_CHOICES:
        outputs = _apply_experts(layer, block, inputs[:, None, None], chosen, is_sorted=False)
    else:
        order = mx.argsort(chosen.flatten())
        dispatched = inputs[order // block.active][:, None]
        outputs = _apply_experts(layer, block, dispatched, chosen.flatten()[order], is_sorted=True)[mx.argsort(order)]
    return (outputs.reshape(*chosen.shape, -1) * shares[..., None]).sum(axis=1)


def _route(layer: LayerContext, block: Experts, router_outputs: mx.array) -> tuple[mx.array, mx.array]:
    """Each row's experts, and their shares of its result."""
    scores = mx.sigmoid(router_outputs) if block.scoring == "sigmoid" else mx.softmax(router_outputs, axis=-1)
    ranking = scores + layer.weights.vector("choice_bias") if block.choice_bias else scores
    if block.active_groups < block.groups:
        ranking = _without_worst_groups(block, ranking)
    chosen = _best(ranking, block.active)
    shares = mx.take_along_axis(scores, chosen, axis=-1)
    if block.normalised:
        shares = shares / (shares.sum(axis=-1, keepdims=True) + _SMALLEST_SUM)
    if block.expert_scales:
        shares = shares * layer.weights.vector("expert_scales")[chosen]
    return chosen, shares if block.scale == 1 else shares * block.scale


def _without_worst_groups(block: Experts, ranking: mx.array) -> mx.array:
    groups = ranking.reshape(len(ranking), block.groups, -1)
    ratings = mx.topk(groups, min(2, groups.shape[-1]), axis=-1).sum(axis=-1)
    worst = _best(-ratings, block.groups - block.active_groups)
    return mx.put_along_axis(groups, worst[..., None], mx.array(-mx.inf), axis=1).reshape(ranking.shape)


def _best(values: mx.array, count: int) -> mx.array:
    """The indices of each row's highest values."""
    return mx.argpartition(-values, count - 1, axis=-1)[:, :count]


def _apply_experts(
    layer: LayerContext, block: Experts, inputs: mx.array, chosen: mx.array, is_sorted: bool
) -> mx.array:
    def project(name: str, rows: mx.array, with_bias: bool) -> mx.array:
        outputs = layer.weights.matrices[name].multiply_chosen(rows, chosen, block.count, is_sorted)
        if not with_bias:
            return outputs
        return outputs + layer.weights.vector(f"{name}_bias", outputs.dtype).reshape(block.count, 1, -1)[chosen]

    gates, values = mx.split(project("gate_up", inputs, block.bias), 2, axis=-1)
    if block.clamped:
        activated = clamped_swiglu(gates, values, block.clamped.alpha, block.clamped.limit)
    else:
        activated = GATED[block.activation](gates, values)
    return project("down", activated, block.bias and layer.spec.rank == 0)  # once in the sum of all ranks
