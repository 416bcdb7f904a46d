"""Packing and products against plain NumPy, which reads the formats as the manual describes them."""

import numpy as np
import pytest

from shardctl.shared.checkpoint.encodings.mlx_affine import Affine, AffineRows
from tests.exhaustive import matrix
from tests.worker.engines.cpu.phases import embedded, packed, product, repacked, rounded_to_8_bits

BITS = {"q8": 8, "q4": 4}


def unpacked(matrix, dtype):
    blocks = matrix.data.array.reshape(matrix.panels, matrix.columns // 32, -1)
    scales = blocks[..., -32:].copy().view(np.float16).astype(np.float64)
    quads = blocks[..., :-32].reshape(*blocks.shape[:2], -1, 16, 4).astype(int)
    if dtype == "q4":
        quads = np.stack([quads & 15, quads >> 4], axis=3).reshape(*blocks.shape[:2], 8, 16, 4)
    else:
        quads[..., 1::2] ^= 128
    values = (quads - 2 ** (BITS[dtype] - 1)) * scales[:, :, None, :, None]
    return values.transpose(0, 3, 1, 2, 4).reshape(-1, matrix.columns)


def rounded_like_llama_cpp(weights, dtype):
    groups = weights.reshape(-1, 32)
    extreme = np.take_along_axis(groups, np.abs(groups).argmax(axis=1)[:, None], axis=1)
    scale = np.abs(extreme) / 127 if dtype == "q8" else extreme / -8
    levels = np.minimum(np.rint(groups / scale), 2 ** (BITS[dtype] - 1) - 1)
    return (levels * scale.astype(np.float16)).reshape(weights.shape)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("rows", [1, 2, 3, 4, 5, 6, 9, 19])
@pytest.mark.parametrize("dtype", BITS)
def test_quantised_product(rng, dtype, rows):
    matrix = packed(rng.normal(size=(75, 96)).astype(np.float32), dtype)
    inputs = rng.standard_t(3, (rows, 96)).astype(np.float32)
    inputs[0, 32:64] = 0
    expected = rounded_to_8_bits(inputs) @ unpacked(matrix, dtype).T
    np.testing.assert_allclose(product(matrix, inputs), expected, atol=2e-5)


@matrix("format", [Affine(4, 64, "f16"), Affine(8, 32, "bf16"), Affine(4, 128, "f32")], ids=str)
def test_affine_product_and_embedding(rng, format):
    factors = rng.integers(-100, 100, (2, 75, 256 // format.group)).astype(np.float32) / 2**12
    rows = AffineRows(rng.integers(2**32, size=(75, 8 * format.bits), dtype=np.uint32), *factors)
    matrix, weights = repacked(rows, format, 256), rows.floats(format.bits)
    for count in (1, 3, 11):
        inputs = rng.standard_t(3, (count, 256)).astype(np.float32)
        found = product(matrix, inputs)[:, :75]
        np.testing.assert_allclose(found, rounded_to_8_bits(inputs) @ weights.T, atol=1e-3)
    np.testing.assert_array_equal(embedded(matrix, range(75)), weights)


@pytest.mark.parametrize("dtype", BITS)
def test_the_largest_sums_do_not_saturate(dtype):
    matrix = packed(np.ones((32, 32), np.float32), dtype)
    blocks = matrix.data.array.reshape(2, -1)
    blocks[0, :-32], blocks[1, :-32] = 0xFF, 0x00
    inputs = np.repeat(np.float32([[1], [-1], [1], [-1]]), 32, axis=1)
    np.testing.assert_allclose(product(matrix, inputs), inputs @ unpacked(matrix, dtype).T, rtol=1e-6)


@pytest.mark.parametrize("distribution", ["normal", "laplace", "uniform"])
@pytest.mark.parametrize("dtype", BITS)
def test_quantising_beats_plain_rounding(rng, dtype, distribution):
    weights = 0.05 * getattr(rng, distribution)(size=(256, 512)).astype(np.float32)
    error = np.square(unpacked(packed(weights, dtype), dtype) - weights).sum()
    assert error < 0.97 * np.square(rounded_like_llama_cpp(weights, dtype) - weights).sum()


@pytest.mark.parametrize("dtype", BITS)
def test_groups_of_zeros_and_of_tiny_weights_stay_near_zero(dtype):
    weights = np.repeat(np.float32([0, 1e-42, 1e-30, 1e-9] * 4)[:, None], 32, axis=1)
    assert not unpacked(packed(weights, dtype), dtype).any()


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16", *BITS])
def test_an_embedding_is_its_row_of_the_matrix(rng, dtype):
    weights = rng.normal(size=(40, 64)).astype(np.float32)
    matrix, tokens = packed(weights, dtype), [39, 0, 17, 8]
    if dtype in BITS:
        weights = unpacked(matrix, dtype)
    elif dtype != "f32":
        mantissa, exponent = np.frexp(weights)
        precision = 2 ** (11 if dtype == "f16" else 8)
        weights = np.ldexp(np.rint(mantissa * precision) / precision, exponent)
    np.testing.assert_array_equal(embedded(matrix, tokens), weights[tokens])
