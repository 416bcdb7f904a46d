"""The files of a checkpoint, in a folder or on the Hugging Face Hub."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from shardctl.shared.errors import InvalidRequestError, ModelError, ModelNotFoundError
from shardctl.shared.model import Source
from shardctl.shared.safetensors import TensorInfo, read_header

_INDEX = "model.safetensors.index.json"
_SAMPLES = 256


class Repository(ABC):
    def __init__(self, source: Source) -> None:
        self.source = source

    @property
    @abstractmethod
    def files(self) -> dict[str, int]:
        """The size of each file, by name."""

    @abstractmethod
    def fetch(self, name: str, on_bytes: Callable[[int], None] | None = None) -> Path:
        """Return a local path of the whole file, reporting how much of it has arrived if it must be downloaded."""

    @abstractmethod
    def read(self, name: str, start: int, end: int) -> bytes:
        """Return a range of a file, without fetching the rest."""

    def check_version(self) -> None:  # noqa: B027
        """Raise if the files may not be those that the broker pinned. A commit on the Hub cannot change."""

    def json(self, name: str) -> dict[str, Any]:
        """Return the contents of a JSON file, or nothing if there is no such file."""
        if name not in self.files:
            return {}
        try:
            content = json.loads(self.fetch(name).read_bytes())
        except (ValueError, OSError) as error:
            raise ModelError(f"{name} of {self.source.location} cannot be read: {error}.") from None
        if not isinstance(content, dict):
            raise ModelError(f"{name} of {self.source.location} does not hold a JSON object.")
        return content

    @cached_property
    def tensors(self) -> dict[str, TensorInfo]:
        weight_map = self.json(_INDEX).get("weight_map", {})
        if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
            raise ModelError(f"{_INDEX} of {self.source.location} does not map tensors to files. Download it again.")
        tensors: dict[str, TensorInfo] = {}
        for name in sorted(set(weight_map.values())) or ["model.safetensors"]:
            if name not in self.files:
                raise ModelError(f"{self.source.location} has no {name}. shardctl reads safetensors checkpoints.")
            tensors |= self._header(name)
        return tensors

    def _header(self, name: str) -> dict[str, TensorInfo]:
        return read_header(name, self.files[name], lambda start, end: self.read(name, start, end))


class Folder(Repository):
    @cached_property
    def files(self) -> dict[str, int]:
        folder = Path(self.source.location)
        if not folder.is_dir():
            raise ModelNotFoundError(f"The model folder {folder} does not exist on this machine.")
        return {file.name: file.stat().st_size for file in _list_files(folder)}

    def fetch(self, name: str, on_bytes: Callable[[int], None] | None = None) -> Path:
        return Path(self.source.location, name)

    def read(self, name: str, start: int, end: int) -> bytes:
        return read_range(self.fetch(name), start, end)

    def check_version(self) -> None:
        if not self.source.version.startswith(_sample_weights(Path(self.source.location))):
            raise ModelError(
                f"The weights in {self.source.location} on this machine differ from those that the broker opened. "
                "Copy them again, or restart the broker."
            )


def read_range(path: Path, start: int, end: int) -> bytes:
    try:
        with path.open("rb") as file:
            file.seek(start)
            content = file.read(end - start)
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error.strerror}.") from None
    if len(content) != end - start:
        raise ModelError(f"{path} is cut off before byte {end:,}. Download it again.")
    return content


def pin(name: str, revision: str | None = None) -> Source:
    """Find the checkpoint that a user means, and fix its version."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        if revision:
            raise InvalidRequestError(f"{name} is a folder, so it has no revisions. Leave out --revision.")
        return Source(str(folder.resolve()), _fingerprint(folder), is_folder=True)
    if folder.exists():
        raise ModelNotFoundError(f"{name} is a file. Name the folder that holds config.json and the weights.")
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise ModelNotFoundError(f"The model folder {name} does not exist.")
    from shardctl.shared import hub  # slow to import, and a folder does not need it

    return hub.pin(name, revision)


def open_repository(source: Source) -> Repository:
    if source.is_folder:
        return Folder(source)
    from shardctl.shared import hub

    return hub.HubRepository(source)


def _list_files(folder: Path) -> list[Path]:
    try:
        return sorted(file for file in folder.iterdir() if file.is_file())
    except OSError as error:
        raise ModelError(f"The model folder {folder} cannot be read: {error.strerror}.") from None


def _fingerprint(folder: Path) -> str:
    """The first half is the same for every copy of the weights. The second changes whenever a file is saved."""
    files = [file for file in _list_files(folder) if file.suffix in (".safetensors", ".json", ".jinja")]
    stamps = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return _sample_weights(folder) + hashlib.sha256(repr(stamps).encode()).hexdigest()[:20]


def _sample_weights(folder: Path) -> str:
    """Tells two checkpoints of one shape apart without reading gigabytes."""
    digest = hashlib.sha256()
    for file in (file for file in _list_files(folder) if file.suffix == ".safetensors"):
        size = file.stat().st_size
        for start in range(0, size, size // _SAMPLES + 1):
            digest.update(read_range(file, start, min(start + 256, size)))
    return digest.hexdigest()[:20]
