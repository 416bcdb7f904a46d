"""Plain floating-point tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.checkpoint.encodings.base import Encoding, FindTensor, finite
from shardctl.shared.checkpoint.tensors import StoredTensor
from shardctl.shared.models.dtypes import BYTES_PER_WEIGHT, Dtype

FLOAT_DTYPES: dict[str, Dtype] = {"F32": "f32", "F16": "f16", "BF16": "bf16"}


@dataclass(frozen=True)
class FloatEncoding(Encoding):
    """One float32, float16 or bfloat16 for each weight."""

    dtype: Dtype

    stored_types = tuple(FLOAT_DTYPES)

    @classmethod
    def announced(cls, stored_type: str, quantisation: Mapping[str, Any]) -> Self:
        return cls(FLOAT_DTYPES[stored_type])

    @classmethod
    def of_tensor(cls, name: str, shape: tuple[int, ...], find: FindTensor) -> Self | None:
        info = find(name)
        return cls(FLOAT_DTYPES[info.dtype]) if info.shape == shape else None

    @property
    def block_columns(self) -> int:
        return 1

    @property
    def block_bytes(self) -> int:
        return int(BYTES_PER_WEIGHT[self.dtype])

    @property
    def default_format(self) -> Dtype:
        return self.dtype

    def decode(self, tensors: Sequence[StoredTensor], start: int, end: int) -> NDArray[np.float32]:
        return read_floats(tensors[0], start, end)

    def decode_columns(
        self, tensors: Sequence[StoredTensor], start: int, end: int, columns: range
    ) -> NDArray[np.float32]:
        within = range(columns.start * self.block_bytes, columns.stop * self.block_bytes)
        return read_floats(tensors[0], start, end, within)


def read_floats(
    tensor: StoredTensor, start: int = 0, end: int | None = None, within: range | None = None
) -> NDArray[np.float32]:
    """Those rows of a tensor of floats. Widening is exact."""
    content = tensor.row_bytes(start, end, within)
    values: NDArray[np.float32]
    if tensor.info.dtype == "BF16":  # the upper half of a float32, which NumPy has no type for
        values = np.left_shift(content.view("<u2"), 16, dtype=np.uint32).view(np.float32)
    else:
        values = content.view("<f2" if tensor.info.dtype == "F16" else "<f4").astype(np.float32)
    return finite(tensor.name, values)
