"""Which model, which part of it, and how much memory that part takes."""

from collections import Counter
from functools import lru_cache
from typing import NamedTuple

from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace

from shardctl.shared.models.adapter import ADAPTER, Adapter
from shardctl.shared.models.architecture import Architecture
from shardctl.shared.models.blocks import Attention
from shardctl.shared.models.bounded_state import MAX_PAGE_TOKENS, BoundedState, bounded_state
from shardctl.shared.models.dtypes import is_dtype
from shardctl.shared.models.footprint import FLOAT32_BYTES, Footprint, HeldFormat, Widening, weight_totals
from shardctl.shared.models.layers import Layer
from shardctl.shared.models.support import EncodingSizes, Limits, Support
from shardctl.shared.models.tensor_parallel import Rank
from shardctl.shared.models.vision.tower import Tower

# The size of the KV cache, unless --kv-tokens gives another.
CONTEXTS_IN_CACHE = 2
# An encoder's step has room for so many tokens at least: whole texts then fill it well, and threads share it evenly.
_ENCODER_STEP_TOKENS = 1024

_FOLDER_VERSION_DIGITS = 40


class Source(Struct, frozen=True):
    """A checkpoint, pinned to one version."""

    location: str  # a Hub id, with `:FILE` for a GGUF file in it; or the path of a folder or of a GGUF file
    version: str  # the commit, or a fingerprint of the folder's files
    is_folder: bool = False  # it is a path, of either kind
    # For a GGUF model, the file that holds its vision tower. Unset, it is left out of what is stored.
    mmproj: "Source | UnsetType" = UNSET
    is_adapter: bool | UnsetType = UNSET  # it stands for the LoRA adapter in that place

    @property
    def shown_version(self) -> str:
        """What clients are told. A folder that an earlier release pinned keeps the version that it had there."""
        return self.version[:_FOLDER_VERSION_DIGITS] if self.is_folder and not self.mmproj else self.version


class Model(Struct, frozen=True, omit_defaults=True, cache_hash=True):
    """A checkpoint as it is served."""

    source: Source
    architecture: Architecture
    dtype: str  # a `Dtype` that the weights are converted to, or a name such as `Q4_K` if each keeps its own format
    context: int
    kv_tokens: int  # the size of every stage's KV cache, which all its sequences share
    # From the checkpoint, where the architecture and the dtype do not tell the size of the weights.
    measured: Footprint | None = None
    # The encodings that stay as they are stored. Empty if the weights are converted.
    kept_encodings: frozenset[str] = frozenset()
    # The contexts among which the planner chooses, longest first. Empty if there is no choice.
    contexts: tuple[int, ...] = ()
    widened: tuple[Widening, ...] = ()  # only to tell the user
    drafts_for: str = ""  # the served model whose draft model it is; a worker keeps each one's shard apart
    tower: Tower | None = None  # set if it takes pictures; the first stage holds it
    tower_problem: str = ""  # why the tower that its checkpoint has is left out; only to tell the user
    adapter: Adapter | None = None
    served_as: str = ""  # the id that --name gave it; a worker keeps the shards of each name apart

    @property
    def at_full_context(self) -> "Model":
        """Itself as it was before any fallback, which is how the broker recognises it."""
        is_full = not self.contexts or self.kv_tokens == CONTEXTS_IN_CACHE * self.contexts[0]
        return self if is_full else self.with_context(self.contexts[0])

    def with_context(self, context: int) -> "Model":
        """With one of `contexts`, and the KV cache that goes with it."""
        return replace(self, context=context, kv_tokens=CONTEXTS_IN_CACHE * context) if self.contexts else self

    @property
    def adapter_source(self) -> Source | None:
        adapter = self.adapter
        return Source(adapter.location, adapter.version, adapter.is_folder, is_adapter=True) if adapter else None

    @property
    def version(self) -> str:
        """An answer can be resumed only on a model of the same version."""
        version = f"{self.source.shown_version}/{self.dtype}"
        if self.adapter:
            version += f"/{self.adapter.version}"
        return f"{version}/long" if self.context > self.architecture.short_context else version

    @property
    def footprint(self) -> Footprint:
        if self.measured:
            return self.measured
        assert is_dtype(self.dtype), "packed weights are measured"
        return Footprint.uniform(self.dtype)

    @property
    def weight_bytes(self) -> int:
        """Of all of it, on one worker."""
        return ShardSpec(self, 0, self.architecture.layer_count).weight_bytes

    @property
    def whole_rows(self) -> int:
        """The most rows that must be in one step together, because each sees all the others. An encoder gets more."""
        if self.architecture.is_encoder:
            return max(self.context, _ENCODER_STEP_TOKENS)
        return self.tower.max_rows if self.tower and self.tower.is_bidirectional else 1

    @property
    def bounded_state(self) -> BoundedState:
        return bounded_state(self.architecture, self.context, self.kv_tokens)

    def runs_on(self, support: Support) -> bool:
        return not self.missing_from(support)

    def missing_from(self, support: Support) -> frozenset[str]:
        """The blocks and encodings that it needs, and that an engine does not declare."""
        encodings = self.kept_encodings or {self.dtype}
        blocks = self.architecture.block_kinds
        if self.tower:
            blocks |= {"picture_rows"}
        if self.architecture.pooling:
            blocks |= {"pooling"}
        if self.adapter:
            blocks |= {ADAPTER}
        return (blocks - support.blocks) | (encodings - support.encodings)


class LayerSizes(NamedTuple):
    """The bytes that one rank spends on one layer."""

    weights: int
    # Of those, the ones that a step may read, after the share that one token reads. Only experts have less than 1.
    read: tuple[tuple[float, int], ...]
    multiply_adds: int  # for one token
    state_per_token: int
    state_per_sequence: int
    held_window: int | None  # for how many tokens a sequence keeps `state_per_token`; None stands for all
    seen_window: int | None  # and of how many a token reads it

    @property
    def read_per_token(self) -> int:
        return int(sum(share * size for share, size in self.read))


class ShardSpec(Struct, frozen=True, omit_defaults=True):
    """The part of a model that one worker holds: some layers, the embedding if they are first and the head if last."""

    model: Model
    start: int
    end: int  # the first layer that it does not hold
    # With tensor parallelism, it is the slice of those layers that number `rank` of `ranks` holds.
    rank: int = 0
    ranks: int = 1
    whole_tables: bool = False  # it has all of the embedding and the head even so
    limits: Limits = Limits()  # those of its engine
    encoding_sizes: EncodingSizes = ()  # likewise

    @property
    def is_first(self) -> bool:
        return self.start == 0

    @property
    def is_last(self) -> bool:
        return self.end == self.model.architecture.layer_count

    @property
    def own_rank(self) -> Rank:
        return Rank(self.rank, self.ranks)

    @property
    def layers(self) -> dict[int, Layer]:
        """Its layers by number, each as narrow as its rank's slice."""
        whole = self.model.architecture.layers
        return {index: whole[index].sliced(self.own_rank) for index in range(self.start, self.end)}

    @property
    def vocabulary(self) -> range:
        """Its rows of the embedding and the head."""
        size = self.model.architecture.vocabulary
        return range(size) if self.whole_tables else self.own_rank.share(size)

    @property
    def layer_sizes(self) -> tuple[LayerSizes, ...]:
        return _layer_sizes(self.model, self.own_rank, self.encoding_sizes)[self.start : self.end]

    @property
    def table_weights(self) -> int:
        """In its part of the embedding, or of the head."""
        return len(self.vocabulary) * self.model.architecture.hidden

    @property
    def has_head(self) -> bool:
        return self.is_last and self.model.architecture.has_head

    @property
    def head_bytes(self) -> int:
        return self._table_bytes(self.model.footprint.head) if self.has_head else 0

    @property
    def embeds(self) -> bool:
        """Whether it looks tokens up in the embedding."""
        return self.is_first or self.model.architecture.has_layer_embeddings

    @property
    def embedding_bytes(self) -> int:
        is_also_the_head = self.has_head and self.model.architecture.tied_head
        return self._table_bytes(self.model.footprint.embedding) if self.embeds and not is_also_the_head else 0

    @property
    def weight_bytes(self) -> int:
        architecture = self.model.architecture
        ends = architecture.encoder_ends
        end_bytes = FLOAT32_BYTES * ends.held_weights(architecture.hidden, self.is_first, self.is_last) if ends else 0
        return self.embedding_bytes + sum(layer.weights for layer in self.layer_sizes) + self.head_bytes + end_bytes

    @property
    def streamed_bytes(self) -> int:
        """The weights that are read for every new token. Of the embedding, only one row is."""
        return sum(layer.read_per_token for layer in self.layer_sizes) + self.head_bytes

    def kv_capacity(self, window: int | None = None) -> int:
        """The tokens that a layer's KV cache has room for, by its held window. Part-filled pages waste some."""
        if window:
            return self.model.bounded_state.window_pages(window, self.limits.step_tokens) * MAX_PAGE_TOKENS
        return self.model.kv_tokens + self.limits.sequences * MAX_PAGE_TOKENS

    def cache_bytes(self, layer: LayerSizes) -> int:
        """All that one layer keeps between steps."""
        recurrent = self.model.bounded_state.slots * layer.state_per_sequence
        return recurrent + self.kv_capacity(layer.held_window) * layer.state_per_token

    @property
    def kv_bytes(self) -> int:
        return sum(map(self.cache_bytes, self.layer_sizes))

    @property
    def scratch_bytes(self) -> int:
        """Float32 activations of the largest step, with room for a second, quantised copy, and its logits."""
        architecture = self.model.architecture
        floats = 2 * self.limits.step_tokens * _widest_row(architecture)
        if self.has_head:
            copies = 1 if self.ranks == 1 else 3  # as computed, as sent, and joined
            floats += copies * self.limits.sampled_rows * architecture.vocabulary
        return FLOAT32_BYTES * floats

    @property
    def tower(self) -> Tower | None:
        """The model's, if this shard is the one to hold it."""
        return self.model.tower if self.is_first and self.rank == 0 else None

    @property
    def memory_bytes(self) -> int:
        tower_bytes = self.tower.memory_bytes if self.tower else 0
        return self.weight_bytes + self.kv_bytes + self.scratch_bytes + tower_bytes

    def _table_bytes(self, format: HeldFormat) -> int:
        return format.size(self.table_weights, self.encoding_sizes)


@lru_cache(maxsize=256)
def _layer_sizes(model: Model, rank: Rank, encoding_sizes: EncodingSizes) -> tuple[LayerSizes, ...]:
    footprint = model.footprint
    sizes = []
    for index, layer in enumerate(model.architecture.layers):
        by_read_share: dict[float, int] = Counter()
        multiply_adds = 0
        for total in weight_totals(layer, model.architecture.hidden, rank):
            format = HeldFormat.of("f32") if total.is_float32 else footprint.format_of(index, total.role)
            by_read_share[total.read_share] += format.size(total.weights, encoding_sizes, total.columns)
            multiply_adds += int(total.weights * total.read_share)
        if model.adapter:
            by_read_share[1.0] += model.adapter.layer_bytes[index]
            multiply_adds += model.adapter.layer_bytes[index] // FLOAT32_BYTES
        own = layer.sliced(rank)
        sizes.append(
            LayerSizes(
                weights=sum(by_read_share.values()),
                read=tuple((share, size) for share, size in by_read_share.items() if share),
                multiply_adds=multiply_adds,
                state_per_token=sum(block.state_bytes_per_token for block in own.blocks),
                state_per_sequence=sum(block.state_bytes_per_sequence for block in own.blocks),
                held_window=own.mixer.held_window(model.context),
                seen_window=own.mixer.window if isinstance(own.mixer, Attention) else None,
            )
        )
    return tuple(sizes)


@lru_cache(maxsize=256)
def _widest_row(architecture: Architecture) -> int:
    """The floats that one token takes in the widest layer: the hidden state, an output, and each block's own."""
    hidden = architecture.hidden
    layers = architecture.layer_list.distinct
    return 2 * hidden + max(sum(block.scratch_floats(hidden) for block in layer.blocks) for layer in layers)
