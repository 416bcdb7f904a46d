"""A tensor in a file."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from shardctl.shared.checkpoint.repository import read_range

# The number in the name of a type is its bits, as in BF16 and F8_E4M3.
_TYPE_BITS = re.compile(r"[A-Z]+(\d{1,2})(?:_\w+)?")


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

    @property
    def size_matches_shape(self) -> bool:
        """A type whose name does not give its bits may have any size."""
        if self.size < 0 or any(length < 0 for length in self.shape):
            return False
        bits = _TYPE_BITS.fullmatch(self.dtype)
        return bits is None or 8 * self.size == int(bits[1]) * math.prod(self.shape)


def find_overlap(tensors: Mapping[str, TensorInfo]) -> tuple[str, str] | None:
    """Return the names of two tensors that share some bytes, if there are any."""
    in_order = sorted((info.file, info.start, name) for name, info in tensors.items() if info.size)
    for (file, _, name), (next_file, next_start, next_name) in pairwise(in_order):
        if file == next_file and next_start < tensors[name].end:
            return name, next_name
    return None


@dataclass(frozen=True)
class StoredTensor:
    """A tensor whose bytes are on this machine: in the checkpoint's own file, or in the tensor cache."""

    name: str
    path: Path
    offset: int  # of its first byte in `path`
    info: TensorInfo

    @property
    def rows(self) -> int:
        """Rows run along the last axis, except that a vector has rows of one value."""
        return math.prod(self.info.shape[:-1] or self.info.shape)

    def row_bytes(self, start: int = 0, end: int | None = None, within: range | None = None) -> NDArray[np.uint8]:
        """Those rows as they are stored, or only the bytes `within` each."""
        row_size = self.info.size // self.rows
        end = self.rows if end is None else min(end, self.rows)
        first, last = self.offset + start * row_size, self.offset + end * row_size
        if within is None or len(within) == row_size:
            return np.frombuffer(read_range(self.path, first, last), np.uint8).reshape(-1, row_size)
        read_range(self.path, last - 1, last)  # names a file that is gone or cut off
        mapped = np.memmap(self.path, np.uint8, "r", first, (end - start, row_size))
        return np.array(mapped[:, within.start : within.stop])
