"""Tensors stacked into the matrix or vector that an engine wants, read a few rows at a time."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.checkpoint.encodings.base import Encoding, Format, PackedEncoding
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


@dataclass(frozen=True)
class TensorSlice:
    """Some rows and columns of a tensor in a checkpoint."""

    tensor: str
    shape: tuple[int, ...]  # of the whole tensor, in weights, however it is packed
    rows: range  # counted through every axis but the last
    columns: range | None = None  # None stands for all

    @classmethod
    def whole(cls, tensor: str, shape: tuple[int, ...]) -> Self:
        return cls(tensor, shape, range(math.prod(shape[:-1] or shape)))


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
    ) -> None:
        first = slices[0]
        self.name = first.tensor  # for messages
        self.is_matrix = len(first.shape) > 1
        self._columns = range(1)  # a vector has rows of one value
        if self.is_matrix:
            self._columns = first.columns or range(first.shape[-1])
        self.rows = sum(len(each.rows) for each in slices)
        self.columns = len(self._columns)
        self._checkpoint = checkpoint
        self._slices = slices
        self._offset = offset  # added to every value
        self._scale = scale  # multiplies that sum
        self._keep_float32 = keep_float32 or not self.is_matrix
        self._encodings = {each.tensor: checkpoint.manifest.encoding_of(each.tensor, each.shape) for each in slices}
        self._stored_format = _common_format(self._encodings.values(), self._columns)

    @property
    def tensors(self) -> list[str]:
        """The names of all that must be fetched for it."""
        return [name for tensor, encoding in self._encodings.items() for name in encoding.tensor_names(tensor)]

    def format(self, dtype: str) -> Format:
        """How to hold it in a model of that dtype. In one that is served as stored, each weight keeps its own."""
        if self._keep_float32:
            return "f32"
        return dtype if is_dtype(dtype) else self._stored_format

    def floats(self, start: int, end: int, fitting: Dtype = "f32") -> NDArray[np.float32]:
        """Those rows, decoded: the fallback for every encoding. Raises if a value is too large for `fitting`."""
        runs = [encoding.decode(tensors, rows.start, rows.stop) for encoding, tensors, rows in self._runs(start, end)]
        values = runs[0] if len(runs) == 1 else np.concatenate(runs)
        values = np.ascontiguousarray(values[:, self._columns.start : self._columns.stop])
        if self._offset:
            values = values + np.float32(self._offset)
        if self._scale != 1:
            values = values * np.float32(self._scale)
        self.check_fits(values, fitting)
        return values if self.is_matrix else values.ravel()

    def packed(self, start: int, end: int) -> tuple[NDArray[Any], ...]:
        """Those rows of a weight whose format is a `PackedEncoding`, as that encoding's `read_packed` gives them."""
        target = self._stored_format
        runs = []
        for encoding, tensors, rows in self._runs(start, end):
            assert isinstance(encoding, PackedEncoding) and isinstance(target, PackedEncoding)
            runs.append(encoding.read_packed(tensors, rows.start, rows.stop, self._columns, target))
        return tuple(map(np.concatenate, zip(*runs, strict=True)))

    def check_fits(self, values: NDArray[np.float32], dtype: Dtype) -> None:
        largest = float(max(values.max(), -values.min()))
        if largest > _LARGEST[dtype]:
            raise ModelError(
                f"The tensor {self.name}, or one stacked with it, holds a value of size {largest:g}, too large for "
                f"{dtype}. Use --dtype f32."
            )

    def _runs(self, start: int, end: int) -> Iterator[tuple[Encoding, list[StoredTensor], range]]:
        """The rows that each slice adds to those of the stack."""
        first_row = 0
        for each in self._slices:
            if rows := each.rows[max(start - first_row, 0) : max(end - first_row, 0)]:
                encoding = self._encodings[each.tensor]
                yield encoding, [self._checkpoint[name] for name in encoding.tensor_names(each.tensor)], rows
            first_row += len(each.rows)


def _common_format(encodings: Iterable[Encoding], columns: range) -> Format:
    """One that holds those columns of all the tensors without loss. Float32 always does."""
    common, *others = dict.fromkeys(encoding.default_format for encoding in encodings)
    for other in others:
        if not (isinstance(common, PackedEncoding) and isinstance(other, PackedEncoding)):
            return "f32"
        common = common.joined_with(other) or "f32"
    if isinstance(common, PackedEncoding):
        return common.for_columns(columns) or "f32"
    return common
