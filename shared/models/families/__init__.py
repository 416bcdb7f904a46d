"""The families of models, a file each. Every `Family` in this folder is found by itself."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from msgspec.structs import replace

from shardctl.shared.errors import ModelError
from shardctl.shared.models.architecture import Architecture
from shardctl.shared.models.family import Family
from shardctl.shared.models.sentence_transformers import SentenceSettings
from shardctl.shared.subclasses import subclasses_in

# Multimodal checkpoints whose `text_config` names its own family, which is Llama by default.
_AROUND_ANY_FAMILY = ("idefics3", "smolvlm")


@cache
def families() -> dict[str, type[Family]]:
    """By `model_type`."""
    found: dict[str, type[Family]] = {}
    for family in subclasses_in(__name__, Family):
        for name in family.model_types:
            assert name not in found, f"two families claim the model_type {name}"
            found[name] = family
    return found


def family_of(config: Mapping[str, Any]) -> Family:
    """The family of a checkpoint's language model, holding that model's settings."""
    model_type = config.get("model_type")
    if model_type in _AROUND_ANY_FAMILY and isinstance(config.get("text_config"), dict):
        inner = {**config, "model_type": "llama", "text_config": None, **config["text_config"]}
        return family_of(inner | {"tie_word_embeddings": config.get("tie_word_embeddings")})  # the head lies outside
    for name, family in families().items():
        if model_type and model_type == family.multimodal_type and isinstance(config.get("text_config"), dict):
            return family({**config, **config["text_config"], "model_type": name})
        if model_type in (name, *family.other_types):
            return family({**config, "model_type": name})
    raise ModelError(f"The architecture {model_type!r} is not supported. Supported: {_listing()}.")


def read_architecture(config: Mapping[str, Any]) -> Architecture:
    """Raises, with the cause, if the config describes nothing that can run."""
    family = family_of(config)
    try:
        family.check()
        architecture = family.architecture()
        return architecture if family.is_encoder else _with_pooling(architecture, SentenceSettings(family.config))
    except (TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise ModelError(f"config.json is not valid: {error}.") from None


def _with_pooling(decoder: Architecture, settings: SentenceSettings) -> Architecture:
    """A decoder embeds if its sentence-transformers files say so."""
    if not settings.pools:
        return decoder
    pooling = settings.embedder(decoder.hidden)
    if pooling.mode != "last":
        raise ModelError(f"The pooling mode {pooling.mode} is not supported for {decoder.family}, only lasttoken is.")
    return replace(decoder, pooling=pooling, max_context=settings.max_length(decoder.max_context))


def _listing() -> str:
    by_engine: dict[str | None, list[str]] = {None: []}
    for name, family in families().items():
        by_engine.setdefault(family.delegated_to, []).append(name)
    everywhere = ", ".join(by_engine.pop(None))
    others = [f"and by {engine} workers, {', '.join(names)}" for engine, names in by_engine.items()]
    return "; ".join([everywhere, *others])
