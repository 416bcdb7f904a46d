"""Products in both directions are those of the widened weights, in every format."""

import numpy as np
import pytest

from shardctl.shared.checkpoint.encodings.ggml import PackedGgml
from shardctl.shared.checkpoint.encodings.ggml_blocks import BLOCK_TYPES
from shardctl.shared.checkpoint.encodings.mlx_affine import Affine, AffineRows
from shardctl.worker.engines.cpu.thread_pool import ThreadPool
from shardctl.worker.engines.cpu.training.workspace import TrainingWorkspace
from tests.exhaustive import matrix
from tests.ggml import dequantised, random_blocks, with_extreme_levels
from tests.worker.engines.cpu.phases import embedded, packed, repacked
from tests.worker.engines.training import relative_error

# Each is more than one block of a product, and the first two end within a tile.
ROWS, OUTPUTS, INPUTS = 523, 811, 1024
RANDOM = np.random.default_rng(0)


@pytest.fixture(scope="module")
def space():
    pool = ThreadPool(2)
    yield TrainingWorkspace(pool, ROWS, max_head_dim=16, pause=lambda: None)
    pool.close()


def normal(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def check(space, panels, weights):
    inputs, gradient = normal(ROWS, INPUTS), normal(ROWS, OUTPUTS)
    outputs = space.multiply_forward(inputs, panels, space.floats(ROWS, OUTPUTS))
    assert relative_error(outputs, inputs @ weights.T) < 1e-5
    added = space.multiply_backward(gradient, panels, space.copy(inputs), accumulate=True)
    assert relative_error(added, inputs + gradient @ weights) < 1e-5


@matrix("dtype", ["f32", "f16", "bf16", "q8", "q4"], quick=["f32", "q4"])
def test_converted_weights(space, dtype):
    panels = packed(normal(OUTPUTS, INPUTS), dtype)
    check(space, panels, embedded(panels, range(OUTPUTS)))


@matrix("name", BLOCK_TYPES, quick=["Q4_K"])
def test_ggml_blocks(space, name):
    blocks = with_extreme_levels(name, random_blocks(name, OUTPUTS, INPUTS))
    check(space, repacked((blocks,), PackedGgml(name), INPUTS), dequantised(name, blocks))


@matrix("format", [Affine(4, 64, "f16"), Affine(8, 32, "bf16"), Affine(4, 128, "f32")], quick=[], ids=str)
def test_affine_blocks(space, format):
    factors = RANDOM.integers(-100, 100, (2, OUTPUTS, INPUTS // format.group)).astype(np.float32) / 2**12
    rows = AffineRows(RANDOM.integers(2**32, size=(OUTPUTS, INPUTS // 32 * format.bits), dtype=np.uint32), *factors)
    check(space, repacked(rows, format, INPUTS), rows.floats(format.bits))


def test_a_transposed_array(space):
    left, right = normal(OUTPUTS, 11).T, normal(OUTPUTS, 112)
    assert relative_error(space.multiply(left, right, space.floats(11, 112)), left @ right) < 1e-5
