"""Turns rows of a checkpoint into the arrays that the device holds."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.checkpoint.encodings.ggml import PackedGgml
from shardctl.shared.checkpoint.encodings.mlx_affine import Affine, AffineRows
from shardctl.shared.models.dtypes import Dtype
from shardctl.worker.weights.stacked import Weight

_BITS = {"q4": 4, "q8": 8}

# The formats that the kernels read.
DeviceFormat = Dtype | Affine | PackedGgml


def held_format(weight: Weight, dtype: str) -> DeviceFormat:
    """`q8` and `q4` become affine. With groups of 64, float16 scales and biases take the half bit that is budgeted."""
    match format := weight.format(dtype):
        case "q4" | "q8":
            group = next((size for size in (64, 32) if weight.columns % size == 0), None)
            return Affine(_BITS[format], group, "f16") if group else "f16"
        case str() | Affine() | PackedGgml():
            return format
    raise NotImplementedError(format.name)


def planes_of(weight: Weight, dtype: str, start: int, end: int) -> list[NDArray[Any]]:
    """Those rows, as `DeviceMatrix.planes` has them."""
    format = held_format(weight, dtype)
    if isinstance(format, PackedGgml):
        return list(weight.packed(start, end))
    if not isinstance(format, Affine):
        return [_narrowed(weight.floats(start, end, fitting=format), format)]
    if isinstance(weight.format(dtype), Affine):
        rows = AffineRows(*weight.packed(start, end))
    else:
        rows = quantise(weight.floats(start, end, fitting=format.scales), format)
    return [rows.words, _narrowed(rows.scales, format.scales), _narrowed(rows.biases, format.scales)]


def in_words(plane: NDArray[Any]) -> NDArray[np.uint32]:
    """Each row is filled up to a whole word."""
    octets = np.ascontiguousarray(plane).reshape(len(plane), -1).view(np.uint8)
    return np.pad(octets, ((0, 0), (0, -octets.shape[1] % 4))).view(np.uint32)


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


def _narrowed(values: NDArray[np.float32], dtype: Dtype) -> NDArray[Any]:
    if dtype == "f16":
        return values.astype(np.float16)
    if dtype != "bf16":
        return values
    bits = values.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)  # to the nearest, and ties to even
