"""The sparse feed-forward block."""

from functools import partial
from typing import Self

from msgspec.structs import replace

from shardctl.shared.models.blocks.base import Block, check_positive
from shardctl.shared.models.blocks.mlp import Activation
from shardctl.shared.models.tensor_parallel import WHOLE, Rank, max_ranks_for_columns
from shardctl.shared.models.tensors import TensorSpec, WeightSpec


class Experts(Block, frozen=True, tag="experts"):
    """A mixture of experts: a router sends each token through the `active` best of `count` gated MLPs."""

    count: int
    active: int
    width: int  # of one expert
    activation: Activation = "silu"
    normalised: bool = True  # the chosen experts' shares are scaled to add up to 1

    def __post_init__(self) -> None:
        check_positive(self, "width")
        if not 1 <= self.active <= self.count:
            raise ValueError(f"it uses {self.active} of {self.count} experts")

    def weights(self, hidden: int, rank: Rank = WHOLE) -> dict[str, WeightSpec]:
        """`gate_up` and `down` hold the experts one after another."""
        own = rank.share_of_columns(self.width)
        gate_up, down = [], []
        for expert in range(self.count):
            tensor = partial(TensorSpec, expert=expert, experts=self.count)
            gate_up.append(tensor("expert_gate", (self.width, hidden), rows=own))
            gate_up.append(tensor("expert_up", (self.width, hidden), rows=own))
            down.append(tensor("expert_down", (hidden, self.width), columns=own))
        return {
            # An error in the router would send a token to other experts.
            "router": WeightSpec((TensorSpec("router", (self.count, hidden)),), keep_float32=True),
            "gate_up": WeightSpec(tuple(gate_up)),
            "down": WeightSpec(tuple(down)),
        }

    def active_weights(self, hidden: int) -> int:
        return self.held_weights(hidden) // self.count * self.active

    def scratch_floats(self, hidden: int) -> int:
        return self.active * (2 * self.width + hidden)

    @property
    def max_ranks(self) -> int:
        return max_ranks_for_columns(self.width)

    def divides_evenly(self, ranks: int) -> bool:
        return self.width % ranks == 0

    def sliced(self, rank: Rank) -> Self:
        return replace(self, width=len(rank.share_of_columns(self.width)))
