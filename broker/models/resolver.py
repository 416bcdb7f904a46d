"""Finds the models that operators ask for, and settles how each is served."""

import re

from msgspec.structs import replace

from shardctl.broker.core.interfaces import PinnedModel
from shardctl.broker.models.weight_server import WeightServer
from shardctl.broker.text.prompts import PromptReader
from shardctl.broker.text.tokenizer import Tokenizer
from shardctl.shared.checkpoint.encodings.base import Encoding, PackedEncoding
from shardctl.shared.checkpoint.manifest import Manifest
from shardctl.shared.checkpoint.sources import load_manifest, open_container, pin
from shardctl.shared.errors import InvalidRequestError
from shardctl.shared.models.architecture import Architecture
from shardctl.shared.models.dtypes import BYTES_PER_WEIGHT, Dtype, is_dtype
from shardctl.shared.models.families import families
from shardctl.shared.models.spec import CONTEXTS_IN_CACHE, Footprint, Model, Source
from shardctl.shared.protocol.options import ServeOptions

# Models are trained for up to a million tokens, whose KV cache would outweigh them.
DEFAULT_CONTEXT = 32_768
# Where memory is short, the planner falls back to these.
FALLBACK_CONTEXTS = (16_384, 8192)


class CheckpointResolver:
    """The core's `ModelResolver`, for real checkpoints. Its methods may wait for the disk and the network."""

    def describe(self, options: ServeOptions, pinned: PinnedModel | None = None) -> Model:
        manifest = load_manifest(pinned.source if pinned else pin(options.name, options.revision))
        architecture = manifest.architecture()
        context, kv_tokens = _cache_sizes(options, architecture, pinned)
        _check_ranks(options, architecture)
        encodings = manifest.matrix_encodings()
        dtype = pinned.dtype if pinned else options.dtype
        if dtype == "auto":
            dtype = _dtype_as_stored(encodings)
        model = Model(manifest.source, architecture, dtype, context, kv_tokens, contexts=_contexts(options, context))
        if not is_dtype(dtype):
            measured = _measure(manifest, architecture, converted_to=None)
            kept = frozenset(map(_declared_name, encodings))
            return replace(model, measured=measured, kept_encodings=kept)
        if architecture.delegated_to:  # its blocks do not tell all of its tensors
            measured = _measure(manifest, architecture, converted_to=dtype)
            return replace(model, measured=measured)
        return model

    def open_tokenizer(self, model: Model) -> PromptReader:
        return PromptReader(model, Tokenizer(open_container(model.source)))

    def weight_source(self, source: Source) -> WeightServer:
        return WeightServer(source)


def _cache_sizes(options: ServeOptions, architecture: Architecture, pinned: PinnedModel | None) -> tuple[int, int]:
    """The context, and the tokens in the KV cache."""
    # The shortest fallback used to be the default. A model that is remembered with it gets today's.
    if pinned and pinned.context != FALLBACK_CONTEXTS[-1]:
        return pinned.context, pinned.kv_tokens
    context = options.context or min(architecture.short_context, DEFAULT_CONTEXT, options.kv_tokens or DEFAULT_CONTEXT)
    if context > architecture.max_context:
        raise InvalidRequestError(
            f"--context is {context:,}, but {options.name} takes at most {architecture.max_context:,} tokens."
        )
    kv_tokens = options.kv_tokens or CONTEXTS_IN_CACHE * context
    if kv_tokens < context:
        raise InvalidRequestError(f"--kv-tokens is {kv_tokens:,}, which cannot hold one context of {context:,}.")
    return context, kv_tokens


def _contexts(options: ServeOptions, full: int) -> tuple[int, ...]:
    """There is no choice if the operator has set the context, or the size of the cache, which is what takes memory."""
    shorter = [context for context in FALLBACK_CONTEXTS if context < full]
    return (full, *shorter) if shorter and not (options.context or options.kv_tokens) else ()


def _check_ranks(options: ServeOptions, architecture: Architecture) -> None:
    if (options.tensor_parallel or 1) > architecture.max_ranks:
        raise InvalidRequestError(
            f"--tensor-parallel is {options.tensor_parallel}, but {options.name} divides among "
            f"{architecture.max_ranks} at most. Each rank needs a key-value head and 32 columns of the MLP, and the "
            "family must be one that every engine runs."
        )


def _dtype_as_stored(encodings: set[Encoding]) -> str:
    """Beside a packed encoding, floats are only a few small matrices. A mix of floats alone needs float32."""
    packed = sorted(encoding.served_dtype for encoding in encodings if isinstance(encoding, PackedEncoding))
    if packed:
        return packed[0]
    dtypes = set(map(_declared_name, encodings))
    return dtypes.pop() if len(dtypes) == 1 else "f32"


def _declared_name(encoding: Encoding) -> str:
    """What an engine must declare to hold it by default."""
    format = encoding.default_format
    return format if isinstance(format, str) else format.name


def _measure(manifest: Manifest, architecture: Architecture, converted_to: Dtype | None) -> Footprint:
    """Add up the checkpoint's tensors, as they will be held."""
    family = families()[architecture.family]
    in_layer = re.compile(re.escape(family.layer_prefix).replace(re.escape("{layer}"), r"(\d+)"))
    layers = [0.0] * architecture.layer_count
    embedding = head = 0.0
    for name, encoding in manifest.announced_encodings().items():
        size: float = manifest.tensors[name].size
        format = converted_to or encoding.default_format
        if isinstance(format, str):
            size *= BYTES_PER_WEIGHT[format] / encoding.bytes_per_weight
        if match := in_layer.match(name):
            if int(match[1]) < len(layers):
                layers[int(match[1])] += size
        elif name.startswith(family.model_tensors["head"]):
            head += size
        elif "layers." not in name:  # not one of a model that is stored beside it, such as a draft head
            embedding += size
    narrowest = min(encoding.bytes_per_weight for encoding in manifest.matrix_encodings())
    return Footprint(
        layers=tuple(map(int, layers)),
        embedding=int(embedding),
        head=int(embedding if architecture.tied_head else head or embedding),
        bytes_per_weight=BYTES_PER_WEIGHT[converted_to] if converted_to else narrowest,
    )
