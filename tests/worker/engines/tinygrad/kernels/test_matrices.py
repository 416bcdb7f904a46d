"""Products against NumPy: as a processor arranges them, as CUDA C on the simulated card, and in tinygrad's emulator."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest

pytest.importorskip("tinygrad")

from shardctl.shared.checkpoint.encodings.ggml import PackedGgml
from shardctl.shared.checkpoint.encodings.ggml_blocks import BLOCK_TYPES
from shardctl.shared.checkpoint.encodings.mlx_affine import Affine
from shardctl.worker.engines.tinygrad import formats
from shardctl.worker.engines.tinygrad import language as k
from shardctl.worker.engines.tinygrad.kernels.elementwise import Residual
from shardctl.worker.engines.tinygrad.kernels.matrices import (
    DeviceLinear,
    embed,
    multiply,
    multiply_chosen,
    multiply_each,
    multiply_gated,
    upload_matrix,
)
from shardctl.worker.engines.tinygrad.kernels.norms import Normalised
from shardctl.worker.engines.tinygrad.kernels.products import streaming, tiled
from shardctl.worker.engines.tinygrad.kernels.products.matrix import MatrixShape
from shardctl.worker.engines.tinygrad.memory import read, upload
from tests.exhaustive import exhaustive, matrix
from tests.ggml import dequantised, random_blocks

AFFINE = {
    "mlx4": Affine(4, 64, "f16"),
    "mlx8": Affine(8, 128, "bf16"),
    "mlx4-cut": Affine(4, 8, "f32"),
}
ENCODINGS = ["f32", "f16", "bf16", *AFFINE, *BLOCK_TYPES]
# Of an error, over the norms of the weights and of the inputs per root of a column.
EXACT, IN_HALVES, IN_BYTES = 1e-5, 3e-3, 3e-2


def on(*devices):
    return pytest.mark.parametrize("device", devices, indirect=True)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def to_bfloats(values):
    return (values.view(np.uint32) & 0xFFFF0000).view(np.float32)


class Weights(NamedTuple):
    """A random matrix."""

    format: object
    stored: list
    floats: np.ndarray

    @classmethod
    def of(cls, name, rows, columns, seed=0):
        if name in BLOCK_TYPES:
            blocks = random_blocks(name, rows, columns, seed)
            return cls(PackedGgml(name), [blocks], dequantised(name, blocks))
        floats = to_bfloats(normal(rows, columns, seed=seed + 1).astype(np.float16).astype(np.float32))
        if name not in AFFINE:
            return cls(name, [floats], floats)
        packed = formats.quantise(floats, AFFINE[name])
        if AFFINE[name].scales == "bf16":
            packed = packed._replace(scales=to_bfloats(packed.scales), biases=to_bfloats(packed.biases))
        return cls(AFFINE[name], list(packed), packed.floats(AFFINE[name].bits))

    def on(self, device, bias=None):
        matrix = upload_matrix(device, self.format, self.floats.shape[1], self.stored)
        return DeviceLinear(matrix, None if bias is None else upload(device, k.FLOAT, bias))


def batch_of(device, values, room=None, dtype=k.FLOAT):
    """The rows that are not in use hold what must not be read."""
    unused = np.full(((room or len(values)) - len(values), values.shape[1]), np.nan if dtype == k.FLOAT else 1 << 28)
    array = upload(device, dtype, np.concatenate([values, unused]))
    return replace(array, count=upload(device, k.INT, np.int32([len(values)])))


def with_norm(device, values, room):
    """On the device, and what it stands for."""
    gain = 1 + normal(values.shape[1]) / 4
    normalised = values / np.sqrt((values * values).mean(axis=1, keepdims=True) + 0.1) * gain
    return Normalised(batch_of(device, values, room), upload(device, k.FLOAT, gain), 0.1), normalised


def assert_is_product(result, inputs, weights, tolerance, added=0):
    sizes = np.outer(*(np.linalg.norm(np.float64(each), axis=1) for each in (inputs, weights)))
    errors = read(result, len(inputs)) - added - np.float64(inputs) @ weights.T
    assert np.abs(errors / sizes).max() * np.sqrt(inputs.shape[1]) < tolerance


def assert_is_near(result, expected, tolerance):
    assert np.abs(read(result, len(expected)) - expected).max() < 2 * tolerance * np.abs(expected).max()


def swiglu(gates, ups):
    return gates * (1 + np.tanh(gates / 2)) / 2 * ups


@pytest.fixture
def with_features(monkeypatch):
    """Changes what every device is taken to have."""

    def change(**features):
        true_features = k.features_of
        for module in ("language", "language.launch"):
            target = f"shardctl.worker.engines.tinygrad.{module}.features_of"
            monkeypatch.setattr(target, lambda device: replace(true_features(device), **features))

    return change


@pytest.fixture
def enough_groups(monkeypatch):
    """Lets a small matrix be divided as a large one is."""

    def change(groups):
        for module in (streaming, tiled):
            monkeypatch.setattr(module, "ENOUGH_GROUPS", groups)

    return change


def test_quantising_is_off_by_at_most_half_a_step():
    weights = normal(8, 512)
    weights[0] = 0.5  # a group with no range
    for bits in 4, 8:
        packed = formats.quantise(weights, Affine(bits, 64, "f16"))
        assert np.all(np.abs(packed.floats(bits) - weights) <= packed.scales.repeat(64, axis=1) / 2 + 0.003)


@pytest.mark.parametrize("name", ENCODINGS)
def test_a_matrix_keeps_its_size_and_may_be_packed_in_stretches(name):
    weights = Weights.of(name, 32, 768)
    shape = MatrixShape(weights.format, 32, 768)
    whole = np.concatenate(list(shape.join([shape.pack(weights.stored)])))
    stretches = [[part[start : start + 4] for part in weights.stored] for start in range(0, 32, 4)]
    np.testing.assert_array_equal(np.concatenate(list(shape.join(map(shape.pack, stretches)))), whole)
    if isinstance(weights.format, str):
        assert whole.size == shape.bytes == 32 * 768 * (4 if name == "f32" else 2)
    else:
        assert whole.size == shape.bytes == 32 * 768 // weights.format.block_columns * weights.format.block_bytes


@on("CPU")
@matrix("name", ENCODINGS, quick=["bf16", "mlx4", "Q4_K"])
def test_every_encoding_in_floats(name, device):
    weights, inputs = Weights.of(name, 5, 768), normal(3, 768)
    if name in BLOCK_TYPES:  # these have subnormal scales
        weights.stored[0][3:] = random_blocks(name, 2, 768, largest=1e-4)
        weights.floats[3:] = dequantised(name, weights.stored[0][3:])
    assert_is_product(multiply(batch_of(device, inputs), weights.on(device)), inputs, weights.floats, EXACT)


@on("CPU")
@matrix("name", ["Q6_K", "mlx8"])
def test_the_integer_arrangement_on_a_processor(name, device, with_features):
    with_features(has_integer_dot=True)
    weights, (x, inputs) = Weights.of(name, 5, 512), with_norm(device, normal(3, 512), room=4)
    assert_is_product(multiply(x, weights.on(device)), inputs, weights.floats, IN_BYTES)


@on("CUDA")
@matrix("name", ENCODINGS, quick=["mlx4"])
def test_every_encoding_for_one_row_on_a_card(name, device):
    """These inputs are bytes already, so nothing is lost in rounding them."""
    weights, inputs = Weights.of(name, 7, 2816), np.rint(normal(1, 2816) * 30).clip(-127, 127)
    inputs[:, ::32] = 127
    assert_is_product(multiply(batch_of(device, inputs), weights.on(device)), inputs, weights.floats, EXACT)


@on("CUDA")
@matrix("name", ENCODINGS[1:], quick=["Q4_K"])
def test_every_encoding_on_tensor_cores(name, device):
    """Rows far outside the range of a float16 are as exact as the others."""
    weights, inputs = Weights.of(name, 20, 1280), normal(11, 1280)
    inputs[:2] *= np.float32([[1e9], [1e-9]])
    assert_is_product(multiply(batch_of(device, inputs, 16), weights.on(device)), inputs, weights.floats, IN_HALVES)


@exhaustive
@on("PYTHON")
@pytest.mark.parametrize(("name", "rows", "tolerance"), [("Q5_0", 1, IN_BYTES), ("f16", 9, IN_HALVES)])
def test_products_in_the_emulator(name, rows, tolerance, device):
    weights, inputs = Weights.of(name, 3, 64), normal(rows, 64)
    assert_is_product(multiply(batch_of(device, inputs), weights.on(device)), inputs, weights.floats, tolerance)


@on("CUDA")
@matrix(
    ("rows", "room", "groups", "tolerance"),
    [(70, 130, 128, IN_HALVES), (33, 64, 4, IN_HALVES), (5, 8, 1, IN_BYTES), (1, 1, 128, IN_BYTES)],
)
def test_several_matrices_of_different_formats_after_a_norm(rows, room, groups, tolerance, device, enough_groups):
    enough_groups(groups)
    x, inputs = with_norm(device, normal(rows, 512), room)
    matrices = [Weights.of("Q4_K", 130, 512), Weights.of("Q6_K", 9, 512), Weights.of("bf16", 33, 512)]
    biases = [normal(len(each.floats)) * 10 for each in matrices]
    results = multiply_each(x, [each.on(device, bias) for each, bias in zip(matrices, biases, strict=True)])
    for result, weights, bias in zip(results, matrices, biases, strict=True):
        assert_is_product(result, inputs, weights.floats, tolerance, added=bias)


@on("CUDA")
@matrix(
    ("rows", "room", "groups", "tolerance"),
    [(3, 8, 128, IN_BYTES), (1, 1, 1, IN_BYTES), (20, 64, 1, IN_HALVES), (20, 64, 128, IN_HALVES)],
)
def test_an_mlp_with_its_residual(rows, room, groups, tolerance, device, enough_groups):
    enough_groups(groups)
    hidden = normal(rows, 320)
    x, inputs = with_norm(device, hidden, room)
    gate, up, down = Weights.of("mlx4", 96, 320), Weights.of("Q8_0", 96, 320), Weights.of("Q5_0", 320, 96)
    activated = multiply_gated(x, gate.on(device), up.on(device), "silu")
    result = multiply(activated, down.on(device), Residual(x.values, 0.01))
    expected = hidden + 0.01 * swiglu(inputs @ gate.floats.T, inputs @ up.floats.T) @ down.floats.T
    assert_is_near(result, expected, tolerance)


@exhaustive
@on("CUDA")
def test_a_card_with_neither_integer_dots_nor_tensor_cores(device, with_features):
    with_features(has_integer_dot=False, has_tensor_cores=False)
    weights, (x, inputs) = Weights.of("IQ4_NL", 9, 352), with_norm(device, normal(11, 352), room=24)
    assert_is_product(multiply(x, weights.on(device)), inputs, weights.floats, EXACT)


@exhaustive
@on("CUDA")
@pytest.mark.parametrize("rows", [1, 9])
def test_an_input_that_is_no_number_spoils_its_own_row(rows, device):
    inputs = normal(rows, 1280)
    inputs[0, 77] = np.nan
    result = read(multiply(batch_of(device, inputs, 16 if rows > 1 else 1), Weights.of("Q4_K", 20, 1280).on(device)))
    assert np.isnan(result[0]).all() and np.isfinite(result[1:rows]).all()


@exhaustive
@on("CUDA")
@pytest.mark.parametrize(("rows", "tolerance"), [(2, EXACT), (10, IN_HALVES)])
def test_heads_of_odd_sizes_with_an_adapter(rows, tolerance, device):
    heads, inputs = 3, normal(rows, 3 * 21)
    weights, down, up = Weights.of("f16", heads * 5, 21), Weights.of("f32", heads * 3, 21), Weights.of("f32", 15, 3)
    linear = replace(weights.on(device), low_rank=(down.on(device).matrix, up.on(device).matrix))
    merged = weights.floats.reshape(heads, 5, 21) + up.floats.reshape(heads, 5, 3) @ down.floats.reshape(heads, 3, 21)
    expected = np.einsum("rhc,hoc->rho", inputs.reshape(rows, heads, 21), merged).reshape(rows, -1)
    assert_is_near(multiply(batch_of(device, inputs), linear, heads=heads), expected, tolerance)


@on("CUDA")
@matrix(("rows", "room", "tolerance"), [(140, 200, IN_HALVES), (12, 16, IN_HALVES), (3, 8, IN_BYTES)])
def test_each_row_goes_through_the_experts_that_it_chose(rows, room, tolerance, device):
    """All rows choose the first expert, and none the last."""
    experts, random = 6, np.random.default_rng(0)
    choices = random.permuted(np.column_stack([np.zeros(rows, int), random.integers(1, experts - 1, rows)]), axis=1)
    x, inputs = with_norm(device, normal(rows, 64), room)
    gate, up = (Weights.of("mlx4", experts * 32, 64, seed) for seed in range(2))
    down, bias = Weights.of("MXFP4", experts * 64, 32), normal(experts * 64) * 30
    linears = gate.on(device), up.on(device), down.on(device, bias)
    result = multiply_chosen(x, *linears, "silu", batch_of(device, choices, room, k.INT))

    gates, ups = (
        np.einsum("rc,reoc->reo", inputs, each.floats.reshape(experts, 32, 64)[choices]) for each in (gate, up)
    )
    expected = np.einsum("rec,reoc->reo", swiglu(gates, ups), down.floats.reshape(experts, 64, 32)[choices])
    assert_is_near(result, (expected + bias.reshape(experts, 64)[choices]).reshape(rows, -1), tolerance)


@exhaustive
@on("CPU")
@pytest.mark.parametrize("columns", [range(512), range(224, 288)])
def test_rows_of_a_table_of_ggml_blocks(columns, device):
    """A layer's part of a table of per-layer embeddings may begin and end inside a block."""
    blocks, tokens = random_blocks("Q6_K", 5, 512), np.int32([4, 0, 2])
    table = upload_matrix(device, PackedGgml("Q6_K").for_columns(columns), len(columns), [blocks])
    rows = read(embed(upload(device, k.INT, tokens), table, 2.0))
    np.testing.assert_allclose(rows, 2 * dequantised("Q6_K", blocks)[tokens][:, columns], rtol=1e-6)


@exhaustive
@on("CUDA")
def test_rows_of_a_table_that_end_inside_a_run(device):
    table, tokens = Weights.of("mlx4-cut", 5, 40), np.int32([4, 0, 2])
    rows = read(embed(upload(device, k.INT, tokens), table.on(device).matrix, 1.0))
    np.testing.assert_allclose(rows, table.floats[tokens], atol=1e-6)
