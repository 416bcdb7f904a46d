"""Turns the weights of a checkpoint into the bytes that the device holds."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.checkpoint.encodings.ggml import PackedGgml
from shardctl.shared.checkpoint.encodings.mlx_affine import Affine, AffineRows
from shardctl.worker.engines.tinygrad.kernels.products.layouts import DeviceFormat, HostRows
from shardctl.worker.engines.tinygrad.kernels.products.matrix import ROWS_FOR_WHOLE_BYTES, MatrixShape
from shardctl.worker.engines.tinygrad.memory import WORD_BYTES
from shardctl.worker.weights.stacked import Weight

# Goes up with any change to the bytes that `convert` gives, or to the order of a group's weights.
FORMAT_VERSION = 1

_BITS = {"q4": 4, "q8": 8}
_WEIGHTS_AT_ONCE = 1 << 20  # for each thread
_THREADS = 8


def held_format(weight: Weight, dtype: str) -> DeviceFormat:
    """`q8` and `q4` become affine. With groups of 64, float16 scales and biases take the half bit that is budgeted."""
    match format := weight.format(dtype):
        case "q4" | "q8":
            group = next((size for size in (64, 32) if weight.columns % size == 0), None)
            return Affine(_BITS[format], group, "f16") if group else "f16"
        case str() | Affine() | PackedGgml():
            return format
    raise NotImplementedError(format.name)


def converted_bytes(weight: Weight, dtype: str) -> int:
    return _shape(weight, dtype).bytes if weight.is_matrix else weight.rows * WORD_BYTES


def convert(weight: Weight, dtype: str) -> Iterator[NDArray[np.uint8]]:
    """In pieces, from a few rows at a time."""
    if not weight.is_matrix:
        return iter([weight.floats(0, weight.rows).view(np.uint8)])
    return _shape(weight, dtype).join(_packed_stretches(weight, dtype))


def quantise(values: NDArray[np.float32], format: Affine) -> AffineRows:
    """Levels run from a group's least value to its greatest, and are chosen after rounding the factors to float16."""
    top = 2**format.bits - 1
    groups = values.reshape(len(values), -1, format.group)
    least, greatest = groups.min(axis=2), groups.max(axis=2)
    scales, biases = (x.astype(np.float16).astype(np.float32) for x in ((greatest - least) / top, least))
    steps = (groups - biases[..., None]) / np.where(scales, scales, 1)[..., None]
    octets = np.rint(steps).clip(0, top).astype(np.uint8).reshape(values.shape)
    if format.bits == 4:
        octets = octets[:, ::2] | octets[:, 1::2] << 4
    return AffineRows(octets.view(np.uint32), scales, biases)


def _shape(weight: Weight, dtype: str) -> MatrixShape:
    return MatrixShape(held_format(weight, dtype), weight.rows, weight.columns)


def _packed_stretches(weight: Weight, dtype: str) -> Iterator[list[NDArray[np.uint8]]]:
    """Several are worked on at once, since NumPy lets other threads run."""
    step = ROWS_FOR_WHOLE_BYTES * (1 + _WEIGHTS_AT_ONCE // (ROWS_FOR_WHOLE_BYTES * weight.columns))
    starts = range(0, weight.rows, step)

    def pack(start: int) -> list[NDArray[np.uint8]]:
        return _shape(weight, dtype).pack(_rows(weight, dtype, start, min(start + step, weight.rows)))

    with ThreadPoolExecutor(_THREADS) as pool:
        for first in range(0, len(starts), _THREADS):
            yield from pool.map(pack, starts[first : first + _THREADS])


def _rows(weight: Weight, dtype: str, start: int, end: int) -> HostRows:
    format = held_format(weight, dtype)
    if isinstance(format, str):
        return [weight.floats(start, end, fitting=format)]
    if isinstance(format, Affine) and not isinstance(weight.format(dtype), Affine):
        return quantise(weight.floats(start, end, fitting=format.scales), format)
    return weight.packed(start, end)
