"""Multi-head latent attention, as DeepSeek introduced it."""

from functools import partial
from typing import Self

from msgspec.structs import replace

from shardctl.shared.models.blocks.attention import FLOAT16_BYTES
from shardctl.shared.models.blocks.base import Block, check_positive
from shardctl.shared.models.rope import Rope
from shardctl.shared.models.tensor_parallel import WHOLE, Rank
from shardctl.shared.models.tensors import TensorSpec, WeightSpec, gain, linear

# Of the norms inside the block, whatever the config says of the others.
LATENT_NORM_EPS = 1e-6


class LatentAttention(Block, frozen=True, tag="latent_attention"):
    """Causal attention whose keys and values are all projections of one short vector for each token: its latent.

    Only the latent and one rotated key are cached. Each head carries its query into the latent's space (`key_up`),
    attends there, and carries the result out again (`value_up`).
    """

    heads: int
    latent_dim: int
    nope_dim: int  # the part of a head's query that is not rotated, and comes first
    rope_dim: int  # the part that is
    value_dim: int
    rope: Rope
    scale: float  # multiplies the scores before the softmax
    query_rank: int | None = None  # the size of the queries' own latent, if they have one
    bias: bool = False  # on the projections into the latents, and on the output

    rank_rule = "each rank needs a head"

    def __post_init__(self) -> None:
        check_positive(self, "heads", "latent_dim", "nope_dim", "rope_dim", "value_dim", "query_rank")
        self.rope.check(self.rope_dim)

    @property
    def query_dim(self) -> int:
        return self.nope_dim + self.rope_dim

    @property
    def cached_dim(self) -> int:
        """The latent, and after it the rotated key."""
        return self.latent_dim + self.rope_dim

    def weights(self, hidden: int, rank: Rank = WHOLE) -> dict[str, WeightSpec]:
        """`key_up` and `value_up` hold a matrix for each head, one after another."""
        own_heads = rank.share(self.heads)
        queries = self.heads * self.query_dim
        own_queries = rank.share(queries, unit=self.query_dim)
        values = self.heads * self.value_dim
        weights = linear("latent", [TensorSpec("latent", (self.cached_dim, hidden))], self.bias)
        weights["latent_norm"] = gain("latent_norm", self.latent_dim)
        if self.query_rank:
            weights |= linear("query_down", [TensorSpec("query_down", (self.query_rank, hidden))], self.bias)
            weights["query_norm"] = gain("query_latent_norm", self.query_rank)
            weights |= linear("query", [TensorSpec("query_up", (queries, self.query_rank), own_queries)])
        else:
            weights |= linear("query", [TensorSpec("query", (queries, hidden), own_queries)])
        key_up = partial(TensorSpec, "key_up", (self.nope_dim, self.latent_dim), experts=self.heads, transposed=True)
        value_up = partial(TensorSpec, "value_up", (self.value_dim, self.latent_dim), experts=self.heads)
        weights |= linear("key_up", [key_up(expert=head) for head in own_heads])
        weights |= linear("value_up", [value_up(expert=head) for head in own_heads])
        output = TensorSpec("output", (hidden, values), columns=rank.share(values, unit=self.value_dim))
        return weights | linear("output", [output], self.bias)

    def scratch_floats(self, hidden: int) -> int:
        per_head = self.query_dim + self.cached_dim + self.latent_dim + self.value_dim
        return self.heads * per_head + self.cached_dim + (self.query_rank or 0)

    @property
    def state_bytes_per_token(self) -> int:
        """The same on every rank, since all heads share it."""
        return self.cached_dim * FLOAT16_BYTES

    @property
    def max_ranks(self) -> int:
        return self.heads

    def sliced(self, rank: Rank) -> Self:
        return replace(self, heads=len(rank.share(self.heads)))
