"""Finds a checkpoint's tensors on this machine, and fetches those that are not."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.checkpoint.download import download
from shardctl.shared.checkpoint.fallback import Origin, OriginChain
from shardctl.shared.checkpoint.repository import open_repository, read_range
from shardctl.shared.checkpoint.safetensors import TensorInfo
from shardctl.shared.checkpoint.tensor_cache import TensorCache
from shardctl.shared.errors import ModelError
from shardctl.shared.models.spec import Source
from shardctl.shared.protocol.progress import OnProgress, Progress

_ELEMENTS = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "U32": "<u4"}


@dataclass(frozen=True)
class StoredTensor:
    """Its bytes begin at `offset` in `path`. Rows run along the last axis, except that a vector has rows of one."""

    path: Path
    offset: int
    info: TensorInfo

    def raw(self, start: int = 0, end: int | None = None) -> NDArray[Any]:
        """Those rows as they are stored, with bfloat16 as uint16."""
        element = np.dtype(_ELEMENTS[self.info.dtype])
        row_shape = self.info.shape[1:][-1:]
        row_bytes = element.itemsize * (row_shape[0] if row_shape else 1)
        stop = self.info.size if end is None else min(end * row_bytes, self.info.size)
        content = read_range(self.path, self.offset + start * row_bytes, self.offset + stop)
        return np.frombuffer(content, element).reshape(-1, *row_shape)

    def floats(self, start: int = 0, end: int | None = None) -> NDArray[np.float32]:
        """Widening is exact."""
        raw = self.raw(start, end)
        if self.info.dtype == "BF16":
            return np.asarray(np.left_shift(raw, 16, dtype=np.uint32).view(np.float32))
        return raw.astype(np.float32)


class Checkpoint:
    """Tries this machine, then the Hub, then `relay`. What it has fetched once it never needs the network for again."""

    def __init__(self, source: Source, on_progress: OnProgress, relay: Origin | None = None) -> None:
        self.source = source
        self._on_progress = on_progress
        self._store = TensorCache(source)
        self._repository = open_repository(source)
        self._origins = OriginChain([self._repository, relay] if relay else [self._repository])
        self._fetched: dict[str, StoredTensor] = {}
        nearest = OriginChain([relay or self._repository])  # the broker has read the headers already
        self.manifest = self._store.manifest(nearest, lambda: on_progress(Progress("downloading", 0, 0)))

    def info(self, name: str) -> TensorInfo:
        info = self.manifest.tensors.get(name)
        if info is None:
            raise ModelError(f"{self.source.location} has no tensor {name}, which its config.json calls for.")
        if info.dtype not in _ELEMENTS:
            raise ModelError(f"{name} in {self.source.location} is stored as {info.dtype}, which is not supported.")
        return info

    def fetch(self, names: Iterable[str]) -> None:
        """Ask for all at once, so that neighbours share a request and progress has one total."""
        wanted = {name: self.info(name) for name in names}
        files = {file: self._whole_file(file) for file in {info.file for info in wanted.values()}}
        missing, checked, total = {}, 0, sum(info.size for info in wanted.values())
        for name, info in wanted.items():
            if whole := files[info.file]:
                self._fetched[name] = StoredTensor(whole, info.start, info)
                continue
            self._fetched[name] = StoredTensor(self._store.path(name), 0, info)
            if self._store.has(name, info.size):
                checked += info.size
                self._on_progress(Progress("checking", checked, total))
            else:
                missing[name] = info
        if missing:
            download(self._store, self._origins, missing, self._on_progress)

    def __getitem__(self, name: str) -> StoredTensor:
        """One that has been fetched."""
        return self._fetched[name]

    def _whole_file(self, name: str) -> Path | None:
        """In the model's folder or in the Hugging Face cache, unless it is cut off there."""
        with suppress(ModelError, OSError):
            path = self._repository.find(name)
            end = max(info.end for info in self.manifest.tensors.values() if info.file == name)
            return path if path and path.stat().st_size >= end else None
        return None
