"""A checkpoint in a folder on this machine."""

import hashlib
from collections.abc import Generator
from functools import cached_property
from pathlib import Path

from shardctl.shared.checkpoint.repository import Repository, read_range, stream_file
from shardctl.shared.errors import ModelError, ModelNotFoundError
from shardctl.shared.models.spec import Source

_SAMPLES = 256  # of each file
_SAMPLE_BYTES = 256


def pin_folder(folder: Path) -> Source:
    """Its version is a sample of its weights, which every copy shares, and then a stamp of this copy."""
    return Source(str(folder.resolve()), _sample_weights(folder) + _stamp(folder), is_folder=True)


class FolderRepository(Repository):
    """The files of a folder, which must hold the weights that were pinned."""

    @cached_property
    def files(self) -> dict[str, int]:
        folder = Path(self.source.location)
        if not folder.is_dir():
            raise ModelNotFoundError(f"The model folder {folder} does not exist on this machine.")
        if not self.source.version.startswith(_sample_weights(folder)):
            raise ModelError(f"The weights in {folder} on this machine differ from those that the broker opened.")
        return {file.name: file.stat().st_size for file in _list_files(folder)}

    def fetch(self, name: str) -> Path:
        return Path(self.source.location, name)

    def find(self, name: str) -> Path | None:
        return self.fetch(name) if name in self.files else None

    def stream(self, name: str, start: int, end: int) -> Generator[bytes, None, None]:
        if name not in self.files:
            raise ModelError(f"{self.source.location} has no {name}.")
        yield from stream_file(self.fetch(name), start, end)

    def check_untouched(self) -> None:
        """For the machine that pinned it. Unlike a commit on the Hub, a folder can change."""
        if not self.source.version.endswith(_stamp(Path(self.source.location))):
            raise ModelError(f"The files in {self.source.location} have changed since the broker opened them.")


def _list_files(folder: Path) -> list[Path]:
    try:
        return sorted(file for file in folder.iterdir() if file.is_file())
    except OSError as error:
        raise ModelError(f"The model folder {folder} cannot be read: {error.strerror}.") from None


def _stamp(folder: Path) -> str:
    """A hash of the files' sizes and times, which changes whenever one is saved."""
    files = [file for file in _list_files(folder) if file.suffix in (".safetensors", ".json", ".jinja")]
    stamps = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return hashlib.sha256(repr(stamps).encode()).hexdigest()[:20]


def _sample_weights(folder: Path) -> str:
    """A hash that every copy shares. It tells two checkpoints of one shape apart without reading gigabytes."""
    digest = hashlib.sha256()
    weight_files = [file for file in _list_files(folder) if file.suffix == ".safetensors"]
    for file in weight_files:
        size = file.stat().st_size
        for start in range(0, size, size // _SAMPLES + 1):
            digest.update(read_range(file, start, min(start + _SAMPLE_BYTES, size)))
    return digest.hexdigest()[:20]
