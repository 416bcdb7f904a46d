"""Causal attention with grouped queries."""

from typing import Self

from msgspec.structs import replace

from shardctl.shared.models.blocks.base import Block, check_positive
from shardctl.shared.models.rope import Rope
from shardctl.shared.models.tensor_parallel import WHOLE, Rank
from shardctl.shared.models.tensors import TensorSpec, WeightSpec, gain, linear

_FLOAT16_BYTES = 2


class Attention(Block, frozen=True, tag="attention"):
    """Causal attention over a KV cache, in which each key-value head serves a group of query heads."""

    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope
    scale: float  # multiplies the scores before the softmax
    window: int | None = None  # how many tokens a query sees, its own included; None is the whole context
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False  # an RMS norm on each head's query and key

    def __post_init__(self) -> None:
        check_positive(self, "heads", "kv_heads", "head_dim", "window")
        if self.heads % self.kv_heads:
            raise ValueError(f"its {self.heads} attention heads do not divide among {self.kv_heads} key-value heads")
        if self.scale <= 0:
            raise ValueError(f"its attention scale is {self.scale}")
        self.rope.check(self.head_dim)

    @property
    def group(self) -> int:
        """The number of query heads for each key-value head."""
        return self.heads // self.kv_heads

    def weights(self, hidden: int, rank: Rank = WHOLE) -> dict[str, WeightSpec]:
        query_size = self.heads * self.head_dim
        key_size = self.kv_heads * self.head_dim
        own_queries = rank.share(query_size, unit=self.group * self.head_dim)
        own_keys = rank.share(key_size, unit=self.head_dim)
        qkv = [
            TensorSpec("query", (query_size, hidden), rows=own_queries),
            TensorSpec("key", (key_size, hidden), rows=own_keys),
            TensorSpec("value", (key_size, hidden), rows=own_keys),
        ]
        output = TensorSpec("output", (hidden, query_size), columns=own_queries)
        weights = linear("qkv", qkv, self.qkv_bias) | linear("output", [output], self.output_bias)
        if self.qk_norm:
            weights["query_norm"] = gain("query_norm", self.head_dim)
            weights["key_norm"] = gain("key_norm", self.head_dim)
        return weights

    def scratch_floats(self, hidden: int) -> int:
        return 2 * (self.heads + self.kv_heads) * self.head_dim

    @property
    def state_bytes_per_token(self) -> int:
        """A key and a value for each key-value head."""
        return 2 * self.kv_heads * self.head_dim * _FLOAT16_BYTES

    @property
    def max_ranks(self) -> int:
        return self.kv_heads

    def divides_evenly(self, ranks: int) -> bool:
        return self.kv_heads % ranks == 0

    def sliced(self, rank: Rank) -> Self:
        kv_heads = len(rank.share(self.kv_heads))
        return replace(self, heads=kv_heads * self.group, kv_heads=kv_heads)
