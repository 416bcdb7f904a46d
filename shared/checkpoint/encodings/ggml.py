"""The quantised tensors of GGUF files."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.checkpoint.encodings.base import Encoding, FindTensor, PackedEncoding, finite
from shardctl.shared.checkpoint.encodings.ggml_blocks import BLOCK_TYPES, BlockFields, BlockType, float_scales
from shardctl.shared.checkpoint.tensors import StoredTensor
from shardctl.shared.models.dtypes import Dtype


@dataclass(frozen=True)
class _GgmlEncoding(Encoding):
    """One of ggml's quantised types, which the `gguf` package decodes."""

    name: str  # ggml's, such as Q4_K

    @classmethod
    def announced(cls, stored_type: str, quantisation: Mapping[str, Any]) -> Self:
        return cls(stored_type)

    @classmethod
    def of_tensor(cls, name: str, shape: tuple[int, ...], find: FindTensor) -> Self | None:
        info = find(name)
        encoding = cls(info.dtype)
        if info.shape != shape or len(shape) < 2 or shape[-1] % encoding.block_columns:
            return None
        return encoding if info.size == math.prod(shape) // encoding.block_columns * encoding.block_bytes else None

    def decode(self, tensors: Sequence[StoredTensor], start: int, end: int) -> NDArray[np.float32]:
        return dequantise(tensors[0].name, self.name, tensors[0].row_bytes(start, end))

    def decode_columns(
        self, tensors: Sequence[StoredTensor], start: int, end: int, columns: range
    ) -> NDArray[np.float32]:
        values = dequantise(tensors[0].name, self.name, self._blocks_around(tensors[0], start, end, columns))
        skipped = columns.start % self.block_columns
        return values[:, skipped : skipped + len(columns)]

    def _blocks_around(self, tensor: StoredTensor, start: int, end: int, columns: range) -> NDArray[np.uint8]:
        first, last = columns.start // self.block_columns, columns[-1] // self.block_columns
        return tensor.row_bytes(start, end, range(first * self.block_bytes, (last + 1) * self.block_bytes))


@dataclass(frozen=True)
class WidenedGgml(_GgmlEncoding):
    """A ggml type that no engine has kernels for."""

    stored_types = (
        *("Q4_1", "Q5_1", "Q2_K", "Q3_K", "TQ1_0", "TQ2_0", "NVFP4"),
        *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"),
    )

    @property
    def block_columns(self) -> int:
        return _block_sizes(self.name)[0]

    @property
    def block_bytes(self) -> int:
        return _block_sizes(self.name)[1]

    @property
    def default_format(self) -> Dtype:
        """Its rounding is at most an eighth of that of any of these types. That of q4 would add to theirs."""
        return "q8"


@dataclass(frozen=True)
class PackedGgml(_GgmlEncoding, PackedEncoding):
    """A ggml type that engines keep packed. Each is declared by its own name."""

    # Set for a slice that begins or ends inside a block: its columns, among those of the blocks that it touches.
    cut: range | None = None

    stored_types = tuple(BLOCK_TYPES)

    @property
    def block_type(self) -> BlockType:
        return BLOCK_TYPES[self.name]

    @property
    def served_dtype(self) -> str:
        return self.name

    @property
    def block_columns(self) -> int:
        return self.block_type.columns

    @property
    def block_bytes(self) -> int:
        return self.block_type.layout.itemsize

    @property
    def widened_format(self) -> Dtype:
        return "f16" if len(self.block_type.values) > 32 else "q8"

    @property
    def slice_unit(self) -> int:
        """The most columns that share a sub-scale."""
        return 32

    @property
    def piece_columns(self) -> int:
        """Those of each block that `fields` gives."""
        return math.gcd(self.block_columns, self.cut.start, self.cut.stop) if self.cut else self.block_columns

    def for_columns(self, columns: range) -> Self | None:
        if super().for_columns(columns) is None:
            return None
        skipped = columns.start % self.block_columns
        is_cut = skipped or columns.stop % self.block_columns
        return replace(self, cut=range(skipped, skipped + len(columns))) if is_cut else self

    def fields(self, rows: NDArray[np.uint8]) -> BlockFields:
        """Take apart what `read_packed` gives. In a cut, a block becomes several pieces with the same scales."""
        fields = self.block_type.fields(rows)
        if not self.cut:
            return fields
        pieces = self.block_columns // self.piece_columns
        own = slice(self.cut.start // self.piece_columns, self.cut.stop // self.piece_columns)

        def divided(field: NDArray[Any]) -> NDArray[Any]:
            if field.shape[-1] == 1:
                field = np.repeat(field, pieces, axis=-1)
            return field.reshape(len(field), -1, field.shape[-1] // pieces)[:, own]

        return fields._replace(**{name: divided(each) for name, each in fields._asdict().items() if each is not None})

    def read_packed(
        self, tensors: Sequence[StoredTensor], start: int, end: int, columns: range, target: PackedEncoding
    ) -> tuple[NDArray[np.uint8]]:
        """The blocks that hold those columns, as they are in the file: a row of bytes for each row."""
        rows = self._blocks_around(tensors[0], start, end, columns)
        blocks = rows.view(self.block_type.layout)
        for part in {"scale", "min_scale"}.intersection(blocks.dtype.names or ()):
            finite(tensors[0].name, float_scales(blocks[part]))
        return (rows,)


def dequantise(tensor: str, ggml_type: str, rows: NDArray[np.uint8]) -> NDArray[np.float32]:
    """The weights of whole blocks, given a row of bytes for each row."""
    import gguf  # only those who read such a tensor should wait for it

    with np.errstate(all="ignore"):
        return finite(tensor, gguf.dequantize(rows, gguf.GGMLQuantizationType[ggml_type]))


def _block_sizes(ggml_type: str) -> tuple[int, int]:
    import gguf

    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[ggml_type]]
