"""Which model, which part of it, and how much memory that part takes."""

from typing import Literal

from msgspec import Struct

from shardctl.shared.architecture import Architecture

Dtype = Literal["f32", "f16", "bf16", "q8", "q4"]

# q8 and q4 keep one float16 scale for every 32 weights.
BYTES_PER_WEIGHT: dict[Dtype, float] = {"f32": 4, "f16": 2, "bf16": 2, "q8": 34 / 32, "q4": 18 / 32}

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


class Model(Struct, frozen=True):
    """A checkpoint as it is served. Every stage keeps a KV cache of `kv_tokens`, shared by all its sequences."""

    source: Source
    architecture: Architecture
    dtype: Dtype
    context: int
    kv_tokens: int

    @property
    def version(self) -> str:
        """An answer can be resumed only on a model of the same version."""
        return f"{self.source.version}/{self.dtype}"


class ShardSpec(Struct, frozen=True):
    """Layers `start` to `end` (half-open) of a model, with the embedding before layer 0 and the head after the last."""

    model: Model
    start: int
    end: int

    @property
    def is_first(self) -> bool:
        return self.start == 0

    @property
    def is_last(self) -> bool:
        return self.end == self.model.architecture.layers

    @property
    def layer_bytes(self) -> int:
        a = self.model.architecture
        layer = a.hidden * (2 * (a.heads + a.kv_heads) * a.head_dim + 3 * a.mlp)
        return int((self.end - self.start) * layer * BYTES_PER_WEIGHT[self.model.dtype])

    @property
    def streamed_bytes(self) -> int:
        """The weights that are read for every new token: all but the embedding, of which one row is."""
        return self.layer_bytes + self.is_last * self._table_bytes

    @property
    def weight_bytes(self) -> int:
        own_embedding = self.is_first and not (self.is_last and self.model.architecture.tied_head)
        return self.streamed_bytes + own_embedding * self._table_bytes

    @property
    def _table_bytes(self) -> int:
        """Of the embedding, or of the head."""
        a = self.model.architecture
        return int(a.vocabulary * a.hidden * BYTES_PER_WEIGHT[self.model.dtype])

    @property
    def kv_bytes(self) -> int:
        """Keys and values in float16."""
        a = self.model.architecture
        tokens = self.model.kv_tokens + MAX_SEQUENCES * MAX_PAGE_TOKENS
        return tokens * (self.end - self.start) * 2 * a.kv_heads * a.head_dim * 2

    @property
    def scratch_bytes(self) -> int:
        """Float32 activations of the largest step, with room for a second, quantised copy, and its logits."""
        a = self.model.architecture
        row = 2 * a.hidden + 2 * (a.heads + a.kv_heads) * a.head_dim + 2 * a.mlp
        return 4 * (2 * MAX_STEP_TOKENS * row + self.is_last * MAX_LOGIT_ROWS * a.vocabulary)

    @property
    def memory_bytes(self) -> int:
        return self.weight_bytes + self.kv_bytes + self.scratch_bytes
