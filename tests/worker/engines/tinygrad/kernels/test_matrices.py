"""Products as a processor arranges them, and as a GPU does: tinygrad's PYTHON device emulates groups of threads."""

import numpy as np
import pytest

from shardctl.shared.checkpoint.encodings.ggml import PackedGgml
from shardctl.shared.checkpoint.encodings.ggml_blocks import BLOCK_TYPES
from shardctl.shared.checkpoint.encodings.mlx_affine import Affine
from tests.exhaustive import exhaustive, matrix
from tests.ggml import dequantised, random_blocks


def matrix_on(device, format, columns, planes):
    from shardctl.worker.engines.tinygrad import formats, language, memory
    from shardctl.worker.engines.tinygrad.kernels.matrices import DeviceMatrix

    words = (memory.upload(device, language.WORD, formats.in_words(plane)) for plane in planes)
    return DeviceMatrix(format, columns, tuple(words))


def product(inputs, format, planes, device="CPU", rows=1):
    """Of the first rows of the inputs."""
    from shardctl.worker.engines.tinygrad import backend, language, memory
    from shardctl.worker.engines.tinygrad.kernels.matrices import Linear, multiply

    x = memory.upload(device, language.FLOAT, inputs[:rows])
    with backend.compiling():
        return memory.read(multiply(x, Linear(matrix_on(device, format, inputs.shape[1], planes))))


@matrix(("device", "bits"), [("CPU", 4), ("PYTHON", 8)])
def test_a_packed_product_is_that_of_the_unpacked_weights(device, bits):
    from shardctl.worker.engines.tinygrad import formats

    random, format = np.random.default_rng(0), Affine(bits, 64, "f32")
    weights, inputs = (random.standard_normal((rows, 512), np.float32) for rows in (8, 16))
    weights[0] = 0.5  # a group with no range
    packed = formats.quantise(weights, format)
    half_a_step = packed.scales.repeat(64, axis=1) / 2
    assert np.all(np.abs(packed.floats(bits) - weights) <= half_a_step + 0.003)
    expected = inputs[:9] @ packed.floats(bits).T
    np.testing.assert_allclose(product(inputs, format, packed, device, rows=9), expected, atol=1e-3)


@matrix(("name", "device"), [("Q4_K", "PYTHON"), *((name, "CPU") for name in BLOCK_TYPES)], quick=[("Q4_K", "CPU")])
def test_a_product_with_ggml_blocks_is_that_of_the_gguf_package(name, device):
    sizes = 1.0, 1.0, 1e-4, 1e-4  # the small ones have subnormal scales
    blocks = np.concatenate([random_blocks(name, 1, 768, seed, size) for seed, size in enumerate(sizes)])
    inputs = np.random.default_rng(0).standard_normal((1, 768), np.float32)
    weights = dequantised(name, blocks)
    errors = product(inputs, PackedGgml(name), [blocks], device) - inputs @ weights.T
    np.testing.assert_array_less(np.abs(errors[0]), 1e-5 * np.linalg.norm(weights, axis=1))


@exhaustive
@pytest.mark.parametrize("columns", [range(512), range(224, 288)])
def test_rows_of_a_table_of_ggml_blocks(columns):
    """A layer's part of a table of per-layer embeddings may begin and end inside a block."""
    from shardctl.worker.engines.tinygrad import backend, language, memory
    from shardctl.worker.engines.tinygrad.kernels.matrices import embed

    blocks, tokens = random_blocks("Q6_K", 5, 512), np.int32([4, 0, 2])
    table = matrix_on("CPU", PackedGgml("Q6_K").for_columns(columns), len(columns), [blocks])
    with backend.compiling():
        rows = memory.read(embed(memory.upload("CPU", language.INT, tokens), table, 2.0))
    np.testing.assert_allclose(rows, 2 * dequantised("Q6_K", blocks)[tokens][:, columns], rtol=1e-6)
