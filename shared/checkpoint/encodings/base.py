"""What every encoding says of itself."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.checkpoint.tensors import StoredTensor, TensorInfo
from shardctl.shared.errors import ModelError
from shardctl.shared.models.dtypes import Dtype

# Gives the tensor of that name, or raises.
FindTensor = Callable[[str], TensorInfo]


class Encoding(ABC):
    """How the weights of a tensor are stored: in blocks of consecutive columns, each of a fixed size.

    With `decode` alone an encoding runs on every engine, which converts its floats to a dtype while loading. One that
    engines have kernels for is a `PackedEncoding`. Subclasses are frozen dataclasses.
    """

    # The values of `TensorInfo.dtype` that mark a tensor as one of these.
    stored_types: ClassVar[tuple[str, ...]]
    # The `quant_method` by which a config announces it, if any does.
    quant_method: ClassVar[str | None] = None

    @classmethod
    @abstractmethod
    def announced(cls, stored_type: str, quantisation: Mapping[str, Any]) -> Self:
        """As the config's quantisation settings describe it. That is near enough to plan with."""

    @abstractmethod
    def of_tensor(self, name: str, shape: tuple[int, ...], find: FindTensor) -> "Encoding | None":
        """The announced one made exact, for a tensor of that shape in weights. None if what is stored cannot be so."""

    @property
    @abstractmethod
    def block_columns(self) -> int: ...

    @property
    @abstractmethod
    def block_bytes(self) -> int:
        """With its share of any scales."""

    @property
    def bytes_per_weight(self) -> float:
        return self.block_bytes / self.block_columns

    @property
    @abstractmethod
    def default_format(self) -> "Format":
        """How engines hold it unless `--dtype` says otherwise."""

    def tensor_names(self, name: str) -> tuple[str, ...]:
        """The tensor itself, and then any that go with it, such as its scales."""
        return (name,)

    @abstractmethod
    def decode(self, tensors: Sequence[StoredTensor], start: int, end: int) -> NDArray[np.float32]:
        """Those rows of weights. `tensors` are those of `tensor_names`."""

    def decode_columns(
        self, tensors: Sequence[StoredTensor], start: int, end: int, columns: range
    ) -> NDArray[np.float32]:
        """Part of `decode`. Override it if that can be had for less: a layer may need a small part of a wide table."""
        return self.decode(tensors, start, end)[:, columns.start : columns.stop]


class PackedEncoding(Encoding):
    """An encoding that stays as it is in memory, on the engines that declare its `name`."""

    name: str

    @property
    @abstractmethod
    def served_dtype(self) -> str:
        """What `status` calls the dtype of a model that is served in it."""

    @property
    def default_format(self) -> "Format":
        return self

    @property
    def widened_format(self) -> Dtype:
        """The narrowest dtype that does its weights no harm, for where they cannot stay packed."""
        return "f16"

    @property
    def slice_unit(self) -> int:
        """A rank's columns stay packed if they begin and end at multiples of this."""
        return self.block_columns

    def joined_with(self, other: "PackedEncoding") -> Self | None:
        """One that holds the weights of both without loss, for tensors that are stacked. None if there is none."""
        return self if other == self else None

    def for_columns(self, columns: range) -> Self | None:
        """One that holds a rank's slice of the columns without loss. None if there is none."""
        return None if columns.start % self.slice_unit or columns.stop % self.slice_unit else self

    @abstractmethod
    def read_packed(
        self, tensors: Sequence[StoredTensor], start: int, end: int, columns: range, target: Self
    ) -> tuple[NDArray[Any], ...]:
        """Those rows and columns in `target`, which the two methods above gave. Each array has a row for each."""


# How an engine holds a matrix: converted to a dtype, or still packed.
Format = Dtype | PackedEncoding


def finite(tensor: str, values: NDArray[np.float32]) -> NDArray[np.float32]:
    if not np.isfinite([values.min(), values.max()]).all():
        raise ModelError(f"The tensor {tensor} holds a value that is not finite. The checkpoint is damaged.")
    return values
