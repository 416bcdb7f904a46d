"""The files of a checkpoint, in a folder or on the Hugging Face Hub."""

import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Generator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from shardctl.shared.checkpoint.manifest import Manifest, language_tensors
from shardctl.shared.checkpoint.safetensors import TensorInfo, read_header
from shardctl.shared.errors import InvalidRequestError, ModelError, ModelNotFoundError
from shardctl.shared.models.spec import Source

PIECE_BYTES = 1 << 20

_INDEX = "model.safetensors.index.json"
_SAMPLES = 256


class TransientError(ModelError):
    """The same request may succeed after `seconds`, if the server has said how long."""

    def __init__(self, message: str, seconds: float | None = None) -> None:
        super().__init__(message)
        self.seconds = seconds


class Repository(ABC):
    def __init__(self, source: Source) -> None:
        self.source = source

    @property
    @abstractmethod
    def files(self) -> dict[str, int]:
        """The size of each file, by name."""

    @abstractmethod
    def fetch(self, name: str) -> Path:
        """Return a local path of the whole file. For the small ones."""

    @abstractmethod
    def find(self, name: str) -> Path | None:
        """Return the path of the whole file if it is on this machine already."""

    @abstractmethod
    def stream(self, name: str, start: int, end: int) -> Generator[bytes, None, None]:
        """Yield a range of a file in pieces, without fetching the rest."""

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

    def manifest(self) -> Manifest:
        if "config.json" not in self.files:
            raise ModelError(
                f"{self.source.location} has no config.json. shardctl reads checkpoints as transformers saves them."
            )
        config, tensors = self.json("config.json"), dict[str, TensorInfo]()
        for name in self._weight_files():
            tensors |= read_header(name, self.files[name], partial(self._read, name))
        return Manifest(self.source, config, language_tensors(tensors))

    def _weight_files(self) -> list[str]:
        weight_map = self.json(_INDEX).get("weight_map", {})
        if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
            raise ModelError(f"{_INDEX} of {self.source.location} does not map tensors to files. Download it again.")
        indexed = sorted(set(weight_map.values()))
        # Converters can leave the index of the original beside files of their own.
        present = sorted(name for name in self.files if re.fullmatch(r"model(-\d+-of-\d+)?\.safetensors", name))
        names = indexed if set(indexed) & set(self.files) else present or indexed or ["model.safetensors"]
        for name in names:
            if name not in self.files:
                raise ModelError(f"{self.source.location} has no {name}. shardctl reads safetensors checkpoints.")
        return names

    def _read(self, name: str, start: int, end: int) -> bytes:
        return b"".join(self.stream(name, start, end))


class Folder(Repository):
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


def stream_file(path: Path, start: int, end: int) -> Generator[bytes, None, None]:
    for at in range(start, end, PIECE_BYTES):
        yield read_range(path, at, min(at + PIECE_BYTES, end))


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
        return Source(str(folder.resolve()), _sample_weights(folder) + _stamp(folder), is_folder=True)
    if folder.exists():
        raise ModelNotFoundError(f"{name} is a file. Name the folder that holds config.json and the weights.")
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise ModelNotFoundError(f"The model folder {name} does not exist.")
    from shardctl.shared.checkpoint import hub  # slow to import, and a folder does not need it

    return hub.pin(name, revision)


def open_repository(source: Source) -> Repository:
    if source.is_folder:
        return Folder(source)
    from shardctl.shared.checkpoint import hub

    return hub.HubRepository(source)


def _list_files(folder: Path) -> list[Path]:
    try:
        return sorted(file for file in folder.iterdir() if file.is_file())
    except OSError as error:
        raise ModelError(f"The model folder {folder} cannot be read: {error.strerror}.") from None


def _stamp(folder: Path) -> str:
    """Changes whenever a file is saved."""
    files = [file for file in _list_files(folder) if file.suffix in (".safetensors", ".json", ".jinja")]
    stamps = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return hashlib.sha256(repr(stamps).encode()).hexdigest()[:20]


def _sample_weights(folder: Path) -> str:
    """The same for every copy. Tells two checkpoints of one shape apart without reading gigabytes."""
    digest = hashlib.sha256()
    for file in (file for file in _list_files(folder) if file.suffix == ".safetensors"):
        size = file.stat().st_size
        for start in range(0, size, size // _SAMPLES + 1):
            digest.update(read_range(file, start, min(start + 256, size)))
    return digest.hexdigest()[:20]
