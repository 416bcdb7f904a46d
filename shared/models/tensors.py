"""How a block says which tensors it needs. It names them by role, and a family knows their names in a checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class TensorSpec:
    """A tensor that a block needs, and the part of it that one rank holds."""

    role: str  # a key of `Family.layer_tensors`, such as "query"
    shape: tuple[int, ...]  # of the whole tensor: outputs by inputs, or one size for a vector
    rows: range | None = None  # None stands for all
    columns: range | None = None
    suffix: str = ".weight"  # follows the name of its role, unless that is a bare parameter
    expert: int = 0  # which of the experts it belongs to
    experts: int = 0  # how many there are, or 0 if it belongs to none. Heads with a matrix each count as experts.
    transposed: bool = False  # engines take the transpose of those rows and columns
    # Set if one tensor serves all layers. Each layer then has a part of this shape, and they follow on this axis.
    layer_axis: int | None = None

    @property
    def held_weights(self) -> int:
        """How many weights the rank holds."""
        rows, columns = (*self.shape, 1)[:2]
        return len(self.rows or range(rows)) * len(self.columns or range(columns))


@dataclass(frozen=True)
class WeightSpec:
    """A matrix or a vector as engines use it: the rows of one or more tensors, stacked.

    A vector may be stored in any shape that has as many values, such as a row for each expert.
    """

    tensors: tuple[TensorSpec, ...]
    is_gain: bool = False  # of a norm, so the architecture's `gain_offset` is added
    scale: float = 1.0  # multiplies it, after any offset
    keep_float32: bool = False  # a small matrix that is too sensitive to round; vectors never are rounded
    read_share: float = 1.0  # of it that one token reads: less for experts, and 0 for a table in which it is looked up

    @property
    def is_matrix(self) -> bool:
        return len(self.tensors[0].shape) > 1


def gain(role: str, size: int, scale: float = 1.0) -> WeightSpec:
    return WeightSpec((TensorSpec(role, (size,)),), is_gain=True, scale=scale)


def norm_bias(role: str, size: int) -> dict[str, WeightSpec]:
    """What a layer norm has beside its gain."""
    return {f"{role}_bias": WeightSpec((TensorSpec(role, (size,), suffix=".bias"),))}


def vector(role: str, size: int, rows: range | None = None) -> WeightSpec:
    return WeightSpec((TensorSpec(role, (size,), rows),))


def linear(
    name: str,
    matrices: Sequence[TensorSpec],
    has_bias: bool = False,
    read_share: float = 1.0,
    keep_float32: bool = False,
) -> dict[str, WeightSpec]:
    """A projection: the matrices stacked as `name`, and their biases as `name_bias`."""
    weights = {name: WeightSpec(tuple(matrices), keep_float32=keep_float32, read_share=read_share)}
    if has_bias:
        biases = (replace(matrix, shape=matrix.shape[:1], columns=None, suffix=".bias") for matrix in matrices)
        weights[f"{name}_bias"] = WeightSpec(tuple(biases), read_share=read_share)
    return weights
