"""What an engine declares of itself. The broker places models by this alone, and never by an engine's name."""

from collections.abc import Iterable
from typing import Annotated, Self

from msgspec import Meta, Struct
from msgspec.structs import replace

from shardctl.shared.models.architecture import Architecture

_Positive = Annotated[int, Meta(ge=1)]
# The names of packed encodings, each with the bytes that an engine spends on one of its weights.
EncodingSizes = tuple[tuple[str, float], ...]


class Limits(Struct, frozen=True, omit_defaults=True):
    """The most that the broker may ask of a shard at once. An engine sizes its buffers by these."""

    step_tokens: _Positive = 256
    sampled_rows: _Positive = 64  # in one step
    sequences: _Positive = 64  # in the KV cache, cached prefixes included

    def with_room_for(self, rows: int) -> Self:
        """With a step that is long enough for a model's `whole_rows`, beside the rows of any streams."""
        if rows == 1:
            return self
        return replace(self, step_tokens=max(self.step_tokens, rows + self.sampled_rows))

    def with_at_most(self, step_tokens: int) -> Self:
        return replace(self, step_tokens=min(self.step_tokens, step_tokens))

    @classmethod
    def within(cls, several: Iterable["Limits"]) -> Self:
        """The limits that all of these allow."""
        several = list(several)
        return cls(
            step_tokens=min(limits.step_tokens for limits in several),
            sampled_rows=min(limits.sampled_rows for limits in several),
            sequences=min(limits.sequences for limits in several),
        )


class Slicing(Struct, frozen=True, omit_defaults=True):
    """How an engine divides layers among tensor-parallel ranks."""

    blocks: frozenset[str]  # the kinds that it can divide
    whole_tables: bool = False  # every rank holds all of the embedding and the head

    def allows(self, architecture: Architecture, ranks: int) -> bool:
        return ranks <= architecture.max_ranks and architecture.block_kinds <= self.blocks


class Support(Struct, frozen=True, omit_defaults=True):
    """An engine's declaration. Names are plain strings, so that a newer worker may add some."""

    blocks: frozenset[str]  # each a `Block.kind`
    encodings: frozenset[str]  # the dtypes, and the packed encodings that it has kernels for
    limits: Limits = Limits()
    slicing: Slicing | None = None  # None if it has no tensor parallelism
    encoding_sizes: EncodingSizes = ()  # of those that it holds in a form of another size than the stored one
