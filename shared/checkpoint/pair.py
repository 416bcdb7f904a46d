"""A GGUF model and its mmproj file as one checkpoint: one source, and one repository."""

import hashlib
from collections.abc import Generator
from pathlib import Path

from shardctl.shared.checkpoint.repository import Repository
from shardctl.shared.models.spec import Source

# Before the name of the mmproj file in a manifest, since it may lie elsewhere and be named like the model.
MMPROJ_PREFIX = "mmproj:"


def paired(model: Source, mmproj: Source) -> Source:
    """Its version is the model's, a plus sign, and a hash that stands for the tower."""
    identity = mmproj.location, mmproj.version
    digest = hashlib.sha256(ascii(identity).encode()).hexdigest()[:16]
    return Source(model.location, f"{model.version}+{digest}", model.is_folder, mmproj)


def without_mmproj(source: Source) -> Source:
    return Source(source.location, source.version.rpartition("+")[0], source.is_folder) if source.mmproj else source


class PairRepository(Repository):
    """The files of both. Each is opened only when it is asked for, since a worker may have just one of them."""

    def __init__(self, source: Source, model: Repository, mmproj: Repository) -> None:
        super().__init__(source)
        self.model = model
        self.mmproj = mmproj

    @property
    def files(self) -> dict[str, int]:
        return self.model.files | {MMPROJ_PREFIX + name: size for name, size in self.mmproj.files.items()}

    def fetch(self, name: str) -> Path:
        return self._holder(name).fetch(name.removeprefix(MMPROJ_PREFIX))

    def find(self, name: str) -> Path | None:
        return self._holder(name).find(name.removeprefix(MMPROJ_PREFIX))

    def stream(self, name: str, start: int, end: int) -> Generator[bytes, None, None]:
        return self._holder(name).stream(name.removeprefix(MMPROJ_PREFIX), start, end)

    def check_untouched(self) -> None:
        self.model.check_untouched()
        self.mmproj.check_untouched()

    def _holder(self, name: str) -> Repository:
        return self.mmproj if name.startswith(MMPROJ_PREFIX) else self.model
