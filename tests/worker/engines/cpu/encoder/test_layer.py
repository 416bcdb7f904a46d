"""An encoder's layer, against NumPy and against itself in other batches."""

import numpy as np
import pytest

from shardctl.worker.engines.cpu.encoder.layer import LayerSettings
from shardctl.worker.engines.cpu.encoder.workspace import EncoderWorkspace
from shardctl.worker.engines.cpu.thread_pool import Program, ThreadPool
from tests.worker.engines.cpu.encoder.layers import (
    ACTIVATIONS,
    ArrayWeights,
    EngineLayer,
    noise,
    numpy_layer,
    random_layer,
)

LENGTHS = (1, 131, 7, 64, 33, 200)


def segments(width):
    return [noise(length, width, seed=length) for length in LENGTHS]


@pytest.mark.parametrize(
    ("heads", "head_dim", "mlp_width", "activation", "is_post_norm"),
    [(2, 32, 96, "gelu", True), (3, 72, 1616, "gelu_tanh", False), (3, 5, 7, "gelu", False)],
)
def test_a_layer_of_any_size_matches_numpy(heads, head_dim, mlp_width, activation, is_post_norm):
    settings = LayerSettings(heads, head_dim**-0.5, activation, 1e-6, is_post_norm)
    arrays = random_layer(heads * head_dim, mlp_width)
    texts = segments(heads * head_dim)
    expected = np.concatenate([numpy_layer(arrays, settings, text) for text in texts])
    np.testing.assert_allclose(EngineLayer(arrays, settings)(*texts), expected, atol=1e-4)


@pytest.mark.parametrize("dtype", ["f32", "bf16", "q8"])
def test_a_segment_has_the_same_bits_in_any_batch_and_on_any_threads(dtype):
    settings = LayerSettings(1, 72**-0.5, "gelu", 1e-6)
    arrays = random_layer(72, 816)
    texts = segments(72)
    layer = EngineLayer(arrays, settings, dtype)
    layer(np.full((512, 72), np.nan))  # what an earlier step leaves behind must not count
    alone = np.concatenate([layer(text) for text in texts])
    assert np.array_equal(EngineLayer(arrays, settings, dtype, threads=3)(*texts), alone)
    expected = np.concatenate([numpy_layer(arrays, settings, text) for text in texts])
    assert np.linalg.norm(alone - expected) < 0.03 * np.linalg.norm(expected)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_are_accurate_at_every_size(activation):
    values = np.concatenate([np.linspace(-8, 8, 2001), [-500, -40, 40, 500]]).astype(np.float32)
    space = EncoderWorkspace(len(values), threads=1)
    source, target = space.floats("source", 1), space.floats("target", 1)
    source.data.array[: len(values), 0] = values
    weights = ArrayWeights({"one": np.ones((1, 1), np.float32)}, "f32")
    program = Program(list(space.linear(weights, "one", source, target, activation)))
    space.prepare([len(values)])
    ThreadPool(1).run(program)
    expected = ACTIVATIONS[activation](values.astype(np.float64))
    np.testing.assert_allclose(target.data.array[: len(values), 0], expected, rtol=3e-7, atol=3e-7)
