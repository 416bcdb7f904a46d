"""A checkpoint's bytes, for workers that cannot get them elsewhere."""

from contextlib import suppress
from functools import cached_property

import msgspec

from shardctl.shared.checkpoint.manifest import Manifest
from shardctl.shared.checkpoint.repository import TransientError, read_range
from shardctl.shared.checkpoint.sources import load_manifest, open_repository
from shardctl.shared.checkpoint.tensor_cache import TensorCache
from shardctl.shared.errors import InvalidRequestError, ModelError, OverloadedError
from shardctl.shared.models.spec import Source

# Few enough requests for the Hub, should the broker have to ask it, and short enough for a slow link.
_ANSWER_BYTES = 8 << 20


class WeightServer:
    """The answers to `Fetch` for one checkpoint: its manifest and its tensors, and no other byte of the disk."""

    def __init__(self, source: Source) -> None:
        self._repository = open_repository(source)
        self._cache = TensorCache(source)
        self._is_cached: dict[str, bool] = {}

    def read(self, file: str | None, start: int, end: int) -> bytes:
        try:
            return msgspec.json.encode(self._manifest) if file is None else self._read(file, start, end)
        except TransientError as error:
            raise OverloadedError(str(error)) from None

    @cached_property
    def _manifest(self) -> Manifest:
        return load_manifest(self._repository.source)

    def _read(self, file: str, start: int, end: int) -> bytes:
        tensors = self._manifest.tensors.items()
        found = next(((name, t) for name, t in tensors if t.file == file and t.start <= start < min(t.end, end)), None)
        if found is None:
            raise InvalidRequestError(f"The model has no tensor at byte {start:,} of {file!r:.200}.")
        name, tensor = found
        end = min(end, start + _ANSWER_BYTES)
        if not self._is_cached.get(name):  # `shardctl pull` may have brought it
            self._is_cached[name] = self._cache.has(name, tensor.size)
        if self._is_cached[name]:
            with suppress(ModelError):
                return read_range(self._cache.path(name), start - tensor.start, min(end, tensor.end) - tensor.start)
        self._repository.check_untouched()
        return b"".join(self._repository.stream(file, start, end))
