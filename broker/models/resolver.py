"""Finds the models that operators ask for, and settles how each is served."""

import logging
from pathlib import Path

from msgspec.structs import replace

from shardctl.broker.core.interfaces import PinnedModel
from shardctl.broker.models import stored_matrices
from shardctl.broker.models.vocabularies import check_same_vocabulary
from shardctl.broker.models.weight_server import WeightServer
from shardctl.broker.text.opening import open_prompt_reader
from shardctl.broker.text.prompts import PromptReader
from shardctl.shared.checkpoint.folder import gguf_files_in
from shardctl.shared.checkpoint.manifest import Manifest
from shardctl.shared.checkpoint.mmproj_choice import manifest_with_mmproj
from shardctl.shared.checkpoint.pair import without_mmproj
from shardctl.shared.checkpoint.peft.fitting import check_adaptable, fit_adapter
from shardctl.shared.checkpoint.repository import read_json
from shardctl.shared.checkpoint.sources import load_manifest, pin, pin_adapter
from shardctl.shared.errors import InvalidRequestError, ModelError
from shardctl.shared.models.adapter import Adapter
from shardctl.shared.models.architecture import Architecture
from shardctl.shared.models.dtypes import is_dtype
from shardctl.shared.models.spec import CONTEXTS_IN_CACHE, Model, Source
from shardctl.shared.models.tensor_parallel import MAX_RANKS
from shardctl.shared.protocol.options import ServeOptions

log = logging.getLogger(__name__)

# Models are trained for up to a million tokens, whose KV cache would outweigh them.
DEFAULT_CONTEXT = 32_768
# Where memory is short, the planner falls back to these.
FALLBACK_CONTEXTS = (16_384, 8192)
# An encoder caches nothing, so its `kv_tokens` only bounds the texts that are admitted at once.
_ENCODER_CONTEXTS = 64
_ENCODER_TOKENS = 32_768


class CheckpointResolver:
    """The core's `ModelResolver`, for real checkpoints. Its methods may wait for the disk and the network."""

    def describe(self, options: ServeOptions, pinned: PinnedModel | None = None) -> Model:
        source = pinned.source if pinned else pin(options.name, options.revision)
        manifest = load_manifest(without_mmproj(source))
        try:
            manifest = manifest_with_mmproj(source, options.mmproj) or manifest
        except ModelError as error:
            return _as_text_alone(describe_manifest(manifest, options, pinned), options, error)
        return describe_manifest(manifest, options, pinned)

    def describe_draft(self, options: ServeOptions, target: Model, *, is_trusted: bool = False) -> Model:
        """Floats are served in 8 bits, which guess as well and take half the time."""
        if target.architecture.pooling:
            raise InvalidRequestError(
                f"{options.name} generates no text, so it takes no draft model. Leave out --draft."
            )
        manifest = load_manifest(pin(options.draft, None))
        architecture = manifest.architecture()
        if architecture.pooling:
            raise InvalidRequestError(f"{options.draft} generates no text, so it cannot be a draft model.")
        context = min(target.context, architecture.max_context)
        own = ServeOptions(options.draft, context=context, mmproj="off")
        draft = describe_manifest(manifest, own)
        if draft.dtype in ("f32", "f16", "bf16"):
            draft = describe_manifest(manifest, replace(own, dtype="q8"))
        if not is_trusted:
            check_same_vocabulary(options.draft, draft, options.name, target)
        return replace(draft, drafts_for=options.id, contexts=_contexts(ServeOptions(options.draft), context))

    def open_tokenizer(self, model: Model) -> PromptReader:
        return open_prompt_reader(model)

    def weight_source(self, source: Source) -> WeightServer:
        return WeightServer(source)


def describe_manifest(manifest: Manifest, options: ServeOptions, pinned: PinnedModel | None = None) -> Model:
    """One without tensors gives a model that can be planned, but not loaded."""
    architecture = manifest.architecture()
    context, kv_tokens = _cache_sizes(options, architecture, pinned)
    _check_ranks(options, architecture)
    matrices = stored_matrices.find(manifest, architecture)
    dtype = pinned.dtype if pinned else options.dtype
    if dtype == "auto":
        dtype = stored_matrices.served_dtype(matrices)
    contexts = () if architecture.is_encoder else _contexts(options, context)
    model = Model(manifest.source, architecture, dtype, context, kv_tokens, contexts=contexts)
    if options.adapter:
        adapter = pinned.adapter if pinned and pinned.adapter else pin_adapter(options.adapter)
        model = replace(model, adapter=open_adapter(adapter, manifest))
    if options.mmproj != "off" and not architecture.pooling:
        model = _with_tower(model, manifest, options)
    if options.dtype == "auto":
        model = replace(model, widened=stored_matrices.widenings(matrices))
    if not is_dtype(dtype):
        model = replace(model, kept_encodings=frozenset(matrix.held_format.name for matrix in matrices))
    if architecture.delegated_to and manifest.tensors:
        return replace(model, measured=stored_matrices.delegated_footprint(manifest, architecture, dtype))
    return model if is_dtype(dtype) else replace(model, measured=stored_matrices.footprint(matrices, architecture))


def open_adapter(source: Source, base: Manifest) -> Adapter:
    """Raises, with the cause, unless it can be served on that model."""
    check_adaptable(base.architecture())
    return fit_adapter(load_manifest(source), base)


def read_config_alone(name: str) -> Manifest | None:
    """A manifest without tensors, if the name is that of a config, or of a folder with a config but no weights."""
    path = Path(name).expanduser()
    if path.is_dir() and not (any(path.glob("*.safetensors")) or gguf_files_in(path)):
        path /= "config.json"
    if path.suffix != ".json" or not path.is_file():
        return None
    return Manifest(Source(name, version=""), read_json(path, str(path)), tensors={})


def _with_tower(model: Model, manifest: Manifest, options: ServeOptions) -> Model:
    try:
        tower = manifest.tower()
        context = min(model.contexts, default=model.context)
        if tower and tower.is_bidirectional and context <= tower.max_rows:
            raise InvalidRequestError(
                f"A picture takes up to {tower.max_rows:,} tokens, so it needs a --context longer than {context:,}."
            )
    except (ModelError, InvalidRequestError) as error:
        return _as_text_alone(model, options, error)
    return replace(model, tower=tower)


def _as_text_alone(model: Model, options: ServeOptions, cause: Exception) -> Model:
    """A tower that cannot run does not keep the model from serving, unless the operator has named it."""
    if options.mmproj != "auto":
        raise cause
    log.warning("%s takes no pictures. %s", options.name, cause)
    return replace(model, tower_problem=str(cause))


def _cache_sizes(options: ServeOptions, architecture: Architecture, pinned: PinnedModel | None) -> tuple[int, int]:
    """The context, and the tokens in the KV cache."""
    # The shortest fallback used to be the default. A model that is remembered with it gets today's.
    if pinned and pinned.context != FALLBACK_CONTEXTS[-1]:
        return pinned.context, pinned.kv_tokens
    usual = architecture.max_context if architecture.is_encoder else min(architecture.short_context, DEFAULT_CONTEXT)
    context = options.context or min(usual, options.kv_tokens or usual)
    if context > architecture.max_context:
        raise InvalidRequestError(
            f"--context is {context:,}, but {options.name} takes at most {architecture.max_context:,} tokens."
        )
    kv_tokens = options.kv_tokens or _default_kv_tokens(architecture, context)
    if kv_tokens < context:
        raise InvalidRequestError(f"--kv-tokens is {kv_tokens:,}, which cannot hold one context of {context:,}.")
    return context, kv_tokens


def _default_kv_tokens(architecture: Architecture, context: int) -> int:
    if architecture.is_encoder:
        return max(context, min(_ENCODER_CONTEXTS * context, _ENCODER_TOKENS))
    return CONTEXTS_IN_CACHE * context


def _contexts(options: ServeOptions, full: int) -> tuple[int, ...]:
    """There is no choice if the operator has set the context, or the size of the cache, which is what takes memory."""
    shorter = [context for context in FALLBACK_CONTEXTS if context < full]
    return (full, *shorter) if shorter and not (options.context or options.kv_tokens) else ()


def _check_ranks(options: ServeOptions, architecture: Architecture) -> None:
    most = architecture.max_ranks
    if (options.tensor_parallel or 1) <= most:
        return
    narrowest = min(architecture.blocks, key=lambda block: block.max_ranks)
    if architecture.delegated_to:
        cause = f"Only the {architecture.delegated_to} engine runs {architecture.family}, and it cannot slice it."
    elif most == MAX_RANKS:
        cause = "No model divides among more."
    else:
        cause = f"Its {narrowest.kind} block sets that limit: {narrowest.rank_rule}."
    raise InvalidRequestError(
        f"--tensor-parallel is {options.tensor_parallel}, but {options.name} divides among {most} at most. {cause}"
    )
