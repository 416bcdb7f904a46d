"""What this machine keeps of a checkpoint: its manifest, the tensors that were fetched, and converted weights."""

import hashlib
import logging
import re
import shutil
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from shardctl.shared.atomic_write import atomic_write
from shardctl.shared.checkpoint.container import Container
from shardctl.shared.checkpoint.fallback import OriginChain
from shardctl.shared.checkpoint.manifest import Manifest, is_in_tower
from shardctl.shared.checkpoint.pair import paired, without_mmproj
from shardctl.shared.checkpoint.repository import read_range, stream_file
from shardctl.shared.checkpoint.tensors import find_overlap
from shardctl.shared.errors import ModelError
from shardctl.shared.models.spec import Source
from shardctl.shared.paths import cache_folder, matching

log = logging.getLogger(__name__)

FORMAT = 1

# After a tensor's bytes: a magic string, the format's version and a CRC-32.
_TRAILER = struct.Struct("<8sII")


# Unknown fields are refused, or damage to the word "checksum" would turn the check off.
class _StoredManifest(Struct, forbid_unknown_fields=True):
    format: int
    manifest: msgspec.Raw
    checksum: int | None = None  # the CRC-32 of `manifest`, which the first release left out


class TensorCache:
    """The folder in which this machine keeps what it has fetched of one checkpoint.

    Any number of processes may use it at once. All of it can be made again, so what is damaged counts as absent.
    A GGUF model has one folder whatever its mmproj file, and the names of what depends on that file have its hash.
    """

    def __init__(self, source: Source) -> None:
        self._source = source
        stored = _stored_as(without_mmproj(source))
        label = Path(source.location).name
        if source.is_adapter:  # a model may lie in the same place
            label = f"adapter-{label}"
        self.folder = weights_folder() / _file_name(label, (source.location, stored.version))
        self.tower_suffix = ""
        if source.mmproj:
            self.tower_suffix = f"-{_file_name('mmproj', paired(stored, _stored_as(source.mmproj)).version)}"
        self._manifest_path = self.folder / f"manifest{self.tower_suffix}.json"

    def manifest(
        self, container: Container, origins: OriginChain, while_waiting: Callable[[], None] = lambda: None
    ) -> Manifest:
        """One that is stored is read again if it may be incomplete. If that fails, it still serves for text."""
        stored = _read_manifest(self._manifest_path)
        if stored:  # an earlier release may have stored it, under a shorter version
            stored = replace(stored, source=self._source)
        if stored and (stored.is_complete or not container.may_be_incomplete(stored)):
            return stored
        try:
            manifest = origins.manifest(while_waiting)
        except ModelError as error:
            if stored is None or stored.is_named_like_an_embedder:  # which would pool wrongly without its settings
                raise
            log.warning("%s Using what is stored of it, which has no vision tower and no pooling.", error)
            return stored
        encoded = msgspec.json.encode(manifest)
        # A failure to store it only means asking again.
        with suppress(OSError), atomic_write(self._manifest_path) as file:
            file.write(msgspec.json.encode(_StoredManifest(FORMAT, msgspec.Raw(encoded), zlib.crc32(encoded))))
        return manifest

    def remove_other_versions(self) -> None:
        """For a model's folder, whose earlier contents nobody can ask for again. Commits on the Hub stay."""
        if not self._source.is_folder:
            return
        name, _, _ = self.folder.name.rpartition("-")
        for other in matching(weights_folder(), f"{name}-*"):
            manifest = read_manifest(other) if other != self.folder else None
            if manifest and manifest.source.location == self._source.location:
                shutil.rmtree(other, ignore_errors=True)

    def path(self, tensor: str) -> Path:
        suffix = self.tower_suffix if is_in_tower(tensor) else ""
        return self.folder / "tensors" / f"{_file_name(tensor, tensor)}{suffix}.bin"

    def has(self, tensor: str, size: int) -> bool:
        """Reads all of it. A file that does not match its checksum is removed."""
        path = self.path(tensor)
        if not path.exists():
            return False
        with suppress(ModelError):
            if read_range(path, size, size + _TRAILER.size) == trailer(checksum(path, size)):
                return True
        with suppress(OSError):
            path.unlink()
        return False

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Turn a failure to write into an error that says what to do."""
        try:
            yield
        except OSError as error:
            raise ModelError(
                f"Cannot write weights to {self.folder}: {error.strerror or error}. Make room there "
                "(`shardctl cache` shows what takes it), or set SHARDCTL_HOME to another folder."
            ) from None


def weights_folder() -> Path:
    return cache_folder() / "weights"


def read_manifest(folder: Path) -> Manifest | None:
    """Any of those in the folder, which all have the same language model."""
    return next(filter(None, map(_read_manifest, matching(folder, "manifest*.json"))), None)


def _read_manifest(path: Path) -> Manifest | None:
    """Return the stored manifest, unless it is absent, damaged or of another format."""
    try:
        stored = msgspec.json.decode(path.read_bytes(), type=_StoredManifest)
        manifest = msgspec.json.decode(stored.manifest, type=Manifest)
    except (OSError, ValueError, RecursionError):
        return None
    if stored.format != FORMAT:
        return None
    is_intact = _is_consistent(manifest) if stored.checksum is None else stored.checksum == zlib.crc32(stored.manifest)
    return manifest if is_intact else None


def _is_consistent(manifest: Manifest) -> bool:
    """All that can be checked without a checksum: each tensor has the size of its shape, and bytes of its own."""
    tensors = manifest.tensors
    return all(info.size_matches_shape for info in tensors.values()) and not find_overlap(tensors)


def checksum(path: Path, size: int) -> int:
    """The CRC-32 of a file's first `size` bytes."""
    crc = 0
    for piece in stream_file(path, 0, size):
        crc = zlib.crc32(piece, crc)
    return crc


def trailer(crc: int) -> bytes:
    return _TRAILER.pack(b"shardctl", FORMAT, crc)


def _stored_as(source: Source) -> Source:
    """The source after which a cache is named, be it by an earlier release."""
    return replace(source, version=source.shown_version)


def _file_name(label: str, identity: object) -> str:
    """Names come from the network, so only the hash is relied on."""
    readable = re.sub(r"[^A-Za-z0-9._-]", "_", label)[:64]
    digest = hashlib.sha256(ascii(identity).encode()).hexdigest()[:16]
    return f"{readable}-{digest}"
