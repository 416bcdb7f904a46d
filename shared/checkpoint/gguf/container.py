"""A model in one GGUF file, or in a split set of them."""

import zlib
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from shardctl.shared.atomic_write import atomic_write
from shardctl.shared.checkpoint.container import Container, TokenizerFiles
from shardctl.shared.checkpoint.gguf import tokenizer
from shardctl.shared.checkpoint.gguf.file_names import parts_of
from shardctl.shared.checkpoint.gguf.header import Header, header_of
from shardctl.shared.checkpoint.gguf.translation import translate
from shardctl.shared.checkpoint.manifest import Manifest
from shardctl.shared.checkpoint.repository import Repository
from shardctl.shared.checkpoint.tensor_cache import TensorCache, trailer
from shardctl.shared.checkpoint.tensors import TensorInfo
from shardctl.shared.errors import ModelError

_TRAILER_BYTES = len(trailer(0))


class GgufContainer(Container):
    """A GGUF file with any further parts. Only the first has the metadata, which includes the tokenizer."""

    def __init__(self, repository: Repository, file: str) -> None:
        super().__init__(repository)
        self._parts = parts_of(file)
        # So that the tokenizer needs no second download of the header, and no network on the next start.
        self._metadata_path = TensorCache(repository.source).folder / "metadata.bin"

    def manifest(self) -> Manifest:
        header = self._joined_header()
        manifest = translate(self.repository.source, header, self._read)
        self._store_metadata(header.metadata)
        return replace(manifest, is_complete="sentence_transformers" in manifest.config)

    def may_be_incomplete(self, manifest: Manifest) -> bool:
        """Qwen3's embedders used to be taken for the model that they were made from."""
        if manifest.config.get("model_type") != "qwen3":
            return False
        return bool((self._stored_metadata() or {}).get("qwen3.pooling_type"))

    def tokenizer_files(self) -> TokenizerFiles:
        return tokenizer.tokenizer_files(self.metadata(), self.repository.source.location)

    def metadata(self) -> dict[str, Any]:
        metadata = self._stored_metadata()
        if metadata is None:
            metadata = self._header(self._parts[0]).metadata
            self._store_metadata(metadata)
        return metadata

    def _joined_header(self) -> Header:
        """The first part's metadata, with the tensors of all."""
        headers = [self._header(part) for part in self._parts]
        tensors: dict[str, TensorInfo] = {}
        for number, (part, header) in enumerate(zip(self._parts, headers, strict=True)):
            stated_count = header.metadata.get("split.count") or 1  # a set that has been merged says 0
            stated_number = header.metadata.get("split.no", 0)
            if (stated_number, stated_count) != (number, len(headers)):
                raise ModelError(
                    f"{part} says that it is one of {stated_count!s:.20} parts, and not the one that its name says. "
                    "Keep all parts together, named like NAME-00001-of-00003.gguf."
                )
            if repeated := tensors.keys() & header.tensors.keys():
                raise ModelError(f"{part} repeats {min(repeated):.80} of an earlier part. Download them again.")
            tensors |= header.tensors
        return Header(headers[0].metadata, tensors)

    def _header(self, part: str) -> Header:
        if part not in self.repository.files:
            raise ModelError(f"{self.repository.source.location} lacks its part {part}.")
        return header_of(self.repository, part)

    def _read(self, info: TensorInfo) -> bytes:
        return b"".join(self.stream(info.file, info.start, info.end))

    def _stored_metadata(self) -> dict[str, Any] | None:
        with suppress(OSError, ValueError):
            stored = self._metadata_path.read_bytes()
            encoded = stored[:-_TRAILER_BYTES]
            if stored.endswith(trailer(zlib.crc32(encoded))):
                return msgspec.msgpack.decode(encoded, type=dict[str, Any])
        return None

    def _store_metadata(self, metadata: dict[str, Any]) -> None:
        encoded = msgspec.msgpack.encode(metadata)
        with suppress(OSError), atomic_write(self._metadata_path) as file:  # a failure only means reading it again
            file.write(encoded + trailer(zlib.crc32(encoded)))
