"""Kernels that read weights. They unpack each as they use it, so a matrix is never on the device as float32."""

from collections.abc import Sequence
from dataclasses import dataclass

from shardctl.shared.checkpoint.encodings.ggml import PackedGgml
from shardctl.shared.checkpoint.encodings.mlx_affine import Affine
from shardctl.shared.models.blocks import Activation, ClampedSwiglu
from shardctl.worker.engines.tinygrad import language as k
from shardctl.worker.engines.tinygrad.formats import DeviceFormat
from shardctl.worker.engines.tinygrad.kernels.elementwise import Residual, activate, add, add_residual
from shardctl.worker.engines.tinygrad.kernels.ggml import ggml_weight
from shardctl.worker.engines.tinygrad.kernels.norms import Normalised, normalise
from shardctl.worker.engines.tinygrad.language import Array, Value
from shardctl.worker.engines.tinygrad.memory import result_for

Inputs = Array | Normalised


@dataclass(frozen=True)
class DeviceMatrix:
    """A matrix of weights on the device, with a row for each output."""

    format: DeviceFormat
    columns: int
    planes: tuple[Array, ...]  # the values or ggml's blocks, or if it is `Affine` the words, the scales and the biases

    @property
    def rows(self) -> int:
        return self.planes[0].shape[0]


@dataclass(frozen=True)
class Linear:
    """A matrix, with what is added to its products."""

    matrix: DeviceMatrix
    bias: Array | None = None
    low_rank: tuple[DeviceMatrix, DeviceMatrix] | None = None  # an adapter's `down` and `up`


def embed(tokens: Array, table: DeviceMatrix, scale: float) -> Array:
    out = result_for(tokens, table.columns)
    _embed(out, tokens, table, scale)
    return out


@k.kernel
def _embed(out: Array, tokens: Array, table: DeviceMatrix, scale: float) -> None:
    row, column = k.each(out, out.shape[1])
    out[row, column] = _weight(table, tokens[row].clip(0, table.rows - 1), column) * scale


def multiply(x: Inputs, linear: Linear, residual: Residual | None = None, heads: int = 1) -> Array:
    """With `heads`, each has its own stretch of a row of `x`, and its own matrix in the stack."""
    x = _computed(x)
    out = result_for(x, linear.matrix.rows)
    _multiply(out, x, linear.matrix, linear.bias, heads)
    if linear.low_rank:
        down, up = map(Linear, linear.low_rank)
        out = add(out, multiply(multiply(x, down, heads=heads), up, heads=heads))
    return add_residual(out, residual)


def multiply_each(x: Inputs, linears: Sequence[Linear]) -> list[Array]:
    """The products of the same inputs with several matrices, whose formats may differ."""
    x = _computed(x)
    return [multiply(x, linear) for linear in linears]


def multiply_gated(x: Inputs, gate: Linear, up: Linear, activation: Activation | ClampedSwiglu) -> Array:
    return activate(*multiply_each(x, [gate, up]), activation=activation)


def _computed(x: Inputs) -> Array:
    return normalise(x) if isinstance(x, Normalised) else x


@k.kernel
def _multiply(out: Array, x: Array, matrix: DeviceMatrix, bias: Array | None, heads: int) -> None:
    row, output = k.grid_of_rows(out, out.shape[1], threads=32)
    total = _dot(x.at(row).reshape(heads, -1).at(output // (out.shape[1] // heads)), matrix, output)
    out[row, output] = total + bias[output] if bias else total


def multiply_chosen(x: Array, linear: Linear, choices: Array, experts: int) -> Array:
    """By each of the experts that a row chose, whose matrices are stacked. It reads no others.

    A row of `x` has inputs for each choice, or for all of them in common.
    """
    out = result_for(x, choices.shape[1] * linear.matrix.rows // experts)
    _multiply_chosen(out.reshape(*choices.shape, -1), x.reshape(x.shape[0], -1, linear.matrix.columns), linear, choices)
    return out


@k.kernel
def _multiply_chosen(out: Array, x: Array, linear: Linear, choices: Array) -> None:
    row, choice, output = k.grid_of_rows(out, *out.shape[1:], threads=32)
    stacked = choices[row, choice] * out.shape[2] + output
    total = _dot(x.at(row, choice % x.shape[1]), linear.matrix, stacked)
    out[row, choice, output] = total + linear.bias[stacked] if linear.bias else total


def _dot(x: Array, matrix: DeviceMatrix, output: Value) -> Value:
    total = k.Variable(0.0)
    for column in k.spread(matrix.columns):
        total.value += x[column] * _weight(matrix, output, column)
    return k.warp_sum(total.value)


def _weight(matrix: DeviceMatrix, row: Value, column: Value) -> Value:
    format = matrix.format
    if isinstance(format, PackedGgml):
        return ggml_weight(format, matrix.planes[0], row, column)
    if not isinstance(format, Affine):
        return _float(format, matrix.planes[0], row, column)
    words, *factors = matrix.planes
    scale, bias = (_float(format.scales, plane, row, column // format.group) for plane in factors)
    in_a_word = 32 // format.bits
    level = words[row, column // in_a_word] >> column % in_a_word * format.bits & 2**format.bits - 1
    return level.cast(k.FLOAT) * scale + bias


def _float(dtype: str, plane: Array, row: Value, column: Value) -> Value:
    if dtype == "f32":
        return plane[row, column].bitcast(k.FLOAT)
    unpack = k.unpack_halves if dtype == "f16" else k.unpack_bfloats
    return unpack(plane[row, column // 2] >> column % 2 * 16)[0]
