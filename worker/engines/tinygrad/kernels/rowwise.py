"""Kernels that treat each row by itself. Activations are float32, with a row for each token."""

import math

from tinygrad import Tensor, UOp

from shardctl.worker.engines.tinygrad.kernels.loops import Loops, launch, result_for, rows_in


def add_scaled(x: Tensor, y: Tensor, scale: float) -> Tensor:
    """`x + y * scale`."""
    return launch(_add_scaled, result_for(x), x, y, scale=scale)


def _add_scaled(loops: Loops, out: UOp, x: UOp, y: UOp, scale: float) -> UOp:
    row, column = loops.each(rows_in(out), out.shape[1])
    return out[row, column].store(x[row, column] + y[row, column] * scale)


def add_bias(x: Tensor, bias: Tensor) -> Tensor:
    return launch(_add_bias, result_for(x), x, bias)


def _add_bias(loops: Loops, out: UOp, x: UOp, bias: UOp) -> UOp:
    row, column = loops.each(rows_in(out), out.shape[1])
    return out[row, column].store(x[row, column] + bias[column])


def normalise(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    """An RMS norm of each stretch of a row that is as long as `gain`: the whole of it, or one head."""
    squares = launch(_sum_squares, result_for(x, x.shape[1] // gain.shape[0]), x)
    return launch(_normalise, result_for(x), x, squares, gain, eps=eps)


def _sum_squares(loops: Loops, out: UOp, x: UOp) -> UOp:
    size = x.shape[1] // out.shape[1]
    row, stretch = loops.each_shared(rows_in(out), out.shape[1])
    columns = loops.shared_terms(size, run=4)
    value = x[row, stretch * size + columns.index]
    return out[row, stretch].store(columns.sum(value * value))


def _normalise(loops: Loops, out: UOp, x: UOp, squares: UOp, gain: UOp, eps: float) -> UOp:
    size = gain.shape[0]
    row, stretch, within = loops.each(rows_in(out), squares.shape[1], size)
    column = stretch * size + within
    return out[row, column].store(x[row, column] * (squares[row, stretch] / size + eps).rsqrt() * gain[within])


def activate(gate_up: Tensor, size: int, activation: str) -> Tensor:
    """A row has `size` gates and then what they scale, once for each of its experts."""
    return launch(_activate, result_for(gate_up, gate_up.shape[1] // 2), gate_up, size=size, activation=activation)


def _activate(loops: Loops, out: UOp, gate_up: UOp, size: int, activation: str) -> UOp:
    row, expert, column = loops.each(rows_in(out), out.shape[1] // size, size)
    gate, up = (gate_up[row, (2 * expert + half) * size + column] for half in (0, 1))
    # GELU's (1 + tanh(z)) / 2 is the sigmoid of 2z.
    sigmoid_input = gate if activation == "silu" else math.sqrt(8 / math.pi) * (gate + 0.044715 * gate * gate * gate)
    return out[row, expert * size + column].store(gate * sigmoid_input.sigmoid() * up)


def rotate(x: Tensor, angles: Tensor, head_dim: int) -> Tensor:
    """Turn dimension i of each head with dimension i + pairs. A row of `angles` has the cosines and then the sines."""
    return launch(_rotate, result_for(x), x, angles, head_dim=head_dim)


def _rotate(loops: Loops, out: UOp, x: UOp, angles: UOp, head_dim: int) -> UOp:
    pairs = angles.shape[1] // 2
    row, head, dim = loops.each(rows_in(out), out.shape[1] // head_dim, head_dim)
    own, partner = (x[row, head * head_dim + each] for each in (dim, (dim + pairs) % (2 * pairs)))
    cos, sin = angles[row, dim % pairs], angles[row, pairs + dim % pairs]
    turned = own * cos + (dim < pairs).where(-partner, partner) * sin
    return out[row, head * head_dim + dim].store((dim < 2 * pairs).where(turned, own))
