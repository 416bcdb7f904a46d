"""An encoder layer with random weights, computed by the engine and by NumPy."""

import math
from types import SimpleNamespace

import numpy as np

from shardctl.worker.engines.cpu.encoder.layer import encoder_layer
from shardctl.worker.engines.cpu.encoder.workspace import EncoderWorkspace
from shardctl.worker.engines.cpu.jobs import Pointer, allocate
from shardctl.worker.engines.cpu.thread_pool import Program, ThreadPool
from shardctl.worker.engines.cpu.weights import packing_phase

ACTIVATIONS = {
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}


class ArrayWeights:
    """As much of `MappedWeights` as an encoder uses."""

    def __init__(self, arrays, dtype):
        self.group = {name: SimpleNamespace(rows=len(array)) for name, array in arrays.items()}
        self._arrays = arrays
        self._dtype = dtype

    def vector(self, name):
        return Pointer(np.pad(self._arrays[name], (0, -len(self._arrays[name]) % 16)))

    def matrices(self, name):
        phase, matrix = packing_phase(self._arrays[name], self._dtype, threads=1)
        ThreadPool(1).run(Program([phase]))
        aligned = allocate(matrix.data.array.dtype, matrix.data.array.size)
        aligned[:] = matrix.data.array
        return {0: matrix._replace(data=Pointer(aligned, matrix.data.element))}


def noise(*shape, seed=0):
    """Multiples of 1/1024 between -2 and 2, which every machine makes alike."""
    return (np.random.default_rng(seed).integers(-2048, 2048, shape) / 1024).astype(np.float32)


def random_layer(width, mlp_width):
    shapes = {"qkv": (3 * width, width), "output": (width, width), "up": (mlp_width, width), "down": (width, mlp_width)}
    shapes |= {"mixer_norm": (width,), "feed_forward_norm": (width,)}
    arrays = {}
    for seed, (name, shape) in enumerate(shapes.items(), 1):
        arrays[name] = noise(*shape, seed=seed) / np.float32(math.sqrt(math.prod(shape[1:])))
        arrays[f"{name}_bias"] = noise(shape[0], seed=100 + seed) / 4
    return arrays


class EngineLayer:
    def __init__(self, arrays, settings, dtype="f32", max_rows=512, threads=1):
        self._space = EncoderWorkspace(max_rows, threads)
        self._hidden = self._space.floats("hidden", len(arrays["output"]))
        self._pool = ThreadPool(threads)
        self.program = Program(list(encoder_layer(self._space, settings, ArrayWeights(arrays, dtype), self._hidden)))

    def __call__(self, *segments):
        rows = np.concatenate(segments)
        hidden = self._hidden.data.array[: len(rows), : rows.shape[1]]
        hidden[:] = rows
        self._space.prepare([len(segment) for segment in segments])
        self._pool.run(self.program)
        return hidden.copy()


def numpy_layer(arrays, settings, hidden):
    def linear(name, x):
        return x @ arrays[name].T + arrays[f"{name}_bias"]

    def norm(name, x):
        centred = x - x.mean(1, keepdims=True)
        return centred / np.sqrt(x.var(1, keepdims=True) + settings.epsilon) * arrays[name] + arrays[f"{name}_bias"]

    def attention(x):
        queries, keys, values = linear("qkv", x).reshape(len(x), 3, settings.heads, -1).transpose(1, 2, 0, 3)
        weights = np.exp(queries @ keys.mT * settings.scale)
        return linear("output", np.hstack(weights / weights.sum(2, keepdims=True) @ values))

    def mlp(x):
        return linear("down", ACTIVATIONS[settings.activation](linear("up", x)))

    hidden = hidden.astype(np.float64)
    for name, block in (("mixer_norm", attention), ("feed_forward_norm", mlp)):
        hidden = norm(name, hidden + block(hidden)) if settings.is_post_norm else hidden + block(norm(name, hidden))
    return hidden
