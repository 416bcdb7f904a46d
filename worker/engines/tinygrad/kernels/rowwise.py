"""Kernels that work on a row of activations, or on each head's stretch of it."""

from tinygrad import Tensor, UOp

from shardctl.shared.models.rope import Rope
from shardctl.worker.engines.tinygrad.kernels.loops import Loops, launch, result_for, rows_in


def normalise(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    """An RMS norm of each stretch of a row that is as long as `gain`: the whole of it, or one head."""
    size = gain.shape[0]
    return launch(_normalise, result_for(x), x, sum_squares(x, x.shape[1] // size, size), gain, eps=eps)


def normalise_without_gain(x: Tensor, size: int, eps: float) -> Tensor:
    return launch(_normalise, result_for(x), x, sum_squares(x, x.shape[1] // size, size), eps=eps)


def _normalise(loops: Loops, out: UOp, x: UOp, squares: UOp, gain: UOp | None = None, *, eps: float) -> UOp:
    size = out.shape[1] // squares.shape[1]
    row, stretch, within = loops.each(rows_in(out), squares.shape[1], size)
    column = stretch * size + within
    value = x[row, column] * (squares[row, stretch] / size + eps).rsqrt()
    return out[row, column].store(value if gain is None else value * gain[within])


def sum_squares(x: Tensor, stretches: int, size: int) -> Tensor:
    """Of each of a row's first stretches of that size."""
    return launch(_sum_squares, result_for(x, stretches), x, size=size)


def _sum_squares(loops: Loops, out: UOp, x: UOp, size: int) -> UOp:
    row, stretch = loops.each_shared(rows_in(out), out.shape[1])
    columns = loops.shared_terms(size, run=4)
    value = x[row, stretch * size + columns.index]
    return out[row, stretch].store(columns.sum(value * value))


def rotate(x: Tensor, angles: Tensor, rope: Rope, head_dim: int) -> Tensor:
    """Turn the first pairs of each head. A row of `angles` has their cosines and then their sines."""
    return launch(_rotate, result_for(x), x, angles, head_dim=head_dim, interleaved=rope.interleaved)


def _rotate(loops: Loops, out: UOp, x: UOp, angles: UOp, head_dim: int, interleaved: bool) -> UOp:
    pairs = angles.shape[1] // 2
    row, head, dim = loops.each(rows_in(out), out.shape[1] // head_dim, head_dim)
    # How far apart a pair's two dimensions are, and from one pair to the next.
    apart, step = (1, 2) if interleaved else (pairs, 1)
    pair = dim // step % pairs
    member = dim // apart % 2
    own, partner = (x[row, head * head_dim + each] for each in (dim, pair * step + (1 - member) * apart))
    turned = own * angles[row, pair] + member.eq(0).where(-partner, partner) * angles[row, pairs + pair]
    return out[row, head * head_dim + dim].store((dim < 2 * pairs).where(turned, own))


def join_heads(first: Tensor, second: Tensor, heads: int) -> Tensor:
    """Each head's stretch of `first`, followed by its stretch of `second`."""
    return launch(_join_heads, result_for(first, first.shape[1] + second.shape[1]), first, second, heads=heads)


def _join_heads(loops: Loops, out: UOp, first: UOp, second: UOp, heads: int) -> UOp:
    size = out.shape[1] // heads
    row, head, dim = loops.each(rows_in(out), heads, size)
    return out[row, head * size + dim].store(joined(first, second, row, dim, head, heads))


def joined(first: UOp, second: UOp, row: UOp, dim: UOp, head: UOp | int = 0, heads: int = 1) -> UOp:
    """One value of `join_heads`, for use within a kernel."""
    first_size = first.shape[1] // heads
    second_size = second.shape[1] // heads
    in_first = first[row, head * first_size + dim % first_size]
    in_second = second[row, head * second_size + (dim - first_size) % second_size]
    return (dim < first_size).where(in_first, in_second)
