"""Products with matrices of weights. The batch, the format and the device decide on a kernel from `products/`."""

from collections.abc import Sequence
from typing import NamedTuple

from shardctl.shared.models.blocks import Activation, ClampedSwiglu
from shardctl.worker.engines.tinygrad import language as k
from shardctl.worker.engines.tinygrad.kernels.elementwise import Residual, activate
from shardctl.worker.engines.tinygrad.kernels.norms import Normalised, normalise
from shardctl.worker.engines.tinygrad.kernels.products import streaming, tiled
from shardctl.worker.engines.tinygrad.kernels.products.inputs import FloatRows
from shardctl.worker.engines.tinygrad.kernels.products.matrix import DeviceLinear, DeviceMatrix, upload_matrix
from shardctl.worker.engines.tinygrad.kernels.products.product import Product, Term
from shardctl.worker.engines.tinygrad.kernels.products.rows import AllRows, ChosenRows, GroupedRows, group_by_expert
from shardctl.worker.engines.tinygrad.language import Array
from shardctl.worker.engines.tinygrad.memory import result_for

__all__ = [
    "DeviceLinear",
    "DeviceMatrix",
    "Inputs",
    "embed",
    "multiply",
    "multiply_chosen",
    "multiply_each",
    "multiply_gated",
    "upload_matrix",
]

Inputs = Array | Normalised


class _Wanted(NamedTuple):
    """One result, before it is known which kernel computes it."""

    linears: tuple[DeviceLinear, ...]  # one, or a gate and an up
    activation: Activation | ClampedSwiglu | None = None
    residual: Residual | None = None


class _Kind(NamedTuple):
    """What the matrices of one launch must have in common."""

    is_tiled: bool
    is_integer: bool
    run_columns: int


class _Chosen(NamedTuple):
    """The experts that each row chose."""

    rows: ChosenRows | GroupedRows
    active: int


def embed(tokens: Array, table: DeviceMatrix, scale: float) -> Array:
    out = result_for(tokens, table.columns)
    _embed(out, tokens, table, scale)
    return out


@k.kernel
def _embed(out: Array, tokens: Array, table: DeviceMatrix, scale: float) -> None:
    row, run = k.each(out, table.runs)
    token = tokens[row].clip(0, table.rows - 1)
    values = [each * scale for each in table.unpack(iter(table.fetch(token, run)), token, run).floats()]
    width = 1 if table.columns % 4 else 4
    for first in range(0, len(values), width):
        column = run * len(values) + first
        with k.when(column < table.columns):
            out.store((row, column), values[first : first + width])


def multiply(x: Inputs, linear: DeviceLinear, residual: Residual | None = None, heads: int = 1) -> Array:
    """With `heads`, each has its own stretch of a row of `x`, and its own matrix in the stack."""
    return _compute(x, [_Wanted((linear,), residual=residual)], heads)[0]


def multiply_each(x: Inputs, linears: Sequence[DeviceLinear]) -> list[Array]:
    """The products of the same inputs with several matrices, whose formats may differ."""
    return _compute(x, [_Wanted((linear,)) for linear in linears])


def multiply_gated(x: Inputs, gate: DeviceLinear, up: DeviceLinear, activation: Activation | ClampedSwiglu) -> Array:
    return _gated(x, gate, up, activation)


def multiply_chosen(
    x: Inputs,
    gate: DeviceLinear,
    up: DeviceLinear,
    down: DeviceLinear,
    activation: Activation | ClampedSwiglu,
    choices: Array,
) -> Array:
    """Each row through the MLPs of the experts that it chose, whose matrices are stacked. It reads no others.

    A row of the result has a stretch for each choice.
    """
    experts = down.matrix.rows // gate.matrix.columns
    rows: ChosenRows | GroupedRows
    if choices.shape[0] <= streaming.MOST_ROWS:
        rows = ChosenRows(choices, experts)
    elif all(_kind(linear.matrix, choices.shape[0]).is_tiled for linear in (gate, up, down)):
        rows = group_by_expert(choices, experts, tiled.block_size(choices.size // experts))
    else:
        rows = group_by_expert(choices, experts, streaming.MOST_ROWS)
    chosen = _Chosen(rows, choices.shape[1])
    return _compute(_gated(x, gate, up, activation, chosen), [_Wanted((down,))], chosen=chosen)[0]


def _gated(
    x: Inputs,
    gate: DeviceLinear,
    up: DeviceLinear,
    activation: Activation | ClampedSwiglu,
    chosen: _Chosen | None = None,
) -> Array:
    rows = chosen.rows.size if chosen else _values(x).shape[0]
    if _kind(gate.matrix, rows) == _kind(up.matrix, rows):
        return _compute(x, [_Wanted((gate, up), activation)], chosen=chosen)[0]
    return activate(*_compute(x, [_Wanted((gate,)), _Wanted((up,))], chosen=chosen), activation=activation)


def _compute(x: Inputs, wanted: Sequence[_Wanted], heads: int = 1, chosen: _Chosen | None = None) -> list[Array]:
    """One launch for each kind of matrix among them."""
    columns = wanted[0].linears[0].matrix.columns
    if isinstance(x, Normalised) and not x.gain.size == x.values.shape[1] == columns:
        x = normalise(x)
    values = _values(x)
    batch = values.shape[0]
    stretches = values.reshape(batch, -1, columns)
    source = FloatRows(stretches, x.gain, x.eps) if isinstance(x, Normalised) else FloatRows(stretches)
    matrices, slots = (chosen.rows.matrices, chosen.active) if chosen else (heads, heads)

    results = []
    launches: dict[_Kind, list[Product]] = {}
    for linears, activation, residual in wanted:
        shape = batch * slots, linears[0].matrix.rows // matrices
        results.append(result_for(values, slots * shape[1]))
        terms = []
        for linear in linears:
            addend = _adapted(x, linear.low_rank, heads).reshape(*shape) if linear.low_rank else None
            terms.append(Term(linear.matrix, linear.bias, addend))
        by_slot = Residual(residual.hidden.reshape(*shape), residual.scale) if residual else None
        kind = _kind(linears[0].matrix, chosen.rows.size if chosen else batch)
        launches.setdefault(kind, []).append(Product(results[-1].reshape(*shape), tuple(terms), activation, by_slot))
    for kind, products in launches.items():
        rows = chosen.rows if chosen else AllRows(values, _block_size(batch, kind), heads)
        (tiled if kind.is_tiled else streaming).launch(products, source, rows)
    return results


def _adapted(x: Inputs, low_rank: tuple[DeviceMatrix, DeviceMatrix], heads: int) -> Array:
    down, up = map(DeviceLinear, low_rank)
    return multiply(multiply(x, down, heads=heads), up, heads=heads)


def _kind(matrix: DeviceMatrix, rows: int) -> _Kind:
    """Float32 weights are for exact results, which tensor cores do not give."""
    features = k.features_of(matrix.words.device)
    is_tiled = features.has_tensor_cores and rows > streaming.MOST_ROWS and matrix.format != "f32"
    return _Kind(is_tiled, not is_tiled and streaming.is_integer(matrix.layout, features), matrix.layout.run_columns)


def _block_size(batch: int, kind: _Kind) -> int:
    if kind.is_tiled:
        return tiled.block_size(batch)
    return min(1 << (batch - 1).bit_length(), streaming.MOST_ROWS)


def _values(x: Inputs) -> Array:
    return x.values if isinstance(x, Normalised) else x
