"""How matrices and their inputs lie in memory.

A matrix is a run of panels of 16 rows, one for each lane. A float panel holds its columns one after another; a
quantised one holds a block for every 32 or more columns (simd/layouts.py).
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.checkpoint.encodings.base import Format, PackedEncoding
from shardctl.shared.checkpoint.encodings.ggml import PackedGgml
from shardctl.shared.checkpoint.encodings.mlx_affine import Affine
from shardctl.shared.models.dtypes import BYTES_PER_WEIGHT, Dtype
from shardctl.worker.engines.cpu.jobs import Pointer, allocate
from shardctl.worker.engines.cpu.simd.groups import group_bytes
from shardctl.worker.engines.cpu.simd.intrinsics import LANES
from shardctl.worker.engines.cpu.simd.layouts import GGML_LAYOUTS, GROUP, BlockLayout, is_quantised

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
        layout = block_layout(format)
        return panel_count(rows) * columns // layout.columns * layout.size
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


def input_kind(element: str) -> str:
    """The same for the types of weights that can share their inputs."""
    return BlockLayout.of(element).levels.inputs if is_quantised(element) else element


def input_rows(element: str, count: int, width: int) -> Rows:
    """Room for the inputs of weights of that element type: float32, or groups of 8-bit levels if they are quantised."""
    if not is_quantised(element):
        return float_rows(count, width)
    kind = input_kind(element)
    stride = width // GROUP * group_bytes(kind)
    return Rows(Pointer(allocate(np.uint8, count, stride), kind), stride)


def block_layout(encoding: PackedEncoding) -> BlockLayout:
    match encoding:
        case Affine():
            return BlockLayout(f"q{encoding.bits}", encoding.group, _ELEMENTS[encoding.scales][0], has_biases=True)
        case PackedGgml():
            return GGML_LAYOUTS[encoding.name]._replace(columns=encoding.piece_columns)
    raise NotImplementedError(encoding.name)


def _element(format: Format) -> tuple[str, type[np.generic]]:
    """The name by which kernels tell formats apart, and the NumPy type that holds one."""
    return _ELEMENTS[format] if isinstance(format, str) else (block_layout(format).element, np.uint8)
