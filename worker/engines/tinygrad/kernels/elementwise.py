"""Kernels that compute each value by itself. Activations are floats, with a row for each token."""

import math
from collections.abc import Callable, Hashable
from functools import wraps
from typing import NamedTuple

from shardctl.shared.models.blocks import Activation, ClampedSwiglu
from shardctl.worker.engines.tinygrad import language as k
from shardctl.worker.engines.tinygrad.language import Array, Value
from shardctl.worker.engines.tinygrad.memory import result_for


class Residual(NamedTuple):
    """The hidden state that a block's output is added to, by the kernel that computes that output."""

    hidden: Array
    scale: float = 1.0  # of the output

    def plus(self, output: Value, row: k.Index, column: k.Index) -> Value:
        return self.hidden[row, column] + output * self.scale


def _elementwise(formula: Callable[..., Value]) -> Callable[..., Array]:
    """Turn a formula of single values into a function of arrays, which takes its constants by keyword.

    The result has the shape of the first operand. Another may be a vector, which serves every row, or be one wide.
    """

    def for_each(out: Array, *operands: Array, **constants: Hashable) -> None:
        row, column = k.each(out, out.shape[1])
        values = (x[row, column % x.shape[1]] if len(x.shape) == 2 else x[column % x.shape[0]] for x in operands)
        out[row, column] = formula(*values, **constants)

    for_each.__name__ = f"_{formula.__name__}"
    launch = k.kernel(for_each)

    @wraps(formula)
    def on_arrays(*operands: Array, **constants: Hashable) -> Array:
        out = result_for(operands[0])
        launch(out, *operands, **constants)
        return out

    return on_arrays


@_elementwise
def scale_by(x: Value, factor: Value) -> Value:
    return x * factor


@_elementwise
def apply_gate(x: Value, gate: Value) -> Value:
    return x * k.sigmoid(gate)


@_elementwise
def softcap(x: Value, *, cap: float) -> Value:
    return k.tanh(x / cap) * cap


def activated(gate: Value, up: Value, *, activation: Activation | ClampedSwiglu) -> Value:
    if isinstance(activation, ClampedSwiglu):
        gate = k.minimum(gate, activation.limit)
        return gate * k.sigmoid(gate * activation.alpha) * (up.clip(-activation.limit, activation.limit) + 1)
    # GELU's (1 + tanh(z)) / 2 is the sigmoid of 2z.
    sigmoid_input = gate if activation == "silu" else math.sqrt(8 / math.pi) * (gate + 0.044715 * gate * gate * gate)
    return gate * k.sigmoid(sigmoid_input) * up


activate = _elementwise(activated)


def take_rows(x: Array, rows: Array) -> Array:
    out = result_for(rows, x.shape[1])
    _take_rows(out, x, rows)
    return out


@k.kernel
def _take_rows(out: Array, x: Array, rows: Array) -> None:
    row, column = k.each(out, out.shape[1])
    out[row, column] = x[rows[row], column]


def replace_rows(x: Array, others: Array, places: Array) -> Array:
    """In place. A row whose place is not negative becomes that row of `others`."""
    _replace_rows(x, others, places)
    return x


@k.kernel
def _replace_rows(x: Array, others: Array, places: Array) -> None:
    row, column = k.each(x, x.shape[1])
    with k.when(places[row] >= 0):
        x[row, column] = others[places[row], column]


def join_heads(first: Array, second: Array, heads: int) -> Array:
    """Each head's stretch of `first`, followed by its stretch of `second`."""
    out = result_for(first, first.shape[1] + second.shape[1])
    _join_heads(*(x.reshape(x.shape[0], heads, -1) for x in (out, first, second)))
    return out


@k.kernel
def _join_heads(out: Array, first: Array, second: Array) -> None:
    row, head = k.grid_of_rows(out, out.shape[1], threads=128)
    for dim in k.spread(first.shape[2]):
        out[row, head, dim] = first[row, head, dim]
    for dim in k.spread(second.shape[2]):
        out[row, head, first.shape[2] + dim] = second[row, head, dim]
