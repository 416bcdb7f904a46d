"""Arrays on the device as the host sees them: making them, and copying to and from them."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from tinygrad import Device, UOp
from tinygrad.device import Buffer
from tinygrad.dtype import DType

from shardctl.shared.errors import ModelError
from shardctl.worker.engines.tinygrad.language import FLOAT, WORD, Array

WORD_BYTES = 4
_MOST_WORDS = 2**31 - 1  # kernels index in 32 bits
_ALIGNED_WORDS = 4  # as many as one access loads
_PACKET_WORDS = 1 << 15  # room for a step of 2,048 rows; only what is set is copied


def allocate(device: str, dtype: DType, *shape: int, count: Array | None = None) -> Array:
    """An array that lasts. It holds anything at first."""
    array = temporary(device, dtype, *shape, count=count)
    array.buffer.buffer.ensure_allocated()
    return array


def temporary(device: str, dtype: DType, *shape: int, count: Array | None = None) -> Array:
    """An array for the kernels of one program to pass values in. Its memory is another's once they have read it."""
    words = math.prod(shape)
    if words > _MOST_WORDS:
        raise ModelError(f"The tinygrad engine cannot address an array of {words * WORD_BYTES / 1e9:.1f} GB.")
    return Array(UOp.new_buffer(Device.canonicalize(device), max(words, 1), WORD), dtype, shape, count=count)


def result_for(x: Array, *shape: int, dtype: DType = FLOAT) -> Array:
    """A temporary array with a row for each of those of `x`, by default of the same shape."""
    return temporary(x.device, dtype, x.shape[0], *(shape or x.shape[1:]), count=x.count)


def upload(device: str, dtype: DType, values: NDArray[Any]) -> Array:
    array = allocate(device, dtype, *values.shape)
    write(array, values)
    return array


def write(array: Array, values: ArrayLike, row: int = 0) -> None:
    """Set rows from that one on, after the kernels that have been launched. See `has_views` for a later row."""
    content = np.require(values, array.dtype.fmt, ("C", "W")).reshape(-1).view(np.uint32)
    target = _part(array, row * math.prod(array.shape[1:]), len(content))
    if target.size > len(content):
        content = np.pad(content, (0, target.size - len(content)))
    target.allocator._copyin(target._buf, content.view(np.uint8).data)


def write_some(array: Array, values: NDArray[Any]) -> None:
    """Set its first rows, and perhaps clear some more. For a number of rows that differs from step to step.

    tinygrad pins and keeps a buffer of the host's for each size of copy, so it copies a power of two of rows.
    """
    rows = min(1 << (len(values) - 1).bit_length(), array.shape[0])
    padded = np.zeros((rows, *array.shape[1:]), array.dtype.fmt)
    padded[: len(values)] = values
    write(array, padded)


def read(array: Array, rows: int | None = None) -> NDArray[Any]:
    """Its first rows, once the kernels that have been launched are done."""
    shape = (array.shape[0] if rows is None else rows, *array.shape[1:])
    source = _part(array, 0, math.prod(shape))
    content = np.empty(source.size, array.dtype.fmt)
    source.allocator._copyout(content.view(np.uint8).data, source._buf)
    return content[: math.prod(shape)].reshape(shape)


def has_views(device: str) -> bool:
    """Whether a part of a buffer can be copied by itself. If not, `write` sets all, from row 0 on."""
    return not device.startswith(("CL", "WEBGPU"))


def _part(array: Array, start: int, words: int) -> Buffer:
    assert isinstance(array.offset, int)
    buffer = array.buffer.buffer.ensure_allocated()
    if not has_views(array.device) or words == buffer.size:
        return buffer
    return buffer.view(words, WORD, (array.offset + start) * WORD_BYTES).ensure_allocated()


class Packet:
    """Small arrays that lie in one buffer, so that one copy takes them all to the device."""

    def __init__(self, device: str) -> None:
        self.device = device
        self._whole = allocate(device, WORD, _PACKET_WORDS)
        self._words = np.zeros(_PACKET_WORDS, np.uint32)
        self._used = 0
        self._filled = 0  # the end of the last word that has been set since it was sent

    def reserve(self, dtype: DType, *shape: int, count: Array | None = None) -> Array:
        start = -(-self._used // _ALIGNED_WORDS) * _ALIGNED_WORDS
        self._used = start + math.prod(shape)
        assert self._used <= _PACKET_WORDS
        return replace(self._whole, dtype=dtype, shape=shape, offset=start, count=count)

    def set(self, array: Array, values: ArrayLike) -> None:
        """The first rows of an array that it has reserved."""
        assert isinstance(array.offset, int)
        content = np.asarray(values, array.dtype.fmt).reshape(-1)
        self._words[array.offset : array.offset + array.size][: len(content)] = content.view(np.uint32)
        self._filled = max(self._filled, array.offset + len(content))

    def send(self) -> None:
        """As far as it has been set."""
        write(self._whole, self._words[: self._filled])
        self._filled = 0
