"""The settings that lie in files beside a config.json: how pictures are prepared, and how texts are pooled."""

from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

import msgspec
from msgspec import Struct

from shardctl.shared.checkpoint.repository import Repository, read_any_json
from shardctl.shared.errors import ModelError
from shardctl.shared.models.config import Config

MODULES = "modules.json"
_ENCODERS = ("bert", "roberta", "xlm-roberta")


class _Module(Struct):
    """An entry of modules.json."""

    type: str
    path: str = ""


def pooling_settings(repository: Repository, config: Mapping[str, Any]) -> dict[str, Any]:
    """For the config of a model that embeds or reranks. A key is absent if its files are."""
    files = _sentence_transformers(repository)
    settings: dict[str, Any] = {}
    if files:  # config.json may have a section of that name too
        settings["sentence_transformers"] = Config(config).section("sentence_transformers") | files
    if config.get("model_type") in _ENCODERS or "pooling" in files:
        settings["model_max_length"] = _model_max_length(repository)
    return {key: value for key, value in settings.items() if value}


def picture_settings(repository: Repository) -> dict[str, Any]:
    """For the config of a model that sees. As in transformers, the processor's section comes before the older file."""
    processor = repository.json("processor_config.json")
    section = processor.get("image_processor")
    own = {key: value for key, value in processor.items() if not isinstance(value, dict) and key != "chat_template"}
    settings = (section if isinstance(section, dict) else repository.json("preprocessor_config.json")) | own
    return {"image_processor": settings} if settings else {}


def _model_max_length(repository: Repository) -> int | None:
    """A tokenizer without a limit says 1e30, which no message could carry."""
    length = repository.json("tokenizer_config.json").get("model_max_length")
    return int(length) if isinstance(length, int | float) and 0 < length < 2**31 else None


def _sentence_transformers(repository: Repository) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    files = {"config": "sentence_bert_config.json", "model": "config_sentence_transformers.json"}
    if repository.has(MODULES):
        called = f"{MODULES} of {repository.source.location}"
        settings["modules"] = read_any_json(repository.fetch(MODULES), called)
        if pooling := _pooling_file(settings["modules"], called):
            files["pooling"] = pooling
    return settings | {key: repository.json(name) for key, name in files.items() if repository.has(name)}


def _pooling_file(listed: object, called: str) -> str | None:
    try:
        modules = msgspec.convert(listed, list[_Module])
    except msgspec.ValidationError as error:
        raise ModelError(f"{called} is not valid: {error}.") from None
    for module in modules:
        if module.type.rpartition(".")[2] == "Pooling":
            folder = PurePosixPath(module.path)
            if folder.is_absolute() or ".." in folder.parts:
                raise ModelError(f"{called} names the folder {module.path!r:.80}, which is outside the checkpoint.")
            return str(folder / "config.json")
    return None
