"""Tensors stacked into the matrix or vector that an engine wants, read a few rows at a time."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.checkpoint.encodings.mlx_affine import Affine, AffineRows
from shardctl.shared.checkpoint.safetensors import FLOAT_DTYPES
from shardctl.shared.errors import ModelError
from shardctl.shared.models.spec import Dtype, ServedDtype
from shardctl.worker.weights.checkpoint import Checkpoint

Format = Dtype | Affine

_GROUPS = (32, 64, 128)


@dataclass(frozen=True)
class TensorSlice:
    """Some rows and columns of a tensor, whose `shape` is what the config calls for, however it is packed."""

    tensor: str
    shape: tuple[int, ...]
    rows: range
    columns: range | None = None

    @classmethod
    def whole(cls, tensor: str, *shape: int) -> "TensorSlice":
        return cls(tensor, shape, range(math.prod(shape[:-1]) if len(shape) > 1 else shape[0]))

    def cut(self, rows: range | None = None, columns: range | None = None) -> "TensorSlice":
        return TensorSlice(self.tensor, self.shape, self.rows[rows.start : rows.stop] if rows else self.rows, columns)


class Weight:
    """Checks its tensors against the manifest when it is made. They must be fetched before it is read.

    `offset` is added to every value. With `keep_float32`, it is held in float32 whatever the model's dtype.
    """

    def __init__(
        self, checkpoint: Checkpoint, pieces: Sequence[TensorSlice], offset: float = 0.0, keep_float32: bool = False
    ) -> None:
        self.name = pieces[0].tensor
        self.rows = sum(len(piece.rows) for piece in pieces)
        self._columns = pieces[0].columns or range(pieces[0].shape[-1] if len(pieces[0].shape) > 1 else 0)
        self.columns = len(self._columns)
        """0 for a vector."""
        self._checkpoint = checkpoint
        self._pieces = pieces
        self._offset = offset
        self._keep_float32 = keep_float32 or not self.columns
        self._formats = {piece.tensor: stored_format(checkpoint, piece.tensor, piece.shape) for piece in pieces}
        self._stored = _holding_all(self._formats.values())
        if isinstance(self._stored, Affine):  # a slice may begin or end inside a group
            self._stored = self._stored._replace(group=math.gcd(self._stored.group, self._columns.start, self.columns))

    @property
    def tensors(self) -> list[str]:
        return [
            tensor
            for name, format in self._formats.items()
            for tensor in (affine_names(name) if isinstance(format, Affine) else [name])
        ]

    def format(self, dtype: ServedDtype) -> Format:
        """How to hold it in a model of that dtype. MLX checkpoints mix formats, and each part keeps its own."""
        if self._keep_float32:
            return "f32"
        return self._stored if dtype == "mlx4" or dtype == "mlx8" else dtype

    def floats(self, start: int, end: int) -> NDArray[np.float32]:
        runs = []
        for name, first, last in self._runs(start, end):
            format = self._formats[name]
            if isinstance(format, Affine):
                runs.append(self._affine_rows(name, first, last).floats(format.bits))
            else:
                runs.append(_finite(name, self._checkpoint[name].floats(first, last)))
        values = runs[0] if len(runs) == 1 else np.concatenate(runs)
        values = np.ascontiguousarray(values[:, self._columns.start : self._columns.stop]) if self.columns else values
        return values + np.float32(self._offset) if self._offset else values

    def affine(self, start: int, end: int) -> AffineRows:
        """For a part whose format is `Affine`."""
        runs = []
        for name, first, last in self._runs(start, end):
            own = self._formats[name]
            assert isinstance(own, Affine) and isinstance(self._stored, Affine)
            runs.append(
                self._affine_rows(name, first, last).widened(own, self._stored).cut(self._columns, self._stored)
            )
        return AffineRows(*map(np.concatenate, zip(*runs, strict=True)))

    def _runs(self, start: int, end: int) -> Iterator[tuple[str, int, int]]:
        for piece in self._pieces:
            if rows := piece.rows[max(start, 0) : max(end, 0)]:
                yield piece.tensor, rows.start, rows.stop
            start, end = start - len(piece.rows), end - len(piece.rows)

    def _affine_rows(self, name: str, start: int, end: int) -> AffineRows:
        words, scales, biases = (self._checkpoint[tensor] for tensor in affine_names(name))
        factors = (_finite(name, tensor.floats(start, end)) for tensor in (scales, biases))
        return AffineRows(words.raw(start, end).view(np.uint32), *factors)


def affine_names(weight: str) -> tuple[str, str, str]:
    module = weight.removesuffix(".weight")
    return weight, f"{module}.scales", f"{module}.biases"


def stored_format(checkpoint: Checkpoint, name: str, shape: tuple[int, ...]) -> Format:
    """How a tensor of that shape is stored. Bits and groups follow from the shapes, which a config can contradict."""
    info, where = checkpoint.info(name), f"{name} in {checkpoint.source.location}"
    if info.dtype in FLOAT_DTYPES and info.shape == shape:
        return FLOAT_DTYPES[info.dtype]
    if info.dtype not in FLOAT_DTYPES:
        scales, biases = map(checkpoint.info, affine_names(name)[1:])
        for format in (Affine(bits, group, "f32") for bits in (4, 8) for group in _GROUPS if shape[-1] % group == 0):
            words, groups = (*shape[:-1], shape[-1] * format.bits // 32), (*shape[:-1], shape[-1] // format.group)
            if info.shape == words and scales.shape == biases.shape == groups:
                if scales.dtype not in FLOAT_DTYPES or scales.dtype != biases.dtype:
                    raise ModelError(f"The scales and biases of {where} are {scales.dtype} and {biases.dtype}.")
                return format._replace(scales=FLOAT_DTYPES[scales.dtype])
        where += ", packed in 4 or 8 bits,"
    raise ModelError(f"{where} has the shape {info.shape}, but its config.json calls for {shape}.")


def _holding_all(formats: Iterable[Format]) -> Format:
    distinct = set(formats)
    if len(distinct) == 1:
        return distinct.pop()
    affine = [format for format in distinct if isinstance(format, Affine)]
    if len(affine) < len(distinct):
        return "f32"
    bits, groups, scales = zip(*affine, strict=True)
    return Affine(max(bits), min(groups), scales[0] if len(set(scales)) == 1 else "f32")


def _finite(name: str, values: NDArray[np.float32]) -> NDArray[np.float32]:
    if not np.isfinite([values.min(), values.max()]).all():
        raise ModelError(f"The tensor {name} holds a value that is not finite. The checkpoint is damaged.")
    return values
