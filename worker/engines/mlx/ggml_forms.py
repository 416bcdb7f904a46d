"""Turns the blocks of ggml's types into the nearest of MLX's forms, which all have groups of 32 columns."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.checkpoint.encodings.ggml import PackedGgml
from shardctl.shared.checkpoint.encodings.ggml_blocks import BlockFields, float_scales

GROUP = 32
# The bits of a level in MLX's affine form. MXFP4 has a mode of its own.
AFFINE_BITS = {"Q4_0": 4, "Q4_K": 4, "Q5_0": 5, "Q5_K": 5, "IQ4_NL": 6, "IQ4_XS": 6, "Q6_K": 6, "Q8_0": 8}
# 64 even steps for IQ4's 16 uneven values, which lie 11 to 24 apart. None is then off by more than 2.
_IQ4_LOWEST = -127
_IQ4_STEP = 4


class _Groups(NamedTuple):
    """Some rows as `level * scale + bias`, with a scale and a bias for each row and group."""

    levels: NDArray[np.uint8]
    scales: NDArray[np.float32]
    biases: NDArray[np.float32]


def to_mxfp4(encoding: PackedGgml, rows: NDArray[np.uint8]) -> tuple[NDArray[np.uint32], NDArray[np.uint8]]:
    """The words and the exponents of some rows of blocks."""
    fields = encoding.fields(rows)
    return _words(fields.levels, 4), fields.scales[..., 0].copy()  # of a view, MLX would keep the whole blocks


def to_affine(
    encoding: PackedGgml, rows: NDArray[np.uint8]
) -> tuple[NDArray[np.uint32], NDArray[np.float32], NDArray[np.float32]]:
    """The words, the scales and the biases of some rows of blocks."""
    fields = encoding.fields(rows)
    values = encoding.block_type.values
    match encoding.name:
        case "Q6_K":
            groups = _joined_in_pairs(fields, values)
        case "IQ4_NL" | "IQ4_XS":
            groups = _evened_out(fields, values)
        case _:
            groups = _as_they_are(fields, values)
    return _words(groups.levels, AFFINE_BITS[encoding.name]), groups.scales, groups.biases


def _as_they_are(fields: BlockFields, values: tuple[int, ...]) -> _Groups:
    scales = _products(fields.scales, fields.sub_scales)
    biases = scales * values[0] if fields.min_scales is None else -_products(fields.min_scales, fields.sub_mins)
    return _Groups(fields.levels, scales, biases)


def _evened_out(fields: BlockFields, values: tuple[int, ...]) -> _Groups:
    nearest = np.rint((np.array(values) - _IQ4_LOWEST) / _IQ4_STEP).astype(np.uint8)
    scales = _products(fields.scales, fields.sub_scales)
    return _Groups(nearest[fields.levels], scales * _IQ4_STEP, scales * _IQ4_LOWEST)


def _joined_in_pairs(fields: BlockFields, values: tuple[int, ...]) -> _Groups:
    """Q6_K has a scale for every 16 columns. Of two neighbours, the one with the finer steps takes the other's."""
    lowest, highest = values[0], values[-1]
    pairs = _products(fields.scales, fields.sub_scales).reshape(len(fields.levels), -1, 2, 1)
    first, second = pairs[:, :, :1], pairs[:, :, 1:]
    scales = np.where(np.abs(first) >= np.abs(second), first, second)
    ratios = np.divide(pairs, scales, out=np.zeros_like(pairs), where=scales != 0)
    signed = fields.levels.reshape(*pairs.shape[:3], -1) + np.float32(lowest)
    levels = np.rint(signed * ratios).clip(lowest, highest) - lowest
    return _Groups(levels.astype(np.uint8), scales[..., 0, 0], scales[..., 0, 0] * lowest)


def _products(scales: NDArray[Any], sub_scales: NDArray[np.int8] | None) -> NDArray[np.float32]:
    """By row and group."""
    products = float_scales(scales) if sub_scales is None else float_scales(scales) * sub_scales
    return products.reshape(len(scales), -1)


def _words(levels: NDArray[np.uint8], bits: int) -> NDArray[np.uint32]:
    """Each row's levels one after another, lowest bits first. Eight at a time close up: by twos, fours and eights."""
    rows = len(levels)
    eights = np.ascontiguousarray(levels).reshape(rows, -1).view("<u8")
    for run, lower in ((1, 0x00FF00FF00FF00FF), (2, 0x0000FFFF0000FFFF), (4, 0x00000000FFFFFFFF)):
        mask = np.uint64(lower)
        eights = eights & mask | (eights & ~mask) >> np.uint64(run * (8 - bits))
    octets = eights.view(np.uint8).reshape(rows, -1, 8)[..., :bits]
    return np.ascontiguousarray(octets).reshape(rows, -1).view(np.uint32)
