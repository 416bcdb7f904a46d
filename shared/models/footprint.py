"""The bytes that a model's weights take, tensor by tensor, as an engine holds them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple, Self

from msgspec import Struct

from shardctl.shared.models.dtypes import BYTES_PER_WEIGHT, Dtype
from shardctl.shared.models.layers import Layer
from shardctl.shared.models.support import EncodingSizes
from shardctl.shared.models.tensor_parallel import Rank

FLOAT32_BYTES = 4


class HeldFormat(Struct, frozen=True, array_like=True):
    """A dtype or a packed encoding, as far as its size goes."""

    name: str  # as engines declare it
    bytes_per_weight: float
    # A rank's columns that do not begin and end at multiples of this are held as `widened`.
    block_columns: int = 1
    widened: Dtype = "f32"

    @classmethod
    def of(cls, dtype: Dtype) -> Self:
        return cls(dtype, BYTES_PER_WEIGHT[dtype])

    def size(self, weights: int, engine: EncodingSizes, columns: range | None = None) -> int:
        if columns and (columns.start % self.block_columns or columns.stop % self.block_columns):
            return int(weights * BYTES_PER_WEIGHT[self.widened])
        return int(weights * dict(engine).get(self.name, self.bytes_per_weight))


class Footprint(Struct, frozen=True):
    """The format of each of a model's matrices. It is terse, since every heartbeat carries it."""

    embedding: HeldFormat
    head: HeldFormat
    formats: tuple[HeldFormat, ...]  # in the layers
    roles: tuple[str, ...] = ()
    # For each layer and each of `roles`, an index in `formats`. Without these, all matrices have the first.
    indices: tuple[bytes, ...] = ()

    @classmethod
    def uniform(cls, dtype: Dtype) -> Self:
        format = HeldFormat.of(dtype)
        return cls(format, format, (format,))

    @classmethod
    def of(cls, embedding: HeldFormat, head: HeldFormat, layers: Sequence[Mapping[str, HeldFormat]]) -> Self:
        """`layers` give their formats by role."""
        formats = tuple(dict.fromkeys(format for layer in layers for format in layer.values()))
        roles = tuple(dict.fromkeys(role for layer in layers for role in layer))
        indices = tuple(bytes(formats.index(layer.get(role, formats[0])) for role in roles) for layer in layers)
        return cls(embedding, head, formats, roles, indices)

    def format_of(self, layer: int, role: str) -> HeldFormat:
        return self.formats[self.indices[layer][self.roles.index(role)] if role in self.roles else 0]


class Widening(Struct, frozen=True, array_like=True):
    """The weights of one stored type that no engine has kernels for, and the dtype that they are held in."""

    stored_type: str
    dtype: Dtype
    stored_bytes: int
    held_bytes: int


class WeightTotal(NamedTuple):
    """The weights that a rank holds for one role of a layer, of all experts together."""

    role: str
    weights: int
    is_float32: bool  # whatever the model's dtype: vectors, and matrices that are too sensitive to round
    read_share: float
    columns: range | None


@lru_cache(maxsize=1024)
def weight_totals(layer: Layer, hidden: int, rank: Rank) -> tuple[WeightTotal, ...]:
    counts = Counter[WeightTotal]()
    for weight in layer.weights(hidden, rank).values():
        is_float32 = weight.keep_float32 or not weight.is_matrix
        for tensor in weight.tensors:
            counts[WeightTotal(tensor.role, 0, is_float32, weight.read_share, tensor.columns)] += tensor.held_weights
    return tuple(total._replace(weights=count) for total, count in counts.items())
