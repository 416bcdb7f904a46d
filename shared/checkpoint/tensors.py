"""A tensor in a file."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from shardctl.shared.checkpoint.repository import read_range


class TensorInfo(Struct, frozen=True):
    """Where a tensor lies in a checkpoint."""

    file: str
    dtype: str  # as the container spells it, such as BF16
    shape: tuple[int, ...]  # as stored, so in words or blocks if it is packed
    start: int  # a byte offset in the file
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start


@dataclass(frozen=True)
class StoredTensor:
    """A tensor whose bytes are on this machine: in the checkpoint's own file, or in the tensor cache."""

    name: str
    path: Path
    offset: int  # of its first byte in `path`
    info: TensorInfo

    def row_bytes(self, start: int = 0, end: int | None = None) -> NDArray[np.uint8]:
        """Those rows as they are stored. Rows run along the last axis, except that a vector has rows of one value."""
        shape = self.info.shape
        rows = math.prod(shape[:-1] or shape)
        row_size = self.info.size // rows
        end = rows if end is None else min(end, rows)
        content = read_range(self.path, self.offset + start * row_size, self.offset + end * row_size)
        return np.frombuffer(content, np.uint8).reshape(-1, row_size)
