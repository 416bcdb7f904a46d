"""Products as a processor arranges them, and as a GPU does: tinygrad's PYTHON device emulates groups of threads."""

import numpy as np

from shardctl.shared.checkpoint.encodings.mlx_affine import Affine
from tests.exhaustive import matrix


@matrix(("device", "bits"), [("CPU", 4), ("PYTHON", 8)])
def test_a_packed_product_is_that_of_the_unpacked_weights(device, bits):
    from shardctl.worker.engines.tinygrad import backend, formats
    from shardctl.worker.engines.tinygrad.kernels import loops, matrices

    def on_device(values):
        tensor = backend.allocate(device, values.dtype.name, *values.shape)
        backend.write(tensor, values)
        return tensor

    random, format = np.random.default_rng(0), Affine(bits, 64, "f32")
    weights, inputs = (random.standard_normal((rows, 512), np.float32) for rows in (8, 16))
    weights[0] = 0.5  # a group with no range
    packed = formats.quantise(weights, format)
    half_a_step = packed.scales.repeat(64, axis=1) / 2
    assert np.all(np.abs(packed.floats(bits) - weights) <= half_a_step + 0.003)

    matrix, x = matrices.DeviceMatrix(format, tuple(map(on_device, packed))), on_device(inputs)
    count = loops.SymbolicCount("rows", 16).of(9)
    with backend.compiling():
        product = backend.read(backend.JitProgram(lambda: matrices.multiply(x, matrix), count)(count))
    np.testing.assert_allclose(product[:9], inputs[:9] @ packed.floats(bits).T, atol=1e-3)
