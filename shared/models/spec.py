"""Which model, which part of it, and how much memory that part takes."""

from typing import Literal

from msgspec import Struct

from shardctl.shared.models.architecture import Architecture
from shardctl.shared.models.tensor_parallel import Slice, slice_of

# What an operator can ask for.
Dtype = Literal["f32", "f16", "bf16", "q8", "q4"]
# The last two are MLX's affine formats, which a checkpoint either has or has not.
ServedDtype = Literal[Dtype, "mlx8", "mlx4"]

# Each quantised format spends half a bit for each weight on scales.
BYTES_PER_WEIGHT: dict[ServedDtype, float] = {
    **{"f32": 4, "f16": 2, "bf16": 2},
    **{"q8": 34 / 32, "q4": 18 / 32, "mlx8": 34 / 32, "mlx4": 18 / 32},
}

# What a broker may ask of a shard at once. Engines size their buffers by these.
MAX_STEP_TOKENS = 256
MAX_LOGIT_ROWS = 64
MAX_SEQUENCES = 64
# Engines may keep their KV cache in pages of up to this many tokens, and so waste that much on every sequence.
MAX_PAGE_TOKENS = 32


class Source(Struct, frozen=True):
    """A checkpoint, pinned: a Hub id at a commit, or a folder with a fingerprint of its files as the version."""

    location: str
    version: str
    is_folder: bool = False


class Footprint(Struct, frozen=True):
    """Bytes of weights. A tied head counts here too, though a shard with both ends holds it once."""

    layer: int
    embedding: int
    head: int


class Model(Struct, frozen=True, omit_defaults=True, cache_hash=True):
    """A checkpoint as it is served. Every stage keeps a KV cache of `kv_tokens`, shared by all its sequences.

    `measured` is there when the architecture and the dtype do not tell the size of the weights.
    """

    source: Source
    architecture: Architecture
    dtype: ServedDtype
    context: int
    kv_tokens: int
    measured: Footprint | None = None

    @property
    def version(self) -> str:
        """An answer can be resumed only on a model of the same version."""
        rope = self.architecture.rope
        is_stretched = rope.kind == "longrope" and self.context > rope.original_context
        return f"{self.source.version}/{self.dtype}{'/long' * is_stretched}"

    @property
    def footprint(self) -> Footprint:
        if self.measured:
            return self.measured
        a, size = self.architecture, BYTES_PER_WEIGHT[self.dtype]
        table = int(a.vocabulary * a.hidden * size)
        return Footprint(int(_held_weights(a) * size), table, table)


def _layer_weights(a: Architecture, mlps: int) -> int:
    return a.hidden * (2 * (a.heads + a.kv_heads) * a.head_dim + 3 * a.mlp * mlps)


def _held_weights(a: Architecture) -> int:
    return _layer_weights(a, a.experts.count if a.experts else 1)


class ShardSpec(Struct, frozen=True, omit_defaults=True):
    """Layers `start` to `end` (half-open) of a model, with the embedding before layer 0 and the head after the last.

    With several `ranks`, it is one's slice of them; with `whole_tables`, of the layers alone.
    """

    model: Model
    start: int
    end: int
    rank: int = 0
    ranks: int = 1
    whole_tables: bool = False

    @property
    def is_first(self) -> bool:
        return self.start == 0

    @property
    def is_last(self) -> bool:
        return self.end == self.model.architecture.layer_count

    @property
    def slice(self) -> Slice:
        return slice_of(self.model.architecture, self.rank, self.ranks)

    @property
    def architecture(self) -> Architecture:
        """Of this slice."""
        return self.model.architecture if self.ranks == 1 else self.slice.architecture(self.model.architecture)

    @property
    def footprint(self) -> Footprint:
        """Of this slice."""
        whole, own, sizes = self.model.architecture, self.architecture, self.model.footprint
        if self.ranks == 1:
            return sizes
        rows = whole.vocabulary if self.whole_tables else own.vocabulary
        tables = (size * rows // whole.vocabulary for size in (sizes.embedding, sizes.head))
        return Footprint(sizes.layer * _held_weights(own) // _held_weights(whole), *tables)

    @property
    def layer_bytes(self) -> int:
        """The weights of its layers that one token reads, which leaves out the experts that it does not choose."""
        a = self.architecture
        read = self.footprint.layer * _layer_weights(a, a.experts.active if a.experts else 1) // _held_weights(a)
        return (self.end - self.start) * read

    @property
    def streamed_bytes(self) -> int:
        """The weights that are read for every new token. Of the embedding, only one row is."""
        return self.layer_bytes + self.is_last * self.footprint.head

    @property
    def weight_bytes(self) -> int:
        sizes = self.footprint
        own_embedding = self.is_first and not (self.is_last and self.model.architecture.tied_head)
        return (self.end - self.start) * sizes.layer + own_embedding * sizes.embedding + self.is_last * sizes.head

    @property
    def kv_bytes_per_token(self) -> int:
        """Keys and values in float16."""
        return (self.end - self.start) * 2 * self.architecture.kv_heads * self.model.architecture.head_dim * 2

    @property
    def kv_bytes(self) -> int:
        return (self.model.kv_tokens + MAX_SEQUENCES * MAX_PAGE_TOKENS) * self.kv_bytes_per_token

    @property
    def scratch_bytes(self) -> int:
        """Float32 activations of the largest step, with room for a second, quantised copy, and its logits."""
        a = self.model.architecture
        mlp = a.experts.active * (2 * a.mlp + a.hidden) if a.experts else 2 * a.mlp
        row = 2 * a.hidden + 2 * (a.heads + a.kv_heads) * a.head_dim + mlp
        copies_of_logits = self.is_last * (1 if self.ranks == 1 else 3)  # as computed, as sent, and joined
        return 4 * (2 * MAX_STEP_TOKENS * row + copies_of_logits * MAX_LOGIT_ROWS * a.vocabulary)

    @property
    def memory_bytes(self) -> int:
        return self.weight_bytes + self.kv_bytes + self.scratch_bytes
