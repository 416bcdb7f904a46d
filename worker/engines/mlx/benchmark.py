"""The device's speed at MLX's products of 16-bit floats."""

import mlx.core as mx

from shardctl.shared.protocol.speeds import Speeds
from shardctl.worker.engines.common.timing import rate
from shardctl.worker.engines.mlx.hardware import MlxDevice

_COLUMNS = 4096


def measure(device: MlxDevice) -> Speeds:
    """A processor is so slow at this that no cache helps it, and a small matrix tells as much as a large one."""
    outputs, rows = (2048, 4) if device.is_processor else (32768, 256)
    device.select()
    try:
        bandwidth = 2 * _multiply_adds_per_second(1, outputs)  # one row reads two bytes for each
        return Speeds(bandwidth, _multiply_adds_per_second(rows, outputs))
    finally:
        mx.synchronize()
        mx.clear_cache()


def _multiply_adds_per_second(rows: int, outputs: int) -> float:
    inputs, weights = (mx.contiguous(mx.ones((size, _COLUMNS), mx.float16)) for size in (rows, outputs))
    mx.eval(inputs, weights)
    return rate(lambda: mx.eval(inputs @ weights.T), rows * outputs * _COLUMNS)
