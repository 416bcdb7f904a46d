"""Matrices on the device: the bytes that the host prepares, and the runs that kernels read."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardctl.worker.engines.tinygrad.kernels.products.layouts import DeviceFormat, HostRows, Layout, Plane, layout_of
from shardctl.worker.engines.tinygrad.kernels.products.runs import Run
from shardctl.worker.engines.tinygrad.language import WORD, Array, Value
from shardctl.worker.engines.tinygrad.memory import WORD_BYTES, upload

ROWS_FOR_WHOLE_BYTES = 4  # so many fill whole bytes of every plane
_ALIGNED_WORDS = 4  # of a plane's start


@dataclass(frozen=True)
class MatrixShape:
    """A matrix of weights with a row for each output, less the weights themselves."""

    format: DeviceFormat
    rows: int
    columns: int

    @property
    def layout(self) -> Layout:
        return layout_of(self.format)

    @property
    def runs(self) -> int:
        """In a row."""
        return -(-self.columns // self.layout.run_columns)

    @property
    def plane_words(self) -> list[int]:
        bits = (self.rows * self.runs // plane.runs * plane.bits for plane in self.layout.planes)
        return [-(-each // (32 * _ALIGNED_WORDS)) * _ALIGNED_WORDS for each in bits]

    @property
    def bytes(self) -> int:
        return sum(self.plane_words) * WORD_BYTES

    def pack(self, rows: HostRows) -> list[NDArray[np.uint8]]:
        """What some of its rows add to each plane. All but the last come in multiples of `ROWS_FOR_WHOLE_BYTES`."""
        return list(map(_octets, self.layout.pack(rows), self.layout.planes))

    def join(self, stretches: Iterable[list[NDArray[np.uint8]]]) -> Iterator[NDArray[np.uint8]]:
        """Its bytes in pieces, from what `pack` gave for its rows. Later planes wait for the end of the first."""
        waiting: list[list[NDArray[np.uint8]]] = [[] for _ in self.layout.planes]
        missing = [words * WORD_BYTES for words in self.plane_words]
        for planes in stretches:
            for index, octets in enumerate(planes):
                waiting[index].append(octets)
                missing[index] -= octets.size
            yield waiting[0].pop()
        for pieces, padding in zip(waiting, missing, strict=True):
            yield from pieces
            yield np.zeros(padding, np.uint8)


@dataclass(frozen=True)
class DeviceMatrix(MatrixShape):
    """A matrix of weights on the device."""

    words: Array  # its planes, one after another

    def fetch(self, row: Value, run: Value) -> list[Value]:
        """The words that hold a run. Nothing is computed from them, so a kernel can go on while they arrive."""
        words = []
        for plane, start in zip(self.layout.planes, accumulate(self.plane_words, initial=0), strict=False):
            entry = self._entry(plane, row, run)
            if plane.bits < 32:
                words.append(self.words[start + entry // (32 // plane.bits)])
                continue
            size = plane.bits // 32
            for first in range(0, size, 4):
                words += self.words.load(start + first + entry * size, min(size, 4))
        return words

    def unpack(self, words: Iterator[Value], row: Value, run: Value) -> Run:
        """It takes as many words as `fetch` gave for that run."""
        entries = []
        for plane in self.layout.planes:
            if plane.bits < 32:
                shift = self._entry(plane, row, run) % (32 // plane.bits) * plane.bits
                entries.append(next(words) >> shift & (1 << plane.bits) - 1)
            else:
                entries += [next(words) for _ in range(plane.bits // 32)]
        return self.layout.unpack(entries)

    def _entry(self, plane: Plane, row: Value, run: Value) -> Value:
        return row * (self.runs // plane.runs) + run // plane.runs


@dataclass(frozen=True)
class DeviceLinear:
    """A matrix, with what is added to its products."""

    matrix: DeviceMatrix
    bias: Array | None = None
    low_rank: tuple[DeviceMatrix, DeviceMatrix] | None = None  # an adapter's `down` and `up`


def upload_matrix(device: str, format: DeviceFormat, columns: int, rows: HostRows) -> DeviceMatrix:
    """For a matrix that is in memory as a whole."""
    shape = MatrixShape(format, len(rows[0]), columns)
    octets = np.concatenate(list(shape.join([shape.pack(rows)])))
    return DeviceMatrix(format, shape.rows, columns, upload(device, WORD, octets.view(np.uint32)))


def _octets(entries: NDArray[Any], plane: Plane) -> NDArray[np.uint8]:
    octets = np.ascontiguousarray(entries).reshape(-1).view(np.uint8)
    if plane.bits >= 8:
        return octets
    bits = np.unpackbits(octets[:, None], axis=1, count=plane.bits, bitorder="little")
    return np.packbits(bits.reshape(-1), bitorder="little")
