"""Turns rows of a checkpoint into the arrays that the device holds."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.checkpoint.encodings.mlx_affine import Affine, AffineRows
from shardctl.shared.errors import ModelError
from shardctl.shared.models.spec import Dtype, ServedDtype
from shardctl.worker.weights.stacked import Format, Weight

_BITS = {"q4": 4, "q8": 8}
_LARGEST: dict[Dtype, float] = {"f16": 65504.0, "bf16": (2 - 2**-7) * 2.0**127}


def held_format(part: Weight, dtype: ServedDtype) -> Format:
    """`q8` and `q4` become affine. With groups of 64, float16 scales and biases take the half bit that is budgeted."""
    format = part.format(dtype)
    if isinstance(format, Affine) or format not in _BITS:
        return format
    group = next((size for size in (64, 32) if part.columns % size == 0), None)
    return Affine(_BITS[format], group, "f16") if group else "f16"


def planes_of(part: Weight, dtype: ServedDtype, start: int, end: int) -> list[NDArray[Any]]:
    """Those rows, as `Matrix.planes` has them."""
    format = held_format(part, dtype)
    if not isinstance(format, Affine):
        return [_narrowed(_fitting(part, part.floats(start, end), format), format)]
    if isinstance(part.format(dtype), Affine):
        rows = part.affine(start, end)
    else:
        rows = quantise(_fitting(part, part.floats(start, end), format.scales), format)
    return [rows.words, _narrowed(rows.scales, format.scales), _narrowed(rows.biases, format.scales)]


def quantise(values: NDArray[np.float32], format: Affine) -> AffineRows:
    """Levels run from a group's least value to its greatest, and are chosen after rounding the factors to float16."""
    top, groups = 2**format.bits - 1, values.reshape(len(values), -1, format.group)
    least, greatest = groups.min(axis=2), groups.max(axis=2)
    scales, biases = (x.astype(np.float16).astype(np.float32) for x in ((greatest - least) / top, least))
    steps = (groups - biases[..., None]) / np.where(scales, scales, 1)[..., None]
    octets = np.rint(steps).clip(0, top).astype(np.uint8).reshape(values.shape)
    if format.bits == 4:
        octets = octets[:, ::2] | octets[:, 1::2] << 4
    return AffineRows(octets.view(np.uint32), scales, biases)


def _narrowed(values: NDArray[np.float32], dtype: Dtype) -> NDArray[Any]:
    if dtype != "bf16":
        return values.astype(np.float16) if dtype == "f16" else values
    bits = values.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)  # to the nearest, and ties to even


def _fitting(part: Weight, values: NDArray[np.float32], dtype: Dtype) -> NDArray[np.float32]:
    largest = float(np.maximum(values.max(), -values.min()))
    if largest > _LARGEST.get(dtype, np.inf):
        raise ModelError(
            f"The tensor {part.name}, or one stacked with it, holds a value of size {largest:g}, too large for "
            f"{dtype}. Use --dtype f32."
        )
    return values
