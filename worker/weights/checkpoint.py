"""Finds a checkpoint's tensors on this machine, and fetches those that are not."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from shardctl.shared.checkpoint.download import download
from shardctl.shared.checkpoint.fallback import Origin, OriginChain
from shardctl.shared.checkpoint.sources import open_container
from shardctl.shared.checkpoint.tensor_cache import TensorCache
from shardctl.shared.checkpoint.tensors import StoredTensor
from shardctl.shared.errors import ModelError
from shardctl.shared.models.spec import Source
from shardctl.shared.protocol.progress import OnProgress, Progress


class Checkpoint:
    """A checkpoint as an engine reads it: a manifest, and tensors that are fetched on request.

    A tensor comes from the model's folder or the Hugging Face cache, then the tensor cache, then the Hub, and then
    the broker. What has been fetched once needs no network again.
    """

    def __init__(
        self,
        source: Source,
        on_progress: OnProgress,
        broker: Origin | None = None,
        adapter_broker: Origin | None = None,
    ) -> None:
        """`adapter_broker` is the broker as the origin of the model's adapter."""
        self._adapter_broker = adapter_broker
        self._on_progress = on_progress
        self._cache = TensorCache(source)
        self._container = open_container(source)
        self._origins = OriginChain([self._container, broker] if broker else [self._container])
        self._fetched: dict[str, StoredTensor] = {}
        nearest = OriginChain([broker or self._container])  # the broker has read the headers already
        self.manifest = self._cache.manifest(
            self._container, nearest, lambda: on_progress(Progress("downloading", 0, 0))
        )
        self._cache.remove_other_versions()

    def open_adapter(self, source: Source, on_progress: OnProgress) -> "Checkpoint":
        """That of the model's adapter."""
        return Checkpoint(source, on_progress, self._adapter_broker)

    def fetch(self, names: Iterable[str]) -> None:
        """Ask for all at once, so that neighbours share a request and progress has one total."""
        wanted = {name: self.manifest.find(name) for name in names}
        whole_files = {file: self._whole_file(file) for file in {info.file for info in wanted.values()}}
        total = sum(info.size for info in wanted.values())
        checked = 0
        missing = {}
        for name, info in wanted.items():
            if path := whole_files[info.file]:
                self._fetched[name] = StoredTensor(name, path, info.start, info)
                continue
            self._fetched[name] = StoredTensor(name, self._cache.path(name), 0, info)
            if self._cache.has(name, info.size):
                checked += info.size
                self._on_progress(Progress("checking", checked, total))
            else:
                missing[name] = info
        if missing:
            download(self._cache, self._origins, missing, self._on_progress)

    def has(self, names: Iterable[str]) -> bool:
        """Whether all these tensors are intact on this machine, so that `fetch` would download nothing."""
        wanted = {name: self.manifest.find(name) for name in names}
        whole_files = {file for file in {info.file for info in wanted.values()} if self._whole_file(file)}
        return all(info.file in whole_files or self._cache.has(name, info.size) for name, info in wanted.items())

    def __getitem__(self, name: str) -> StoredTensor:
        """One that has been fetched."""
        return self._fetched[name]

    def _whole_file(self, name: str) -> Path | None:
        """In the model's folder or in the Hugging Face cache, unless it is cut off there."""
        with suppress(ModelError, OSError):
            path = self._container.repository.find(name)
            end = max(info.end for info in self.manifest.tensors.values() if info.file == name)
            return path if path and path.stat().st_size >= end else None
        return None
