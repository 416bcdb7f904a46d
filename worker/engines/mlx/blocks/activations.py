"""Activations. On a GPU, MLX compiles each into one kernel."""

from collections.abc import Callable
from functools import partial

import mlx.core as mx
from mlx.nn.layers.activations import gelu_approx, silu

from shardctl.shared.models.blocks import Activation

__all__ = ["GATED", "clamped_swiglu", "silu"]

_fused = partial(mx.compile, shapeless=True)

# Each takes the gates, and the values that they scale.
GATED: dict[Activation, Callable[[mx.array, mx.array], mx.array]] = {
    "silu": _fused(lambda gates, values: silu(gates) * values),
    "gelu_tanh": _fused(lambda gates, values: gelu_approx(gates) * values),
}


@_fused
def clamped_swiglu(gates: mx.array, values: mx.array, alpha: float, limit: float) -> mx.array:
    gates = mx.minimum(gates, limit)
    return gates * mx.sigmoid(alpha * gates) * (mx.clip(values, -limit, limit) + 1)
