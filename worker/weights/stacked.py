"""Tensors stacked into the matrix or vector that an engine wants, read a few rows at a time."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.checkpoint.encodings.base import Encoding, Format, PackedEncoding
from shardctl.shared.checkpoint.tensor_finder import TensorSlice
from shardctl.shared.checkpoint.tensors import StoredTensor
from shardctl.shared.errors import ModelError
from shardctl.shared.models.dtypes import Dtype, is_dtype
from shardctl.worker.weights.checkpoint import Checkpoint

LARGEST_FLOAT16 = 65504.0
# The scales of q8 and q4 are float16.
_LARGEST: dict[Dtype, float] = {
    "f32": math.inf,
    "bf16": (2 - 2**-7) * 2.0**127,
    "f16": LARGEST_FLOAT16,
    "q8": LARGEST_FLOAT16,
    "q4": LARGEST_FLOAT16,
}


class Weight:
    """A matrix or a vector of a shard: slices of tensors, stacked row after row.

    Its tensors are checked against the manifest when it is made, and must be fetched before it is read.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        slices: Sequence[TensorSlice],
        *,
        offset: float = 0.0,
        scale: float = 1.0,
        keep_float32: bool = False,
        copies: int = 1,
    ) -> None:
        first = slices[0]
        self.name = first.tensor  # for messages
        self.is_matrix = len(first.shape) > 1
        self._first_rows = [0, *accumulate(each.size[0] for each in slices)]  # of each slice, and then the end
        self.rows = self._first_rows[-1]
        self.columns = first.size[1]
        self.copies = copies  # how many matrices of the same shape it stacks, such as one for each expert
        self._checkpoint = checkpoint
        self._slices = slices
        self._offset = offset  # added to every value
        self._scale = scale  # multiplies that sum
        self._keep_float32 = keep_float32 or not self.is_matrix
        shapes = {each.tensor: each.shape for each in slices}
        self._encodings = {name: checkpoint.manifest.encoding_of(name, shape) for name, shape in shapes.items()}
        # What an engine holds it as, if it has no kernels for its format.
        self.widened_format = _common_dtype(self._encodings.values())
        # The blocks of a transposed tensor run the other way.
        packed = None if first.transposed else _common_packing(self._encodings.values(), first.stored_columns)
        self._stored_format = packed or self.widened_format

    @property
    def tensors(self) -> list[str]:
        """The names of all that must be fetched for it."""
        return [name for tensor, encoding in self._encodings.items() for name in encoding.tensor_names(tensor)]

    def select(self, runs: Iterable[range]) -> "Weight":
        """Those runs of its rows, as a weight of their own. Its format follows from their tensors alone."""
        slices = [part for run in runs for part in self._parts(run.start, run.stop)]
        return Weight(self._checkpoint, slices, offset=self._offset, scale=self._scale, keep_float32=self._keep_float32)

    def format(self, dtype: str) -> Format:
        """How to hold it in a model of that dtype. In one that is served as stored, each weight keeps its own."""
        if self._keep_float32:
            return "f32"
        return dtype if is_dtype(dtype) else self._stored_format

    def split(self, dtype: str) -> list["Weight"]:
        """Runs of its rows, in order, such that each can stay in the format of its own tensors.

        If it stacks several `copies`, such as experts, then each run has the same rows of every one.
        """
        if self._keep_float32 or is_dtype(dtype) or isinstance(self._stored_format, PackedEncoding):
            return [self]
        period = len(self._slices) // self.copies
        formats = [self._encodings[each.tensor].default_format for each in self._slices[:period]]
        runs = [list(run) for _, run in groupby(range(period), key=formats.__getitem__)]
        if len(runs) == 1:
            return [self]
        copies = [self._slices[first : first + period] for first in range(0, len(self._slices), period)]
        return [
            Weight(self._checkpoint, [copy[place] for copy in copies for place in run], copies=self.copies)
            for run in runs
        ]

    def floats(self, start: int, end: int, fitting: Dtype = "f32") -> NDArray[np.float32]:
        """Those rows, decoded: the fallback for every encoding. Raises if a value is too large for `fitting`."""
        runs = self._matrix_runs(start, end) if self.is_matrix else self._vector_runs(start, end)
        values = np.ascontiguousarray(runs[0] if len(runs) == 1 else np.concatenate(runs))
        if self._offset:
            values = values + np.float32(self._offset)
        if self._scale != 1:
            values = values * np.float32(self._scale)
        self.check_fits(values, fitting)
        return values

    def packed(self, start: int, end: int) -> tuple[NDArray[Any], ...]:
        """Those rows of a weight whose format is a `PackedEncoding`, as that encoding's `read_packed` gives them."""
        target = self._stored_format
        runs = []
        for part in self._parts(start, end):
            encoding = self._encodings[part.tensor]
            assert isinstance(encoding, PackedEncoding) and isinstance(target, PackedEncoding)
            rows = part.rows
            arrays = encoding.read_packed(self._stored(part.tensor), rows[0], rows[-1] + 1, part.stored_columns, target)
            runs.append([array[:: rows.step] for array in arrays])
        return tuple(map(np.concatenate, zip(*runs, strict=True)))

    def check_fits(self, values: NDArray[np.float32], dtype: Dtype) -> None:
        largest = float(max(values.max(), -values.min()))
        if largest > _LARGEST[dtype]:
            raise ModelError(
                f"The tensor {self.name}, or one stacked with it, holds a value of size {largest:g}, too large for "
                f"{dtype}. Use --dtype f32."
            )

    def _matrix_runs(self, start: int, end: int) -> list[NDArray[np.float32]]:
        runs = []
        for part in self._parts(start, end):
            rows, columns = part.rows, part.stored_columns
            covered = range(columns[0], columns[-1] + 1)
            encoding = self._encodings[part.tensor]
            values = encoding.decode_columns(self._stored(part.tensor), rows[0], rows[-1] + 1, covered)
            values = values[:: rows.step, :: columns.step]
            runs.append(values.T if part.transposed else values)
        return runs

    def _vector_runs(self, start: int, end: int) -> list[NDArray[np.float32]]:
        """A vector's tensors are small and may have any shape, so each is decoded whole."""
        decoded = {}
        for name, encoding in self._encodings.items():
            tensors = self._stored(name)
            decoded[name] = encoding.decode(tensors, 0, tensors[0].rows).ravel()
        return [decoded[part.tensor][part.rows] for part in self._parts(start, end)]

    def _parts(self, start: int, end: int) -> Iterator[TensorSlice]:
        """What each slice adds to those rows of the stack."""
        covering = slice(bisect_right(self._first_rows, start) - 1, bisect_left(self._first_rows, end))
        for each, first_row in zip(self._slices[covering], self._first_rows[covering], strict=False):
            wanted = slice(max(start - first_row, 0), end - first_row)
            if each.transposed and (columns := each.stored_columns[wanted]):
                yield replace(each, columns=columns)
            elif not each.transposed and (rows := each.rows[wanted]):
                yield replace(each, rows=rows)

    def _stored(self, tensor: str) -> list[StoredTensor]:
        return [self._checkpoint[name] for name in self._encodings[tensor].tensor_names(tensor)]


def _common_packing(encodings: Iterable[Encoding], columns: range) -> PackedEncoding | None:
    """One that holds those columns of all the tensors without loss, if there is any."""
    common: Format | None
    common, *others = dict.fromkeys(encoding.default_format for encoding in encodings)
    for other in others:
        if not (isinstance(common, PackedEncoding) and isinstance(other, PackedEncoding)):
            return None
        common = common.joined_with(other)
    return common.for_columns(columns) if isinstance(common, PackedEncoding) else None


def _common_dtype(encodings: Iterable[Encoding]) -> Dtype:
    """One that does none of the tensors harm. Float32 never does."""
    formats = (encoding.default_format for encoding in encodings)
    dtypes = {format.widened_format if isinstance(format, PackedEncoding) else format for format in formats}
    if len(dtypes) > 1:
        dtypes.discard("q8")  # every float is as fine
    return dtypes.pop() if len(dtypes) == 1 else "f32"
