"""Kernels that compute each value by itself. Activations are float32, with a row for each token."""

import math
from collections.abc import Callable, Hashable
from functools import wraps

from tinygrad import Tensor, UOp

from shardctl.shared.models.blocks import Activation, ClampedSwiglu
from shardctl.worker.engines.tinygrad.kernels.loops import Loops, launch, result_for, rows_in


def _elementwise(formula: Callable[..., UOp]) -> Callable[..., Tensor]:
    """Turn a formula of single values into a function of tensors, which takes its constants by keyword.

    The result has the shape of the first operand. Another may be a vector, which serves every row, or be one wide.
    """

    def kernel(loops: Loops, out: UOp, *operands: UOp, **constants: Hashable) -> UOp:
        row, column = loops.each(rows_in(out), out.shape[1])
        values = (x[row, column % x.shape[1]] if len(x.shape) == 2 else x[column % x.shape[0]] for x in operands)
        return out[row, column].store(formula(*values, **constants))

    kernel.__name__ = f"_{formula.__name__}"

    @wraps(formula)
    def on_tensors(*operands: Tensor, **constants: Hashable) -> Tensor:
        return launch(kernel, result_for(operands[0]), *operands, **constants)

    return on_tensors


@_elementwise
def add(x: UOp, y: UOp, *, scale: float = 1.0) -> UOp:
    return x + y * scale


@_elementwise
def scale_by(x: UOp, factor: UOp) -> UOp:
    return x * factor


@_elementwise
def replace_rows(x: UOp, others: UOp, is_replaced: UOp) -> UOp:
    return is_replaced.eq(0).where(x, others)


@_elementwise
def sigmoid(x: UOp) -> UOp:
    return x.sigmoid()


@_elementwise
def apply_gate(x: UOp, gate: UOp) -> UOp:
    return x * gate.sigmoid()


@_elementwise
def softcap(x: UOp, *, cap: float) -> UOp:
    return (x / cap).tanh() * cap


@_elementwise
def activate(gate: UOp, up: UOp, *, activation: Activation | ClampedSwiglu) -> UOp:
    if isinstance(activation, ClampedSwiglu):
        gate = gate.minimum(activation.limit)
        return gate * (gate * activation.alpha).sigmoid() * (up.clip(-activation.limit, activation.limit) + 1)
    # GELU's (1 + tanh(z)) / 2 is the sigmoid of 2z.
    sigmoid_input = gate if activation == "silu" else math.sqrt(8 / math.pi) * (gate + 0.044715 * gate * gate * gate)
    return gate * sigmoid_input.sigmoid() * up
