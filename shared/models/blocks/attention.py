"""Causal attention with grouped queries."""

from typing import Self

from msgspec.structs import replace

from shardctl.shared.models.blocks.base import Block, check_positive
from shardctl.shared.models.rope import Rope
from shardctl.shared.models.tensor_parallel import WHOLE, Rank
from shardctl.shared.models.tensors import TensorSpec, WeightSpec, gain, linear, vector

FLOAT16_BYTES = 2
# A longer window would save too little memory to make up for a prefix cache that matches only at snapshots.
_MIN_WINDOWS_IN_CONTEXT = 4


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
    value_norm: bool = False  # one without a gain on each head's value
    key_is_value: bool = False  # the values come from the keys' matrix
    output_gate: bool = False  # the query's matrix also gives gates, whose sigmoids scale the heads' outputs
    sinks: bool = False  # each head has one more score in its softmax, which stands for no token
    kv_layer: int | None = None  # an earlier layer whose KV cache it reads, in place of keys and values of its own
    always_causal: bool = False  # even among the rows of a tile, with a tower that is bidirectional

    rank_rule = "each rank needs a key-value head"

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
        """`qkv` holds the queries, the keys and the values; with a `kv_layer`, only the queries."""
        query_size = self.heads * self.head_dim
        key_size = self.kv_heads * self.head_dim
        own_heads = rank.share(self.heads, unit=self.group)
        own_queries = rank.share(query_size, unit=self.group * self.head_dim)
        own_keys = rank.share(key_size, unit=self.head_dim)
        if self.output_gate:
            qkv = self._interleaved(hidden, own_heads, part=0)
        else:
            qkv = [TensorSpec("query", (query_size, hidden), rows=own_queries)]
        if self.kv_layer is None:
            qkv.append(TensorSpec("key", (key_size, hidden), rows=own_keys))
            qkv.append(TensorSpec("key" if self.key_is_value else "value", (key_size, hidden), rows=own_keys))
        output = TensorSpec("output", (hidden, query_size), columns=own_queries)
        weights = linear("qkv", qkv, self.qkv_bias) | linear("output", [output], self.output_bias)
        if self.qk_norm:
            weights["query_norm"] = gain("query_norm", self.head_dim)
        if self.qk_norm and self.kv_layer is None:
            weights["key_norm"] = gain("key_norm", self.head_dim)
        if self.output_gate:
            weights |= linear("output_gate", self._interleaved(hidden, own_heads, part=1), self.qkv_bias)
        if self.sinks:
            weights["sinks"] = vector("sinks", self.heads, own_heads)
        return weights

    def _interleaved(self, hidden: int, heads: range, part: int) -> list[TensorSpec]:
        """With an output gate, each head's query (part 0) is followed by its gate (part 1)."""
        size = self.head_dim
        starts = ((2 * head + part) * size for head in heads)
        return [TensorSpec("query", (2 * self.heads * size, hidden), range(start, start + size)) for start in starts]

    def scratch_floats(self, hidden: int) -> int:
        gates = self.heads if self.output_gate else 0
        return (2 * (self.heads + self.kv_heads) + gates) * self.head_dim

    @property
    def state_bytes_per_token(self) -> int:
        """A key and a value for each key-value head."""
        return 2 * self.kv_heads * self.head_dim * FLOAT16_BYTES if self.kv_layer is None else 0

    def held_window(self, context: int) -> int | None:
        return self.window if self.window and self.window * _MIN_WINDOWS_IN_CONTEXT <= context else None

    @property
    def max_ranks(self) -> int:
        return self.kv_heads

    def sliced(self, rank: Rank) -> Self:
        kv_heads = len(rank.share(self.kv_heads))
        return replace(self, heads=kv_heads * self.group, kv_heads=kv_heads)
