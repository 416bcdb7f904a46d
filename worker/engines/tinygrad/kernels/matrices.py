"""Kernels that read weights. They unpack each as they use it, so a matrix is never on the device as float32."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tinygrad import Tensor, UOp, dtypes

from shardctl.shared.checkpoint.encodings.ggml import PackedGgml
from shardctl.shared.checkpoint.encodings.mlx_affine import Affine
from shardctl.worker.engines.tinygrad.formats import DeviceFormat
from shardctl.worker.engines.tinygrad.kernels.ggml import ggml_weight
from shardctl.worker.engines.tinygrad.kernels.loops import Loops, as_index, launch, result_for, rows_in

# A product with more than one row of inputs takes this many at a time, and unpacks a weight once for all of them.
TILE_ROWS = 8
_GPU_TILE_OUTPUTS = 4


@dataclass(frozen=True)
class DeviceMatrix:
    """A matrix of weights on the device, with a row for each output."""

    format: DeviceFormat
    planes: tuple[Tensor, ...]  # the values or ggml's blocks, or if it is `Affine` the words, the scales and the biases

    @property
    def rows(self) -> int:
        return int(self.planes[0].shape[0])


def embed(tokens: Tensor, table: DeviceMatrix, width: int, scale: float) -> Tensor:
    return launch(_embed, result_for(tokens, width), tokens, *table.planes, format=table.format, scale=scale)


def _embed(loops: Loops, out: UOp, tokens: UOp, *planes: UOp, format: DeviceFormat, scale: float) -> UOp:
    row, column = loops.each(rows_in(out), out.shape[1])
    token = as_index(tokens[row], planes[0].shape[0])
    return out[row, column].store(_weight(format, planes, token, column) * scale)


def multiply(x: Tensor, matrix: DeviceMatrix, heads: int = 1) -> Tensor:
    """With `heads`, each has its own stretch of a row of `x`, and its own matrix in the stack."""
    return launch(_multiply, result_for(x, matrix.rows), x, *matrix.planes, format=matrix.format, heads=heads)


def _multiply(loops: Loops, out: UOp, x: UOp, *planes: UOp, format: DeviceFormat, heads: int) -> UOp:
    """The rows that fill up the last tile are computed from whatever lies there, and never read."""
    inputs = x.shape[1] // heads
    outputs = out.shape[1] // heads
    height = min(out.shape[0], TILE_ROWS)
    width = _tile_outputs(loops, outputs)
    tile, head, block = loops.each_shared((rows_in(out) - 1) // height + 1, heads, outputs // width)
    row = tile * height + loops.together(height)
    output = head * outputs + block * width + loops.together(width)
    columns = loops.shared_terms(inputs)
    value = x[row, head * inputs + columns.index]
    return out[row, output].store(columns.sum(value * _weight(format, planes, output, columns.index)))


def multiply_chosen(x: Tensor, matrix: DeviceMatrix, choices: Tensor, experts: int, inputs: int) -> Tensor:
    """By each of the experts that a row chose, whose matrices are stacked. It reads no others.

    A row of `x` has `inputs` values for each choice, or for all of them in common.
    """
    out = result_for(x, choices.shape[1] * matrix.rows // experts)
    return launch(_multiply_chosen, out, x, choices, *matrix.planes, format=matrix.format, inputs=inputs)


def _multiply_chosen(
    loops: Loops, out: UOp, x: UOp, choices: UOp, *planes: UOp, format: DeviceFormat, inputs: int
) -> UOp:
    outputs = out.shape[1] // choices.shape[1]
    width = _tile_outputs(loops, outputs)
    row, choice, block = loops.each_shared(rows_in(out), choices.shape[1], outputs // width)
    output = block * width + loops.together(width)
    columns = loops.shared_terms(inputs)
    expert = as_index(choices[row, choice], planes[0].shape[0] // outputs)
    value = x[row, choice * inputs % x.shape[1] + columns.index]
    weight = _weight(format, planes, expert * outputs + output, columns.index)
    return out[row, choice * outputs + output].store(columns.sum(value * weight))


def _tile_outputs(loops: Loops, outputs: int) -> int:
    return math.gcd(outputs, _GPU_TILE_OUTPUTS) if loops.is_gpu else 1


def _weight(format: DeviceFormat, planes: Sequence[UOp], row: UOp, column: UOp) -> UOp:
    if isinstance(format, PackedGgml):
        return ggml_weight(format, planes[0], row, column)
    if not isinstance(format, Affine):
        return _widened(planes[0][row, column])
    words, *factors = planes
    scale, bias = (_widened(plane[row, column // format.group]) for plane in factors)
    in_a_word = 32 // format.bits
    shift = (column % in_a_word * format.bits).cast(dtypes.uint32)
    level = (words[row, column // in_a_word] >> shift) & (2**format.bits - 1)
    return level.cast(dtypes.float32) * scale + bias


def _widened(value: UOp) -> UOp:
    """bfloat16 is held as its bits, since not every back end has the type."""
    if value.dtype == dtypes.uint16:
        return (value.cast(dtypes.uint32) << 16).bitcast(dtypes.float32)
    return value.cast(dtypes.float32)
