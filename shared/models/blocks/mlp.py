"""The dense feed-forward block."""

from typing import Literal, Self

from msgspec.structs import replace

from shardctl.shared.models.blocks.base import Block, check_positive
from shardctl.shared.models.tensor_parallel import WHOLE, Rank, max_ranks_for_columns
from shardctl.shared.models.tensors import TensorSpec, WeightSpec, linear

Activation = Literal["silu", "gelu_tanh", "gelu"]  # only encoders have the last, which is the exact GELU


class Mlp(Block, frozen=True, tag="mlp"):
    """A gated MLP: `down(activation(gate(x)) * up(x))`."""

    width: int
    activation: Activation = "silu"
    bias: bool = False

    rank_rule = "each rank needs 32 of its columns"

    def __post_init__(self) -> None:
        check_positive(self, "width")

    def weights(self, hidden: int, rank: Rank = WHOLE, prefix: str = "") -> dict[str, WeightSpec]:
        """`prefix` goes before the names of its roles and weights, where it is a part of another block."""
        own = rank.share_of_columns(self.width)
        gate = TensorSpec(f"{prefix}gate", (self.width, hidden), rows=own)
        up = TensorSpec(f"{prefix}up", (self.width, hidden), rows=own)
        down = TensorSpec(f"{prefix}down", (hidden, self.width), columns=own)
        return linear(f"{prefix}gate_up", [gate, up], self.bias) | linear(f"{prefix}down", [down], self.bias)

    def scratch_floats(self, hidden: int) -> int:
        return 2 * self.width

    @property
    def max_ranks(self) -> int:
        return max_ranks_for_columns(self.width)

    def sliced(self, rank: Rank) -> Self:
        return replace(self, width=len(rank.share_of_columns(self.width)))
