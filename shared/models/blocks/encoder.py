"""The two blocks of an encoder's layer. Each one's output is added to the hidden state, and a layer norm follows."""

from typing import Self

from shardctl.shared.models.blocks.attention import Attention
from shardctl.shared.models.blocks.base import check_positive
from shardctl.shared.models.blocks.mlp import Mlp
from shardctl.shared.models.rope import Rope
from shardctl.shared.models.tensor_parallel import WHOLE, Rank
from shardctl.shared.models.tensors import TensorSpec, WeightSpec, linear, norm_bias

_NO_ROPE = Rope(theta=1.0, share=0.0)


class EncoderAttention(Attention, frozen=True, tag="encoder_attention"):
    """Attention in which every token of a text sees all others. It has biases, rotates nothing and caches nothing."""

    rank_rule = "it cannot be divided"

    @classmethod
    def of(cls, heads: int, head_dim: int) -> Self:
        return cls(heads, heads, head_dim, _NO_ROPE, scale=head_dim**-0.5, qkv_bias=True, output_bias=True)

    def __post_init__(self) -> None:
        check_positive(self, "heads", "head_dim")

    def weights(self, hidden: int, rank: Rank = WHOLE) -> dict[str, WeightSpec]:
        return super().weights(hidden) | norm_bias("mixer_norm", hidden)

    @property
    def state_bytes_per_token(self) -> int:
        return 0

    @property
    def max_ranks(self) -> int:
        return 1


class EncoderMlp(Mlp, frozen=True, tag="encoder_mlp"):
    """An MLP without a gate: `down(activation(up(x)))`."""

    rank_rule = "it cannot be divided"

    def weights(self, hidden: int, rank: Rank = WHOLE, prefix: str = "") -> dict[str, WeightSpec]:
        up = linear("up", [TensorSpec("up", (self.width, hidden))], self.bias)
        down = linear("down", [TensorSpec("down", (hidden, self.width))], self.bias)
        return up | down | norm_bias("feed_forward_norm", hidden)

    def scratch_floats(self, hidden: int) -> int:
        return self.width

    @property
    def max_ranks(self) -> int:
        return 1
