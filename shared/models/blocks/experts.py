"""The sparse feed-forward blocks."""

from functools import partial
from typing import Literal, Self

from msgspec import Struct
from msgspec.structs import replace

from shardctl.shared.models.blocks.base import Block, check_positive
from shardctl.shared.models.blocks.mlp import Activation, Mlp
from shardctl.shared.models.tensor_parallel import WHOLE, Rank, max_ranks_for_columns
from shardctl.shared.models.tensors import TensorSpec, WeightSpec, gain, linear, vector

# Before the names of the weights of an MLP that every token passes through, beside its experts.
SHARED = "shared_"


class ClampedSwiglu(Struct, frozen=True):
    """gpt-oss's activation: `gate * sigmoid(alpha * gate) * (up + 1)`, with `gate <= limit` and `|up| <= limit`."""

    alpha: float
    limit: float


class Experts(Block, frozen=True, tag="experts"):
    """A mixture of experts: a router sends each token through the `active` best of `count` gated MLPs.

    The router's outputs become scores by `scoring`. The chosen experts' scores are their shares of the result.
    """

    count: int
    active: int
    width: int  # of one expert
    activation: Activation = "silu"
    normalised: bool = True  # the chosen experts' shares are scaled to add up to 1
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    choice_bias: bool = False  # a bias on each score decides the choice, and is no part of the share
    # A token chooses only within its `active_groups` best groups of experts, rated by the sum of their best two.
    groups: int = 1
    active_groups: int = 1
    scale: float = 1.0  # multiplies every share
    expert_scales: bool = False  # and so does a number for each expert
    bias: bool = False  # on the router and on each expert's projections
    clamped: ClampedSwiglu | None = None  # in place of `activation`
    shared: Mlp | None = None  # an expert that every token passes through
    shared_router: bool = False  # the sigmoid of one more projection scales that one's output

    rank_rule = "each rank needs 32 columns of every expert"

    def __post_init__(self) -> None:
        check_positive(self, "width", "groups")
        if not 1 <= self.active <= self.count:
            raise ValueError(f"it uses {self.active} of {self.count} experts")
        group_size, left_over = divmod(self.count, self.groups)
        if left_over or not self.active <= self.active_groups * group_size <= self.count:
            raise ValueError(f"it finds {self.active} experts in {self.active_groups} of {self.groups} groups")

    def weights(self, hidden: int, rank: Rank = WHOLE) -> dict[str, WeightSpec]:
        """`gate_up`, `down` and their biases hold the experts one after another."""
        own = rank.share_of_columns(self.width)
        gate_up, down = [], []
        for expert in range(self.count):
            tensor = partial(TensorSpec, expert=expert, experts=self.count)
            gate_up.append(tensor("expert_gate", (self.width, hidden), rows=own))
            gate_up.append(tensor("expert_up", (self.width, hidden), rows=own))
            down.append(tensor("expert_down", (hidden, self.width), columns=own))
        # An error in the router would send a token to other experts.
        weights = {"router": WeightSpec((TensorSpec("router", (self.count, hidden)),), keep_float32=True)}
        read_share = self.active / self.count
        weights |= linear("gate_up", gate_up, self.bias, read_share) | linear("down", down, self.bias, read_share)
        if self.bias:
            weights["router_bias"] = WeightSpec((TensorSpec("router", (self.count,), suffix=".bias"),))
        if self.choice_bias:
            weights["choice_bias"] = vector("choice_bias", self.count)
        if self.expert_scales:
            weights["expert_scales"] = vector("expert_scales", self.count)
        if self.shared:
            weights |= self.shared.weights(hidden, rank, SHARED)
        if self.shared_router:
            weights["shared_router"] = WeightSpec((TensorSpec("shared_router", (1, hidden)),), keep_float32=True)
        return weights

    def scratch_floats(self, hidden: int) -> int:
        shared = self.shared.scratch_floats(hidden) if self.shared else 0
        return self.active * (2 * self.width + hidden) + shared

    @property
    def max_ranks(self) -> int:
        return max_ranks_for_columns(min(self.width, (self.shared or self).width))

    def sliced(self, rank: Rank) -> Self:
        shared = self.shared.sliced(rank) if self.shared else None
        return replace(self, width=len(rank.share_of_columns(self.width)), shared=shared)


class ExpertsBesideMlp(Block, frozen=True, tag="experts_beside_mlp"):
    """An MLP and experts side by side, as in Gemma 4. Their outputs are added up, each after a norm of its own.

    The MLP reads the hidden state through the layer's norm. The router and the experts each have their own.
    """

    mlp: Mlp
    experts: Experts

    rank_rule = "each rank needs 32 columns of the MLP and of every expert"

    def weights(self, hidden: int, rank: Rank = WHOLE) -> dict[str, WeightSpec]:
        norms = {role: gain(role, hidden) for role in ("experts_norm", "experts_output_norm", "shared_output_norm")}
        norms["router_norm"] = gain("router_norm", hidden, scale=hidden**-0.5)
        return self.mlp.weights(hidden, rank, SHARED) | self.experts.weights(hidden, rank) | norms

    def scratch_floats(self, hidden: int) -> int:
        return self.mlp.scratch_floats(hidden) + self.experts.scratch_floats(hidden) + hidden

    @property
    def max_ranks(self) -> int:
        return min(self.mlp.max_ranks, self.experts.max_ranks)

    def sliced(self, rank: Rank) -> Self:
        return replace(self, mlp=self.mlp.sliced(rank), experts=self.experts.sliced(rank))
