"""What MLX makes of the blocks of ggml's types, against what the `gguf` package does."""

import numpy as np
import pytest

from shardctl.shared.checkpoint.encodings.ggml import PackedGgml
from shardctl.worker.engines.mlx.ggml_forms import AFFINE_BITS, GROUP, to_affine, to_mxfp4
from tests.ggml import dequantised, random_blocks

mx = pytest.importorskip("mlx.core", exc_type=ImportError)


def errors_in_steps(name):
    """Of each weight, in units of its group's scale."""
    blocks = random_blocks(name, 3, 512)
    words, scales, biases = to_affine(PackedGgml(name), blocks)
    values = mx.dequantize(*map(mx.array, (words, scales, biases)), group_size=GROUP, bits=AFFINE_BITS[name])
    errors = np.abs(np.array(values) - dequantised(name, blocks)).reshape(3, -1, GROUP)
    return errors / np.maximum(np.abs(scales), 1e-4)[..., None]


@pytest.mark.parametrize("name", ["Q4_0", "Q4_K", "Q5_0", "Q5_K", "Q8_0"])
def test_an_affine_type_keeps_its_values(name):
    assert errors_in_steps(name).max() < 1e-3


@pytest.mark.parametrize("name", ["IQ4_NL", "IQ4_XS"])
def test_uneven_values_move_to_the_nearest_even_step(name):
    assert errors_in_steps(name).max() == pytest.approx(3 / 8, abs=1e-3)


def test_one_half_of_each_group_of_q6_k_keeps_its_values():
    halves = errors_in_steps("Q6_K").reshape(3, -1, 2, 16)
    assert halves.max(axis=-1).min(axis=-1).max() < 1e-3
    assert halves.max() <= 1  # the lowest level, with its sign turned, is one step too high
    assert np.mean(halves > 0.501) < 0.01


def test_mxfp4_keeps_its_values():
    blocks = random_blocks("MXFP4", 3, 96)
    values = mx.dequantize(*map(mx.array, to_mxfp4(PackedGgml("MXFP4"), blocks)), mode="mxfp4", dtype=mx.float32)
    np.testing.assert_array_equal(np.array(values), dequantised("MXFP4", blocks))
