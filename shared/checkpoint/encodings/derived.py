"""Small tensors of which a GGUF file holds a function, in float32, in place of the values themselves."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Context, Decimal
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.checkpoint.encodings.base import Encoding, FindTensor, finite
from shardctl.shared.checkpoint.tensors import StoredTensor
from shardctl.shared.errors import ModelError
from shardctl.shared.models.dtypes import Dtype

NEGATED_EXP = "F32_NEGATED_EXP"  # `-exp(value)`, the rate of a decay
PLUS_ONE = "F32_PLUS_ONE"  # `value + 1`, a whole gain

_EXACT = Context(prec=20)  # the C library's logarithm differs between machines
_SMALLEST = float(np.finfo(np.float32).smallest_normal)


@dataclass(frozen=True)
class Derived(Encoding):
    """A float32 for each value, from which that is computed again."""

    stored_type: str

    stored_types = (NEGATED_EXP, PLUS_ONE)

    @classmethod
    def announced(cls, stored_type: str, quantisation: Mapping[str, Any]) -> Self:
        return cls(stored_type)

    @classmethod
    def of_tensor(cls, name: str, shape: tuple[int, ...], find: FindTensor) -> Self | None:
        info = find(name)
        return cls(info.dtype) if info.shape == shape else None

    @property
    def block_columns(self) -> int:
        return 1

    @property
    def block_bytes(self) -> int:
        return 4

    @property
    def default_format(self) -> Dtype:
        return "f32"

    def decode(self, tensors: Sequence[StoredTensor], start: int, end: int) -> NDArray[np.float32]:
        [tensor] = tensors
        stored = finite(tensor.name, tensor.row_bytes(start, end).view("<f4"))
        if self.stored_type == PLUS_ONE:
            return stored - np.float32(1)
        if stored.max() > 0:
            raise ModelError(f"The tensor {tensor.name} holds a rate that does not decay. The checkpoint is damaged.")
        values = [float(_EXACT.ln(Decimal(max(-rate, _SMALLEST)))) for rate in stored.ravel().tolist()]
        return np.array(values, np.float32).reshape(stored.shape)
