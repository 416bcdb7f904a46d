"""A model's architecture as data: a list of layers between an embedding and a head."""

from collections.abc import Iterable
from functools import cached_property
from typing import Self

from msgspec import Struct

from shardctl.shared.models.blocks import Attention, Block, LatentAttention
from shardctl.shared.models.blocks.base import check_positive
from shardctl.shared.models.encoder_ends import EncoderEnds
from shardctl.shared.models.layers import Layer
from shardctl.shared.models.pooling import Pooling
from shardctl.shared.models.tensor_parallel import MAX_RANKS


class LayerList(Struct, frozen=True):
    """A model's layers, with each distinct one written once, since every heartbeat carries them."""

    distinct: tuple[Layer, ...]
    order: tuple[int, ...]  # for each layer, its index in `distinct`

    def __post_init__(self) -> None:
        if not self.order:
            raise ValueError("it has no layers")
        if set(self.order) != set(range(len(self.distinct))):
            raise ValueError("its order of layers does not match its layers")

    @classmethod
    def of(cls, layers: Iterable[Layer]) -> Self:
        indices: dict[Layer, int] = {}
        order = tuple(indices.setdefault(layer, len(indices)) for layer in layers)
        return cls(tuple(indices), order)


class Architecture(Struct, frozen=True, omit_defaults=True, cache_hash=True, dict=True):
    """All that the planner and the engines need to know of a model, apart from its weights. A `Family` makes one."""

    family: str  # the `model_type` of its config
    layer_list: LayerList
    hidden: int
    vocabulary: int
    max_context: int
    norm_eps: float
    tied_head: bool  # the head is the embedding's matrix
    gain_offset: float = 0.0  # added to every norm's stored gain
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_softcap: float | None = None  # a logit becomes `cap * tanh(logit / cap)`
    # Layers that no stage may begin with, because they read the state of an earlier one.
    forbidden_cuts: tuple[int, ...] = ()
    # Set if the layers give only their sizes, and this engine's own library knows the rest.
    delegated_to: str | None = None
    pooling: Pooling | None = None  # set if it gives a vector for each text, and no tokens
    is_encoder: bool = False  # every row of a text sees all others, so a step takes whole texts, and nothing is cached
    encoder_ends: EncoderEnds | None = None

    def __post_init__(self) -> None:
        check_positive(self, "hidden", "vocabulary", "max_context")
        if self.norm_eps < 0:
            raise ValueError("its norms' epsilon is negative")
        if self.logit_softcap is not None and self.logit_softcap <= 0:
            raise ValueError(f"its logits are capped at {self.logit_softcap}")

    @cached_property
    def layers(self) -> tuple[Layer, ...]:
        return tuple(self.layer_list.distinct[index] for index in self.layer_list.order)

    @property
    def layer_count(self) -> int:
        return len(self.layer_list.order)

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
        """The blocks of its distinct layers."""
        return tuple(block for layer in self.layer_list.distinct for block in layer.blocks)

    @cached_property
    def block_kinds(self) -> frozenset[str]:
        """What an engine must declare to run it."""
        if self.delegated_to:
            return frozenset({delegated_kind(self.family)})
        return frozenset(block.kind for block in self.blocks)

    @property
    def has_head(self) -> bool:
        """One that pools gives no logits."""
        return self.pooling is None

    @property
    def has_layer_embeddings(self) -> bool:
        return any(layer.embedding for layer in self.layer_list.distinct)

    @property
    def max_ranks(self) -> int:
        """Among how many tensor-parallel ranks it can be divided."""
        if self.delegated_to:
            return 1
        return max(min(MAX_RANKS, *(block.max_ranks for block in self.blocks)), 1)

    @property
    def short_context(self) -> int:
        """The longest context that leaves the rotation alone. Beyond it, longrope rotates every position otherwise."""
        ropes = [block.rope for block in self.blocks if isinstance(block, Attention | LatentAttention)]
        return min([self.max_context, *(rope.original_context for rope in ropes if rope.kind == "longrope")])


def delegated_kind(family: str) -> str:
    """The name under which an engine declares that its library has a family's layers."""
    return f"{family} layers"
