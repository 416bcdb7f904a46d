"""A checkpoint on this machine: a folder, or a GGUF file with any further parts beside it."""

import hashlib
from collections.abc import Generator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from shardctl.shared.checkpoint.content_hash import HASH_DIGITS, content_hash
from shardctl.shared.checkpoint.gguf.file_names import check_parts, is_gguf, parts_of
from shardctl.shared.checkpoint.repository import Repository, read_range, stream_file
from shardctl.shared.errors import ModelError, ModelNotFoundError
from shardctl.shared.models.references import absolute
from shardctl.shared.models.spec import Source
from shardctl.shared.paths import cache_folder, matching

_SAMPLES = 256  # of each file
_SAMPLE_BYTES = 256
_SOURCE_BYTES = 16_384  # a stored manifest begins with its source


def pin_folder(folder: Path) -> Source:
    """Its version is a sample of its weights, which is quick to check, and then a hash of all its files.

    Earlier releases had a stamp of the files' times in place of that hash, and named what they cached after it. Where
    there is such a cache, the stamp stays between the two, so that every machine finds its own again.
    """
    location = absolute(folder)
    sample = _sample_weights(location)
    stamp = _stamp(location)
    if not _is_in_cache(sample + stamp):
        stamp = ""
    return Source(str(location), sample + stamp + content_hash(location, _versioned_files(location)), is_folder=True)


def with_content_hash(source: Source) -> Source | None:
    """Today's version for one that an earlier release pinned. None if it is no such, or its files have changed."""
    location = Path(source.location)
    if source.version != _sample_weights(location) + _stamp(location):
        return None
    return replace(source, version=source.version + content_hash(location, _versioned_files(location)))


def has_same_content(one: Source, other: Source) -> bool:
    return one.location == other.location and one.version[-HASH_DIGITS:] == other.version[-HASH_DIGITS:]


def pin_file(file: Path) -> Source:
    """Like `pin_folder`. Any part of a split set stands for the first."""
    parts = parts_of(file.name)
    if len(parts) > 1:
        check_parts(str(file.parent), file.name, {part for part in parts if file.with_name(part).is_file()})
    elif not is_gguf(file.name) and not _begins_like_gguf(file):
        raise ModelNotFoundError(
            f"{file} is a file, and not a GGUF one. Name the folder that holds config.json and the weights."
        )
    return pin_folder(file.with_name(parts[0]))


def is_one_file(location: Path) -> bool:
    """Whether it is a GGUF file's, which need not be on this machine, and need not be named like one."""
    return location.is_file() or (is_gguf(location.name) and not location.is_dir())


def gguf_files_in(folder: Path) -> list[str]:
    """With those of its own folders, where publishers put split sets."""
    files = [*folder.glob("*"), *folder.glob("*/*")]
    return [file.relative_to(folder).as_posix() for file in files if is_gguf(file.name) and file.is_file()]


class FolderRepository(Repository):
    """The files of a folder or of a GGUF model, which must hold the weights that were pinned."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._location = Path(source.location)

    @cached_property
    def files(self) -> dict[str, int]:
        location = self._location
        self._check_present()
        if not self.source.version.startswith(_sample_weights(location)):
            raise ModelError(f"The weights in {location} on this machine differ from those that the broker opened.")
        return {file.name: file.stat().st_size for file in _list_files(location)}

    def has(self, name: str) -> bool:
        return name in self.files or ("/" in name and self.fetch(name).is_file())

    def fetch(self, name: str) -> Path:
        return (self._location.parent if is_one_file(self._location) else self._location) / name

    def find(self, name: str) -> Path | None:
        return self.fetch(name) if name in self.files else None

    def stream(self, name: str, start: int, end: int) -> Generator[bytes, None, None]:
        if name not in self.files:
            raise ModelError(f"{self.source.location} has no {name}.")
        yield from stream_file(self.fetch(name), start, end)

    def check_untouched(self) -> None:
        location = self._location
        self._check_present()
        if not self.source.version.endswith(content_hash(location, _versioned_files(location))):
            raise ModelError(f"The files in {location} have changed since the model was loaded, here or elsewhere.")

    def _check_present(self) -> None:
        if not self._location.exists():
            kind = "file" if is_one_file(self._location) else "folder"
            raise ModelNotFoundError(f"The model {kind} {self._location} does not exist on this machine.")


def _begins_like_gguf(file: Path) -> bool:
    return file.is_file() and read_range(file, 0, min(file.stat().st_size, 4)) == b"GGUF"


def _list_files(location: Path, *suffixes: str) -> list[Path]:
    """All parts of a GGUF model. Of a folder, the files with those suffixes if any are given."""
    try:
        if is_one_file(location):
            return [part for part in map(location.with_name, parts_of(location.name)) if part.is_file()]
        files = sorted(file for file in location.iterdir() if file.is_file())
    except OSError as error:
        raise ModelError(f"The model folder {location} cannot be read: {error.strerror}.") from None
    return [file for file in files if file.suffix in suffixes or not suffixes]


def _versioned_files(location: Path) -> list[Path]:
    return _list_files(location, ".safetensors", ".json", ".jinja") + sorted(location.glob("*_Pooling/config.json"))


def _is_in_cache(version: str) -> bool:
    """Whether a stored manifest names a version that begins like this."""
    for manifest in matching(cache_folder() / "weights", "*/manifest*.json"):
        with suppress(OSError), manifest.open("rb") as file:
            if version.encode() in file.read(_SOURCE_BYTES):
                return True
    return False


def _stamp(location: Path) -> str:
    """A hash of the files' sizes and times."""
    files = _versioned_files(location)
    stamps = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return hashlib.sha256(repr(stamps).encode()).hexdigest()[:HASH_DIGITS]


def _sample_weights(location: Path) -> str:
    """A hash that every copy shares. It tells two checkpoints of one shape apart without reading gigabytes."""
    digest = hashlib.sha256()
    for file in _list_files(location, ".safetensors"):
        size = file.stat().st_size
        for start in range(0, size, size // _SAMPLES + 1):
            digest.update(read_range(file, start, min(start + _SAMPLE_BYTES, size)))
    return digest.hexdigest()[:HASH_DIGITS]
