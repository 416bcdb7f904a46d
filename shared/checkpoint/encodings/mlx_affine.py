"""MLX's quantised tensors."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.checkpoint.encodings.base import FindTensor, PackedEncoding
from shardctl.shared.checkpoint.encodings.floats import FLOAT_DTYPES, read_floats
from shardctl.shared.checkpoint.encodings.mxfp4 import MlxMxfp4
from shardctl.shared.checkpoint.tensors import StoredTensor
from shardctl.shared.errors import ModelError
from shardctl.shared.models.config import unsupported
from shardctl.shared.models.dtypes import BYTES_PER_WEIGHT, Dtype

_BITS = (4, 8)
_GROUPS = (32, 64, 128)


class AffineRows(NamedTuple):
    """Some rows of an affine matrix."""

    words: NDArray[np.uint32]  # each holds the levels of consecutive columns, lowest bits first
    scales: NDArray[np.float32]  # one for each group of columns
    biases: NDArray[np.float32]

    def levels(self, bits: int) -> NDArray[np.uint8]:
        octets = np.ascontiguousarray(self.words).view(np.uint8)
        if bits == 8:
            return octets
        return np.stack([octets & 15, octets >> 4], axis=-1).reshape(len(octets), -1)

    def floats(self, bits: int) -> NDArray[np.float32]:
        groups = self.levels(bits).reshape(*self.scales.shape, -1)
        values: NDArray[np.float32] = groups * self.scales[..., None] + self.biases[..., None]
        return values.reshape(len(groups), -1)


@dataclass(frozen=True)
class Affine(PackedEncoding):
    """MLX's quantisation: a weight is `level * scale + bias`, with a scale and a bias for each group of columns."""

    bits: int  # of a level
    group: int
    scales: Dtype  # of the scales and the biases

    name = "mlx-affine"
    stored_types = ("U32",)

    @classmethod
    def announced(cls, stored_type: str, quantisation: Mapping[str, Any]) -> Self:
        """In MLX's usual groups. Single modules may have other settings, so a model's size is measured anyway."""
        return cls(8 if quantisation.get("bits") == 8 else 4, 64, "f16")

    @classmethod
    def of_tensor(cls, name: str, shape: tuple[int, ...], find: FindTensor) -> PackedEncoding | None:
        """Bits and groups follow from the shapes, which a config can contradict."""
        if find(affine_names(name)[1]).dtype == "U8":  # exponents, so the module's mode is not affine
            return MlxMxfp4.of_tensor(name, shape, find)
        words, scales, biases = map(find, affine_names(name))
        *rows, columns = shape
        bits = next((bits for bits in _BITS if words.shape == (*rows, columns * bits / 32)), None)
        group = next((group for group in _GROUPS if scales.shape == biases.shape == (*rows, columns / group)), None)
        if bits is None or group is None:
            return None
        if scales.dtype not in FLOAT_DTYPES or scales.dtype != biases.dtype:
            raise ModelError(f"The scales and biases of {name} are {scales.dtype} and {biases.dtype}.")
        return cls(bits, group, FLOAT_DTYPES[scales.dtype])

    @property
    def served_dtype(self) -> str:
        return f"mlx{self.bits}"

    @property
    def block_columns(self) -> int:
        return self.group

    @property
    def block_bytes(self) -> int:
        return self.group * self.bits // 8 + 2 * int(BYTES_PER_WEIGHT[self.scales])

    @property
    def slice_unit(self) -> int:
        return 1

    def tensor_names(self, name: str) -> tuple[str, ...]:
        return affine_names(name)

    def decode(self, tensors: Sequence[StoredTensor], start: int, end: int) -> NDArray[np.float32]:
        return _read_rows(tensors, start, end).floats(self.bits)

    def joined_with(self, other: PackedEncoding) -> Self | None:
        if not isinstance(other, Affine):
            return None
        scales = self.scales if self.scales == other.scales else "f32"
        return replace(self, bits=max(self.bits, other.bits), group=min(self.group, other.group), scales=scales)

    def for_columns(self, columns: range) -> Self:
        """A slice may begin or end inside a group, which then becomes several with the same scale."""
        return replace(self, group=math.gcd(self.group, columns.start, len(columns)))

    def read_packed(
        self, tensors: Sequence[StoredTensor], start: int, end: int, columns: range, target: Self
    ) -> AffineRows:
        rows = _read_rows(tensors, start, end)
        words = rows.words if self.bits == target.bits else rows.levels(self.bits).view(np.uint32)
        scales = np.repeat(rows.scales, self.group // target.group, axis=1)
        biases = np.repeat(rows.biases, self.group // target.group, axis=1)
        own_words = slice(columns.start * target.bits // 32, columns.stop * target.bits // 32)
        own_groups = slice(columns.start // target.group, columns.stop // target.group)
        return AffineRows(words[:, own_words], scales[:, own_groups], biases[:, own_groups])


def affine_names(weight: str) -> tuple[str, str, str]:
    module = weight.removesuffix(".weight")
    return weight, f"{module}.scales", f"{module}.biases"


def check_mlx_settings(quantisation: Mapping[str, Any]) -> None:
    """Those for the whole model, and those for single modules, which stand under their paths."""
    for settings in (quantisation, *(value for value in quantisation.values() if isinstance(value, dict))):
        if settings.get("mode", "affine") not in ("affine", "mxfp4"):
            raise unsupported("the quantization mode", settings["mode"])
        if settings.get("bits", 4) not in _BITS:
            raise unsupported("the quantization bits", settings["bits"])


def _read_rows(tensors: Sequence[StoredTensor], start: int, end: int) -> AffineRows:
    words, scales, biases = tensors
    return AffineRows(
        words=words.row_bytes(start, end).view(np.uint32),
        scales=read_floats(scales, start, end),
        biases=read_floats(biases, start, end),
    )
