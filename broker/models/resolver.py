"""Finds the models that operators order, and settles how each is served."""

from collections import Counter
from typing import Any

from msgspec.structs import replace

from shardctl.broker.core.interfaces import PinnedModel
from shardctl.broker.models.weight_server import WeightServer
from shardctl.broker.text.prompts import PromptReader
from shardctl.broker.text.tokenizer import Tokenizer
from shardctl.shared.checkpoint.manifest import Manifest
from shardctl.shared.checkpoint.repository import open_repository, pin
from shardctl.shared.checkpoint.safetensors import FLOAT_DTYPES
from shardctl.shared.checkpoint.tensor_cache import load_manifest
from shardctl.shared.errors import InvalidRequestError, ModelError
from shardctl.shared.models.architecture import Architecture
from shardctl.shared.models.config import FAMILIES, parse_config
from shardctl.shared.models.spec import BYTES_PER_WEIGHT, Footprint, Model, ServedDtype, Source
from shardctl.shared.models.tensor_parallel import most_ranks
from shardctl.shared.protocol.options import ServeOptions

# Models are trained for up to a million tokens, whose KV cache would outweigh them.
DEFAULT_CONTEXT = 8192


class CheckpointResolver:
    def describe(self, order: ServeOptions, pinned: PinnedModel | None = None) -> Model:
        if pinned:
            # MLX's formats cannot be asked for: a checkpoint is served in them because it is stored in them.
            wanted = "auto" if pinned.dtype in ("mlx4", "mlx8") else pinned.dtype
            order = replace(order, dtype=wanted, context=pinned.context, kv_tokens=pinned.kv_tokens)
        manifest = load_manifest(pinned.source if pinned else pin(order.name, order.revision))
        architecture = parse_config(manifest.config)
        context = order.context or min(_natural_context(architecture), order.kv_tokens or DEFAULT_CONTEXT)
        if context > architecture.max_context:
            raise InvalidRequestError(
                f"--context is {context:,}, but {order.name} takes at most {architecture.max_context:,} tokens."
            )
        kv_tokens = order.kv_tokens or 2 * context
        if kv_tokens < context:
            raise InvalidRequestError(f"--kv-tokens is {kv_tokens:,}, which cannot hold one context of {context:,}.")
        most = most_ranks(architecture) if architecture.family in FAMILIES else 1
        if (order.tensor_parallel or 1) > most:
            raise InvalidRequestError(
                f"--tensor-parallel is {order.tensor_parallel}, but {order.name} divides among {most} at most: it has "
                f"{architecture.kv_heads} key-value heads and an MLP of {architecture.mlp:,}."
            )
        stored = _stored_dtype(manifest)
        dtype = stored if order.dtype == "auto" else order.dtype
        is_predictable = architecture.family in FAMILIES and dtype not in ("mlx4", "mlx8")
        scale = BYTES_PER_WEIGHT[dtype] / BYTES_PER_WEIGHT[stored]
        measured = None if is_predictable else _measure(manifest, architecture, scale)
        return Model(manifest.source, architecture, dtype, context, kv_tokens, measured)

    def reader(self, model: Model) -> PromptReader:
        return PromptReader(model, Tokenizer(open_repository(model.source)))

    def supplier(self, source: Source) -> WeightServer:
        return WeightServer(source)


def _natural_context(a: Architecture) -> int:
    """Past its original context, longrope changes every position's rotation, so that has to be asked for."""
    return min(a.max_context, DEFAULT_CONTEXT, a.rope.original_context if a.rope.kind == "longrope" else a.max_context)


def _stored_dtype(manifest: Manifest) -> ServedDtype:
    """From the tensors themselves, since configs can be wrong. Only float32 holds a mix of floats without loss."""
    kinds = sorted({tensor.dtype for tensor in manifest.tensors.values() if len(tensor.shape) == 2})
    quantisation: dict[str, Any] = (
        manifest.config.get("quantization") or manifest.config.get("quantization_config") or {}
    )
    if "U32" in kinds:
        return "mlx8" if quantisation.get("bits") == 8 else "mlx4"
    floats = [FLOAT_DTYPES[kind] for kind in kinds if kind in FLOAT_DTYPES]
    if not floats:
        stored = " and ".join(kinds) or "nothing"
        raise ModelError(f"The weights of {manifest.source.location} are stored as {stored}, which is not supported.")
    return floats[0] if len(floats) == 1 else "f32"


def _measure(manifest: Manifest, a: Architecture, scale: float) -> Footprint:
    """Every layer is taken to be as large as the largest."""
    layers, others = Counter[str](), Counter[str]()
    for name, tensor in manifest.tensors.items():
        _, is_in_layer, rest = name.partition("layers.")
        if is_in_layer:
            layers[rest.partition(".")[0]] += tensor.size
        else:
            others["head" if name.startswith("lm_head") else "embedding"] += tensor.size
    head = others["embedding"] if a.tied_head else others["head"] or others["embedding"]
    return Footprint(*(int(size * scale) for size in (max(layers.values(), default=0), others["embedding"], head)))
