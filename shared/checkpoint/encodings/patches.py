"""A vision tower's patch embedding, whose values a GGUF file holds in another order than transformers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from shardctl.shared.checkpoint.encodings.base import Encoding, FindTensor
from shardctl.shared.checkpoint.encodings.floats import FLOAT_DTYPES, read_floats
from shardctl.shared.checkpoint.tensors import StoredTensor
from shardctl.shared.models.dtypes import BYTES_PER_WEIGHT, Dtype

# Each follows a type of float. The stored axes are outputs, channels, height and width.
CHANNELS_FIRST = "_CHANNELS_FIRST"  # transformers has the channels last
FIRST_FRAME = "_FIRST_FRAME"  # transformers has two frames after the channels, and the second is in `NAME.1`


@dataclass(frozen=True)
class PatchEncoding(Encoding):
    """Floats that are read whole, as a vector, and put back in order."""

    float_type: str
    order: str

    stored_types = tuple(float_type + order for float_type in FLOAT_DTYPES for order in (CHANNELS_FIRST, FIRST_FRAME))

    @classmethod
    def announced(cls, stored_type: str, quantisation: Mapping[str, Any]) -> Self:
        float_type, _, _ = stored_type.partition("_")
        return cls(float_type, stored_type.removeprefix(float_type))

    def of_tensor(self, name: str, shape: tuple[int, ...], find: FindTensor) -> Self | None:
        first, *others = map(find, self.tensor_names(name))
        is_alike = all((other.dtype, other.shape) == (self.float_type, first.shape) for other in others)
        whole = (2 * math.prod(first.shape),) if others else first.shape
        return self if len(first.shape) == 4 and is_alike and shape == whole else None

    @property
    def block_columns(self) -> int:
        return 1

    @property
    def block_bytes(self) -> int:
        return int(BYTES_PER_WEIGHT[self.default_format])

    @property
    def default_format(self) -> Dtype:
        return FLOAT_DTYPES[self.float_type]

    def tensor_names(self, name: str) -> tuple[str, ...]:
        return (name, f"{name}.1") if self.order == FIRST_FRAME else (name,)

    def decode(self, tensors: Sequence[StoredTensor], start: int, end: int) -> NDArray[np.float32]:
        """It has as many rows as its first tensor."""
        frames = [self._floats(tensor) for tensor in tensors]
        values = np.stack(frames, axis=2) if self.order == FIRST_FRAME else frames[0].transpose(0, 2, 3, 1)
        return values.reshape(tensors[0].rows, -1)[start:end]

    def _floats(self, tensor: StoredTensor) -> NDArray[np.float32]:
        plain = replace(tensor, info=structs.replace(tensor.info, dtype=self.float_type))
        return read_floats(plain).reshape(tensor.info.shape)
