"""How matrices and their inputs lie in memory.

A matrix is a run of panels of 16 rows, one for each lane. A float panel holds its columns one after another; a
quantised one holds a block for every 32 columns (simd/groups.py), or for each of MLX's groups (simd/affine.py).
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.checkpoint.encodings.base import Format, PackedEncoding
from shardctl.shared.checkpoint.encodings.mlx_affine import Affine, AffineRows
from shardctl.shared.models.dtypes import BYTES_PER_WEIGHT, Dtype
from shardctl.worker.engines.cpu.jobs import Pointer, allocate
from shardctl.worker.engines.cpu.simd.groups import BITS, GROUP, block_bytes, group_bytes
from shardctl.worker.engines.cpu.simd.intrinsics import LANES

_ELEMENTS: dict[Dtype, tuple[str, type[np.generic]]] = {
    "f32": ("float32", np.float32),
    "f16": ("float16", np.uint16),
    "bf16": ("bfloat16", np.uint16),
    "q8": ("q8", np.uint8),
    "q4": ("q4", np.uint8),
}


class PanelMatrix(NamedTuple):
    """A matrix of weights, as a run of panels."""

    data: Pointer
    panels: int
    panel_size: int  # in elements of `data`
    columns: int


class Rows(NamedTuple):
    """A buffer of activations, usually with a row for each token of a step."""

    data: Pointer
    stride: int  # from one row to the next, in elements of `data`

    def from_column(self, column: int) -> "Rows":
        return Rows(self.data + column, self.stride)


def panel_count(rows: int) -> int:
    return -(-rows // LANES)


def whole_vectors(size: int) -> int:
    return LANES * panel_count(size)


def whole_groups(size: int) -> int:
    """A matrix has zeros in the columns that this adds."""
    return -(-size // GROUP) * GROUP


def matrix_bytes(format: Format, rows: int, columns: int) -> int:
    if isinstance(format, PackedEncoding):
        return panel_count(rows) * columns // format.block_columns * block_bytes(_element(format)[0])
    return int(panel_count(rows) * LANES * whole_groups(columns) * BYTES_PER_WEIGHT[format])


def matrix_in(memory: NDArray[np.uint8], format: Format, rows: int, columns: int) -> PanelMatrix:
    """View the start of `memory` as a matrix."""
    element, storage = _element(format)
    data: NDArray[Any] = memory[: matrix_bytes(format, rows, columns)].view(storage)
    return PanelMatrix(
        data=Pointer(data, element),
        panels=panel_count(rows),
        panel_size=matrix_bytes(format, 1, columns) // data.itemsize,
        columns=whole_groups(columns),
    )


def float_rows(count: int, width: int) -> Rows:
    return Rows(Pointer(allocate(np.float32, count, width)), width)


def input_rows(element: str, count: int, width: int) -> Rows:
    """Room for the inputs of weights of that element type: float32, or groups of 8-bit levels if they are quantised."""
    levels = element.partition("/")[0]
    if levels not in BITS:
        return float_rows(count, width)
    stride = width // GROUP * group_bytes(levels)
    return Rows(Pointer(allocate(np.uint8, count, stride), levels), stride)


def packed_panels(rows: tuple[NDArray[Any], ...], encoding: PackedEncoding) -> NDArray[np.uint8]:
    """Rearrange the rows of a packed encoding into panels. No value changes."""
    match encoding:
        case Affine():
            return _affine_panels(AffineRows(*rows), encoding)
    raise NotImplementedError(encoding.name)


def _affine_panels(rows: AffineRows, format: Affine) -> NDArray[np.uint8]:
    padding = (0, -len(rows.words) % LANES), (0, 0)
    words = np.pad(rows.words, padding)
    scales = np.pad(rows.scales, padding)
    biases = np.pad(rows.biases, padding)
    if format.bits == 8:
        words ^= 0x8000_8000
    else:  # from the nibbles 0 1 2 3 4 5 6 7 to 0 4 1 5 2 6 3 7
        for mask, shift in ((0x0000_FF00, 8), (0x00F0_00F0, 4)):
            differing = (words ^ words >> shift) & mask
            words ^= differing | differing << shift
    panels = len(words) // LANES
    blocks = scales.shape[1]
    quads = words.reshape(panels, LANES, blocks, -1).transpose(0, 2, 3, 1)
    factors: NDArray[Any] = np.stack([scales, biases], axis=-1).reshape(panels, LANES, blocks, 2).transpose(0, 2, 3, 1)
    if format.scales == "f16":
        factors = factors.astype(np.float16)
    elif format.scales == "bf16":
        interleaved = np.arange(LANES).reshape(2, -1).T.ravel()  # 0 8 1 9 and so on, as `widen_bfloat16` expects
        factors = (factors.view(np.uint32) >> 16).astype(np.uint16)[..., interleaved]
    runs = [np.ascontiguousarray(run).reshape(panels, blocks, -1).view(np.uint8) for run in (quads, factors)]
    return np.concatenate(runs, axis=-1).ravel()


def _element(format: Format) -> tuple[str, type[np.generic]]:
    """The name by which kernels tell formats apart, and the NumPy type that holds one."""
    match format:
        case str():
            return _ELEMENTS[format]
        case Affine():
            return f"q{format.bits}/{format.group}/{_ELEMENTS[format.scales][0]}", np.uint8
    raise NotImplementedError(format.name)
