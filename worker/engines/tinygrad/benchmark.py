"""The device's speed at the engine's own products with 16-bit weights."""

import numpy as np

from shardctl.shared.protocol.speeds import Speeds
from shardctl.worker.engines.common.timing import rate
from shardctl.worker.engines.tinygrad import backend
from shardctl.worker.engines.tinygrad.kernels.matrices import TILE_ROWS, DeviceMatrix, multiply

_COLUMNS = 4096


def measure(device: str) -> Speeds:
    """A processor is so slow at this that no cache helps it, and a small matrix tells as much as a large one."""
    outputs, rows = (2048, TILE_ROWS) if device == "CPU" else (32768, 8 * TILE_ROWS)
    try:
        with backend.compiling():
            bandwidth = 2 * _multiply_adds_per_second(device, 1, outputs)  # one row reads two bytes for each
            return Speeds(bandwidth, _multiply_adds_per_second(device, rows, outputs))
    finally:
        backend.empty_cache(device)


def _multiply_adds_per_second(device: str, rows: int, outputs: int) -> float:
    inputs = backend.allocate(device, "float32", rows, _COLUMNS)
    weights = backend.allocate(device, "float16", outputs, _COLUMNS)
    for tensor in (inputs, weights):
        backend.write_at(tensor, 0, np.ones(tensor.shape, tensor.dtype.fmt))
    product = backend.JitProgram(lambda: multiply(inputs, DeviceMatrix("f16", (weights,))))
    return rate(lambda: backend.read(product()), rows * outputs * _COLUMNS)
