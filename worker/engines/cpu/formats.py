"""How matrices and their inputs lie in memory.

A matrix is a run of panels of 16 rows, one for each lane. A float panel holds its columns one after another; a
quantised one holds a block for every 32 columns (see simd/groups.py).
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.model import BYTES_PER_WEIGHT, Dtype
from shardctl.worker.engines.cpu.jobs import Pointer, allocate
from shardctl.worker.engines.cpu.simd.groups import BITS, GROUP, group_bytes
from shardctl.worker.engines.cpu.simd.words import LANES

LARGEST_FLOAT16 = 65504.0

_ELEMENTS: dict[Dtype, tuple[str, type[np.generic]]] = {
    "f32": ("float32", np.float32),
    "f16": ("float16", np.uint16),
    "bf16": ("bfloat16", np.uint16),
    "q8": ("q8", np.uint8),
    "q4": ("q4", np.uint8),
}


class Matrix(NamedTuple):
    data: Pointer
    panels: int
    panel_size: int  # in elements of `data`
    columns: int


class Rows(NamedTuple):
    """A row for each token of a step."""

    data: Pointer
    stride: int


def panel_count(rows: int) -> int:
    return -(-rows // LANES)


def matrix_bytes(dtype: Dtype, rows: int, columns: int) -> int:
    return int(panel_count(rows) * LANES * columns * BYTES_PER_WEIGHT[dtype])


def matrix_in(memory: NDArray[np.uint8], dtype: Dtype, rows: int, columns: int) -> Matrix:
    element, storage = _ELEMENTS[dtype]
    data: NDArray[Any] = memory[: matrix_bytes(dtype, rows, columns)].view(storage)
    return Matrix(Pointer(data, element), panel_count(rows), data.size // panel_count(rows), columns)


def float_rows(count: int, width: int) -> Rows:
    return Rows(Pointer(allocate(np.float32, count, width)), width)


def input_rows(dtype: Dtype, count: int, width: int) -> Rows:
    """Room for the inputs of a matrix: float32 for float weights, and groups of 8-bit levels for quantised ones."""
    if dtype not in BITS:
        return float_rows(count, width)
    stride = width // GROUP * group_bytes(dtype)
    return Rows(Pointer(allocate(np.uint8, count, stride), dtype), stride)
