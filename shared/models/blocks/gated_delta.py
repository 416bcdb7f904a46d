"""The gated delta rule: a recurrent mixer, whose state has the same size at any length."""

from typing import Self

from msgspec.structs import replace

from shardctl.shared.models.blocks.base import Block, check_positive
from shardctl.shared.models.tensor_parallel import WHOLE, Rank
from shardctl.shared.models.tensors import TensorSpec, WeightSpec, linear, vector

# Added to the sum of squares when queries and keys are scaled to a length of 1.
L2_NORM_EPS = 1e-6
_FLOAT32_BYTES = 4


class GatedDelta(Block, frozen=True, tag="gated_delta"):
    """Gated DeltaNet. Each value head keeps a matrix `S` of `key_dim` by `value_dim`, in place of a KV cache.

    Queries, keys and values pass through a short causal convolution and SiLU. Queries and keys are scaled to a length
    of 1, and queries divided by the root of `key_dim`. Then, for each token:

        S = S * exp(-exp(decay_log) * softplus(decay + decay_bias))
        S = S + outer(key, (value - key @ S) * sigmoid(beta))
        output = rms_norm(query @ S) * silu(gate)
    """

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_size: int  # the tokens that the convolution sees, the current one included
    # Value head `h` uses key head `h % key_heads`, as GGUF files order them, and not `h // group`.
    tiled_heads: bool = False

    rank_rule = "each rank needs a key head with its value heads, which a GGUF file does not keep together"

    def __post_init__(self) -> None:
        check_positive(self, "key_heads", "value_heads", "key_dim", "value_dim", "conv_size")
        if self.value_heads % self.key_heads:
            raise ValueError(f"its {self.value_heads} linear value heads do not divide among {self.key_heads} keys")

    @property
    def group(self) -> int:
        """The number of value heads for each key head."""
        return self.value_heads // self.key_heads

    @property
    def channels(self) -> int:
        """Of the convolution: all queries, then all keys, then all values."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    def key_head_of(self, value_head: int) -> int:
        return value_head % self.key_heads if self.tiled_heads else value_head // self.group

    def weights(self, hidden: int, rank: Rank = WHOLE) -> dict[str, WeightSpec]:
        """`convolution` has each channel's taps together, the oldest token's first."""
        heads = self.value_heads
        values = heads * self.value_dim
        own_heads = rank.share(heads, unit=self.group)
        own_values = rank.share(values, unit=self.group * self.value_dim)
        own_channels = self._own_channels(rank)
        qkv = [TensorSpec("delta_qkv", (self.channels, hidden), rows) for rows in own_channels]
        own_taps = (range(rows.start * self.conv_size, rows.stop * self.conv_size) for rows in own_channels)
        taps = (TensorSpec("delta_convolution", (self.channels * self.conv_size,), rows) for rows in own_taps)
        decay_beta = (TensorSpec(role, (heads, hidden), own_heads) for role in ("delta_decay", "delta_beta"))
        return {
            **linear("qkv", qkv),
            **linear("output_gate", [TensorSpec("delta_gate", (values, hidden), own_values)]),
            **linear("output", [TensorSpec("delta_output", (hidden, values), columns=own_values)]),
            # An error in a decay compounds over the whole context.
            "decay_beta": WeightSpec(tuple(decay_beta), keep_float32=True),
            "decay_log": vector("delta_decay_log", heads, own_heads),
            "decay_bias": vector("delta_decay_bias", heads, own_heads),
            "convolution": WeightSpec(tuple(taps)),
            "output_norm": vector("delta_norm", self.value_dim),  # a gain that never has an offset
        }

    def _own_channels(self, rank: Rank) -> list[range]:
        keys = self.key_heads * self.key_dim
        own_keys = rank.share(keys, unit=self.key_dim)
        own_values = rank.share(self.value_heads * self.value_dim, unit=self.group * self.value_dim)
        parts = (0, own_keys), (keys, own_keys), (2 * keys, own_values)
        return [range(start + own.start, start + own.stop) for start, own in parts]

    def scratch_floats(self, hidden: int) -> int:
        return 2 * self.channels + 2 * self.value_heads * (self.value_dim + 1)

    @property
    def state_bytes_per_sequence(self) -> int:
        """The matrices, and the inputs that the convolution will see again."""
        matrices = self.value_heads * self.key_dim * self.value_dim
        return (matrices + (self.conv_size - 1) * self.channels) * _FLOAT32_BYTES

    @property
    def max_ranks(self) -> int:
        """Tiled, the value heads of one key head do not lie together."""
        return 1 if self.tiled_heads and self.group > 1 else self.key_heads

    def sliced(self, rank: Rank) -> Self:
        key_heads = len(rank.share(self.key_heads))
        return replace(self, key_heads=key_heads, value_heads=key_heads * self.group)
