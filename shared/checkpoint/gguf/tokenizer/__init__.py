"""A GGUF file's own tokenizer and chat templates, rewritten as the files that transformers reads."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from shardctl.shared.atomic_write import atomic_write
from shardctl.shared.checkpoint.container import TokenizerFiles
from shardctl.shared.checkpoint.gguf.tokenizer.encoders import encoder_tokenizer_json
from shardctl.shared.checkpoint.gguf.tokenizer.tokenizer_json import adds_bos, tokenizer_json
from shardctl.shared.checkpoint.gguf.tokenizer.vocabulary import EncoderVocabulary, GgufVocabulary, read_vocabulary
from shardctl.shared.errors import ModelError
from shardctl.shared.paths import cache_folder

FORMAT = 1  # raise it when the same metadata would give other files

_TEMPLATE = "tokenizer.chat_template"
# transformers' name for each option under `general.sampling`.
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def tokenizer_files(metadata: Mapping[str, Any], name: str) -> TokenizerFiles:
    """Write the tokenizer in a GGUF header to the cache, unless it is there. `name` is the model's, for errors.

    The folder is named by its contents, so every quantisation of a model shares it.
    """
    vocabulary = read_vocabulary(metadata, name)
    config = _tokenizer_config(vocabulary, metadata)
    digest = hashlib.sha256(msgspec.msgpack.encode([vocabulary, config])).hexdigest()[:32]
    folder = cache_folder() / "tokenizers" / f"{FORMAT}-{digest}"
    if not (folder / "tokenizer.json").is_file():
        _write(folder / "tokenizer.json", _tokenizer_json(vocabulary))
    if not (folder / "tokenizer_config.json").is_file():
        _write(folder / "tokenizer_config.json", config)
    return TokenizerFiles(folder, vocabulary.end_tokens(), _generation_config(metadata))


def _tokenizer_json(vocabulary: GgufVocabulary) -> dict[str, Any]:
    if isinstance(vocabulary, EncoderVocabulary):
        return encoder_tokenizer_json(vocabulary)
    return tokenizer_json(vocabulary)


def _tokenizer_config(vocabulary: GgufVocabulary, metadata: Mapping[str, Any]) -> dict[str, Any]:
    named = {"bos_token": vocabulary.bos_token_id, "eos_token": vocabulary.eos_token_id}
    config: dict[str, Any] = {key: vocabulary.tokens[token] for key, token in named.items() if token is not None}
    templates = _chat_templates(metadata)
    if not isinstance(vocabulary, EncoderVocabulary) and adds_bos(vocabulary):
        templates = {name: _with_bos(template, config["bos_token"]) for name, template in templates.items()}
    if templates.keys() == {"default"}:
        config["chat_template"] = templates["default"]
    elif templates:
        config["chat_template"] = [{"name": name, "template": template} for name, template in templates.items()]
    return config


def _chat_templates(metadata: Mapping[str, Any]) -> dict[str, str]:
    """The templates by name. transformers takes `tool_use` for a chat with tools, and `default` for any other."""
    templates = {}
    for key, template in metadata.items():
        if f"{key}.".startswith(f"{_TEMPLATE}.") and isinstance(template, str) and template:
            templates[key[len(_TEMPLATE) + 1 :] or "default"] = template
    if "tool_use" in templates:
        templates.setdefault("default", templates["tool_use"])
    return templates


def _with_bos(template: str, bos: str) -> str:
    """llama.cpp begins a chat with this token itself, so some publishers take it out of the template."""
    return template if "bos_token" in template or bos in template else "{{ bos_token }}" + template


def _generation_config(metadata: Mapping[str, Any]) -> dict[str, Any]:
    config = {}
    for key, option in _SAMPLING.items():
        value = metadata.get(f"general.sampling.{key}")
        if isinstance(value, float):
            config[option] = float(f"{value:.7g}")  # 0.6 was stored in 32 bits, as 0.60000002
        elif value is not None:
            config[option] = value
    return config


def _write(path: Path, contents: dict[str, Any]) -> None:
    try:
        with atomic_write(path, sync=True) as file:
            file.write(msgspec.json.encode(contents))
    except OSError as error:
        raise ModelError(
            f"Cannot write a tokenizer to {path.parent}: {error.strerror or error}. Make room there, or set "
            "SHARDCTL_HOME to another folder."
        ) from None
