"""The device's speed at the engine's own products with 16-bit weights."""

import numpy as np

from shardctl.shared.protocol.speeds import Speeds
from shardctl.worker.engines.common.timing import rate
from shardctl.worker.engines.tinygrad import backend
from shardctl.worker.engines.tinygrad.kernels.matrices import DeviceLinear, multiply, upload_matrix
from shardctl.worker.engines.tinygrad.language import FLOAT, DeviceProgram, Scratch
from shardctl.worker.engines.tinygrad.memory import upload

_COLUMNS = 4096


def measure(device: str) -> Speeds:
    """A processor is so slow at this that no cache helps it, and a small matrix tells as much as a large one."""
    outputs, rows = (2048, 8) if device == "CPU" else (32768, 512)
    try:
        with backend.compiling():
            bandwidth = 2 * _multiply_adds_per_second(device, 1, outputs)  # one row reads two bytes for each
            return Speeds(bandwidth, _multiply_adds_per_second(device, rows, outputs))
    finally:
        backend.empty_cache(device)


def _multiply_adds_per_second(device: str, rows: int, outputs: int) -> float:
    inputs = upload(device, FLOAT, np.ones((rows, _COLUMNS), np.float32))
    weights = upload_matrix(device, "f16", _COLUMNS, [np.ones((outputs, _COLUMNS), np.float16)])
    product = DeviceProgram(lambda: [multiply(inputs, DeviceLinear(weights))], Scratch())

    def run() -> None:
        product()
        backend.wait_for(device)

    return rate(run, rows * outputs * _COLUMNS)
