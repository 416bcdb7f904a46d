"""Rearranges the rows of packed encodings into panels. No weight changes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.checkpoint.encodings.base import PackedEncoding
from shardctl.shared.checkpoint.encodings.ggml import PackedGgml
from shardctl.shared.checkpoint.encodings.ggml_blocks import BlockFields
from shardctl.shared.checkpoint.encodings.mlx_affine import Affine, AffineRows
from shardctl.worker.engines.cpu.formats import block_layout
from shardctl.worker.engines.cpu.simd.intrinsics import LANES
from shardctl.worker.engines.cpu.simd.layouts import GROUP, BlockLayout, bit_fields

_EVERY_BYTE = 0x0101_0101


def packed_panels(rows: tuple[NDArray[Any], ...], encoding: PackedEncoding) -> NDArray[np.uint8]:
    """`rows` are what the encoding's `read_packed` gives."""
    layout = block_layout(encoding)
    match encoding:
        case Affine():
            parts = _affine_parts(AffineRows(*rows), layout)
        case PackedGgml():
            parts = _ggml_parts(encoding.fields(*rows), layout)
        case _:
            raise NotImplementedError(encoding.name)
    return np.concatenate(parts, axis=-1).ravel()


def _affine_parts(rows: AffineRows, layout: BlockLayout) -> list[NDArray[np.uint8]]:
    levels = rows.levels(layout.levels.bits).reshape(*rows.scales.shape, -1)
    factors: NDArray[Any] = np.stack([rows.scales, rows.biases], axis=-1)
    if layout.factors == "float16":
        factors = factors.astype(np.float16)
    elif layout.factors == "bfloat16":
        factors = (factors.view(np.uint32) >> 16).astype(np.uint16)
        interleaved = np.arange(LANES).reshape(2, -1).T.ravel()  # 0 8 1 9 and so on, as `widen_bfloat16` expects
        return [_quads(levels, layout), _across_rows(factors, interleaved)]
    return [_quads(levels, layout), _across_rows(factors)]


def _ggml_parts(fields: BlockFields, layout: BlockLayout) -> list[NDArray[np.uint8]]:
    parts = [_quads(fields.levels, layout)]
    if fields.sub_scales is not None:
        sub_factors = np.stack([each for each in (fields.sub_scales, fields.sub_mins) if each is not None], axis=-1)
        bits = np.unpackbits(sub_factors.view(np.uint8)[..., None], axis=-1, count=layout.sub_bits, bitorder="little")
        parts.append(_across_rows(np.packbits(bits.reshape(*bits.shape[:2], -1), axis=-1, bitorder="little")))
    # ggml's exponents are 1 above float32's. The two lowest, which give subnormal scales, become a scale of 0.
    parts.append(_across_rows(np.maximum(fields.scales, 1) - 1 if layout.factors == "exponent" else fields.scales))
    if fields.min_scales is not None:
        parts.append(_across_rows(-fields.min_scales))
    return parts


def _quads(levels: NDArray[np.uint8], layout: BlockLayout) -> NDArray[np.uint8]:
    """`levels` has a byte for each weight, by row and block."""
    bits = layout.levels.bits
    fours = np.ascontiguousarray(levels).view(np.uint32).reshape(*levels.shape[:2], layout.groups, GROUP // 4)
    stored = np.zeros((*fours.shape[:3], bits), np.uint32)
    for place, fields in enumerate(bit_fields(bits)):
        for field in fields:
            stored[..., field.quad] |= (fours[..., place] & field.mask * _EVERY_BYTE) << field.shift
    if bits == 8:
        stored ^= 0x8000_8000
    return _across_rows(stored.reshape(*levels.shape[:2], -1))


def _across_rows(values: NDArray[Any], row_order: NDArray[Any] | slice = slice(None)) -> NDArray[np.uint8]:
    """From values by row and block, to bytes by panel and block: the first value of 16 rows, then the second."""
    padded = np.pad(values, ((0, -len(values) % LANES), (0, 0), (0, 0)))
    panels = padded.reshape(-1, LANES, *values.shape[1:]).transpose(0, 2, 3, 1)[..., row_order]
    return np.ascontiguousarray(panels).reshape(*panels.shape[:2], -1).view(np.uint8)
