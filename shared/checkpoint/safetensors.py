"""Checkpoints as transformers and MLX save them."""

import logging
import re
from collections.abc import Callable
from functools import partial

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from shardctl.shared.checkpoint.container import Container, TokenizerFiles
from shardctl.shared.checkpoint.manifest import Manifest, is_in_tower
from shardctl.shared.checkpoint.repository import TransientError
from shardctl.shared.checkpoint.side_files import MODULES, picture_settings, pooling_settings
from shardctl.shared.checkpoint.tensors import TensorInfo, find_overlap
from shardctl.shared.errors import ModelError

log = logging.getLogger(__name__)

_INDEX = "model.safetensors.index.json"
_WEIGHTS_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors")
_CONFIGS = ("config.json", "generation_config.json")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
_PROCESSOR_FILES = ("chat_template.json", "processor_config.json")

_LANGUAGE_MODEL = re.compile(r"^(?:language_model\.|(model\.)(?:language|text)_model\.)")
# Sound is not supported, and old BERT files hold a list of the positions that is no weight.
_UNUSED = re.compile(r"(?:model\.)?(?:audio_tower|embed_audio)\.|.*embeddings\.position_ids$")

_MAX_HEADER_BYTES = 100_000_000


class SafetensorsContainer(Container):
    """One or more safetensors files, beside a config.json and the tokenizer's files."""

    def manifest(self) -> Manifest:
        repository = self.repository
        if "adapter_config.json" in repository.files and not any(map(_WEIGHTS_FILE.fullmatch, repository.files)):
            raise ModelError(
                f"{repository.source.location} is a LoRA adapter, not a model. Name its base model, and give this "
                "as --adapter."
            )
        if "config.json" not in repository.files:
            raise ModelError(
                f"{repository.source.location} has no config.json. shardctl reads checkpoints as transformers saves "
                "them, and GGUF files."
            )
        config = repository.json("config.json")
        tensors: dict[str, TensorInfo] = {}
        for name in self._weight_files():
            tensors |= read_header(name, repository.files[name], partial(self._read, name))
        manifest = Manifest(repository.source, config | pooling_settings(repository, config), _renamed(tensors))
        if manifest.tower_tensors:
            return self._with_picture_settings(manifest)
        return replace(manifest, is_complete=self.may_be_incomplete(manifest))

    def may_be_incomplete(self, manifest: Manifest) -> bool:
        has_sections = bool(manifest.config.keys() & {"vision_config", "sentence_transformers"})
        return has_sections or manifest.is_named_like_an_embedder or self.repository.is_known_to_have(MODULES)

    def tokenizer_files(self) -> TokenizerFiles:
        repository = self.repository
        if "tokenizer.json" not in repository.files:
            raise ModelError(
                f"{repository.source.location} has no tokenizer.json. Save its tokenizer again with a current "
                "transformers."
            )
        paths = [repository.fetch(name) for name in (*_TOKENIZER_FILES, *_CONFIGS) if name in repository.files]
        end_tokens: set[int] = set()
        config, generation_config = map(repository.json, _CONFIGS)
        for settings in (config, config.get("text_config"), generation_config):
            stated = settings.get("eos_token_id") if isinstance(settings, dict) else None
            tokens = stated if isinstance(stated, list) else [stated]
            end_tokens.update(token for token in tokens if isinstance(token, int))
        return TokenizerFiles(paths[0].parent, frozenset(end_tokens), generation_config, self._processor_template())

    def _with_picture_settings(self, manifest: Manifest) -> Manifest:
        """If they cannot be read, the language model still serves, and they are tried again the next time."""
        try:
            return replace(manifest, config=manifest.config | picture_settings(self.repository), is_complete=True)
        except TransientError:
            raise
        except ModelError as error:
            log.warning("%s The vision tower is left out.", error)
            return replace(manifest, tensors=manifest.language_tensors)

    def _processor_template(self) -> str | None:
        for name in _PROCESSOR_FILES:
            if isinstance(template := self.repository.json(name).get("chat_template"), str):
                return template
        return None

    def _weight_files(self) -> list[str]:
        files = self.repository.files
        location = self.repository.source.location
        weight_map = self.repository.json(_INDEX).get("weight_map", {})
        if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
            raise ModelError(f"{_INDEX} of {location} does not map tensors to files. Download it again.")
        names = sorted(set(weight_map.values()))
        if not any(name in files for name in names):
            # There is no index, or a converter has left that of the original beside files of its own.
            names = sorted(filter(_WEIGHTS_FILE.fullmatch, files)) or names or ["model.safetensors"]
        for name in names:
            if name not in files:
                raise ModelError(f"{location} has no {name}. shardctl reads safetensors checkpoints.")
        return names

    def _read(self, name: str, start: int, end: int) -> bytes:
        return b"".join(self.stream(name, start, end))


class _HeaderEntry(Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def read_header(file: str, size: int, read: Callable[[int, int], bytes]) -> dict[str, TensorInfo]:
    """List the tensors of a file of `size` bytes, given `read(start, end)`. The library's reader hides the offsets."""
    data_start = 8 + int.from_bytes(read(0, 8), "little") if size >= 8 else 0
    if not 8 < data_start <= min(size, _MAX_HEADER_BYTES):
        raise ModelError(f"{file} is cut off or is not a safetensors file. Download it again.")
    try:
        header = msgspec.json.decode(read(8, data_start), type=dict[str, msgspec.Raw])
        header.pop("__metadata__", None)
        entries = {name: msgspec.json.decode(entry, type=_HeaderEntry) for name, entry in header.items()}
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ModelError(f"{file} has a corrupt header ({error}). Download it again.") from None
    tensors = {}
    for name, entry in entries.items():
        start, end = (data_start + offset for offset in entry.data_offsets)
        if end > size:
            raise ModelError(f"{file} is cut off: {name} ends at byte {end:,} of {size:,}. Download it again.")
        info = TensorInfo(file=file, dtype=entry.dtype, shape=entry.shape, start=start, end=end)
        if start < data_start or not info.size_matches_shape:
            raise ModelError(f"{file} has a corrupt header: the size of {name} does not match its shape.")
        tensors[name] = info
    if overlap := find_overlap(tensors):
        raise ModelError(f"{file} has a corrupt header: {' and '.join(overlap)} overlap. Download it again.")
    return tensors


def _renamed(tensors: dict[str, TensorInfo]) -> dict[str, TensorInfo]:
    return {_name_in_manifest(name): info for name, info in tensors.items() if not _UNUSED.match(name)}


def _name_in_manifest(name: str) -> str:
    if is_in_tower(bare := name.removeprefix("model.")):
        return bare
    name = name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
    return _LANGUAGE_MODEL.sub(r"\1", name)
