"""MXFP4 in safetensors, as gpt-oss is published and as MLX saves it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.checkpoint.encodings.base import FindTensor, PackedEncoding, finite
from shardctl.shared.checkpoint.encodings.ggml import PackedGgml, dequantise
from shardctl.shared.checkpoint.encodings.ggml_blocks import float_scales
from shardctl.shared.checkpoint.tensors import StoredTensor

_GGML = PackedGgml("MXFP4")
_LEVEL_BYTES = 16


@dataclass(frozen=True)
class Mxfp4(PackedEncoding):
    """Nibbles in `NAME_blocks`, and an exponent for every 32 in `NAME_scales`. Engines get it as ggml's MXFP4."""

    name = _GGML.name
    stored_types: ClassVar[tuple[str, ...]] = ("U8",)
    quant_method = "mxfp4"

    @classmethod
    def announced(cls, stored_type: str, quantisation: Mapping[str, Any]) -> Self:
        return cls()

    @classmethod
    def of_tensor(cls, name: str, shape: tuple[int, ...], find: FindTensor) -> Self | None:
        levels, scales = map(find, cls().tensor_names(name))
        blocks = (*shape[:-1], shape[-1] / _GGML.block_columns)
        fits = levels.shape == (*blocks, _LEVEL_BYTES) and scales.shape == blocks and scales.dtype == "U8"
        return cls() if fits else None

    @property
    def served_dtype(self) -> str:
        return _GGML.served_dtype

    @property
    def block_columns(self) -> int:
        return _GGML.block_columns

    @property
    def block_bytes(self) -> int:
        return _GGML.block_bytes

    @property
    def default_format(self) -> PackedGgml:
        return _GGML

    def tensor_names(self, name: str) -> tuple[str, ...]:
        return name, name.removesuffix("_blocks").removesuffix("_scales") + "_scales"

    def decode(self, tensors: Sequence[StoredTensor], start: int, end: int) -> NDArray[np.float32]:
        every_column = range(tensors[1].info.shape[-1] * self.block_columns)
        return dequantise(tensors[0].name, self.name, *self.read_packed(tensors, start, end, every_column, _GGML))

    def read_packed(
        self, tensors: Sequence[StoredTensor], start: int, end: int, columns: range, target: PackedEncoding
    ) -> tuple[NDArray[np.uint8]]:
        """A byte holds neighbouring columns here, and columns that are 16 apart in ggml's blocks."""
        own = slice(columns.start // self.block_columns, columns.stop // self.block_columns)
        scales = tensors[1].row_bytes(start, end)
        rows, blocks_in_row = scales.shape
        finite(tensors[1].name, float_scales(scales))
        pairs = self._level_bytes(tensors[0], start, end, blocks_in_row).reshape(rows, -1, _LEVEL_BYTES)
        first, last = np.split(pairs[:, own], 2, axis=-1)
        blocks = np.empty((*first.shape[:2], self.block_bytes), np.uint8)
        blocks[..., 0] = scales[:, own]
        blocks[..., 1::2] = first & 15 | last << 4
        blocks[..., 2::2] = first >> 4 | last & 240
        return (blocks.reshape(rows, -1),)

    def _level_bytes(self, levels: StoredTensor, start: int, end: int, blocks_in_row: int) -> NDArray[np.uint8]:
        return levels.row_bytes(start * blocks_in_row, end * blocks_in_row)


@dataclass(frozen=True)
class MlxMxfp4(Mxfp4):
    """The same bytes as words in `MODULE.weight`, and in `MODULE.scales`. `Affine`, which claims words, finds it."""

    stored_types = ()

    @classmethod
    def of_tensor(cls, name: str, shape: tuple[int, ...], find: FindTensor) -> Self | None:
        words, scales = map(find, cls().tensor_names(name))
        *rows, columns = shape
        fits = words.shape == (*rows, columns / 8) and scales.shape == (*rows, columns / _GGML.block_columns)
        return cls() if fits else None

    def tensor_names(self, name: str) -> tuple[str, ...]:
        return name, name.removesuffix(".weight") + ".scales"

    def _level_bytes(self, levels: StoredTensor, start: int, end: int, blocks_in_row: int) -> NDArray[np.uint8]:
        return levels.row_bytes(start, end)
