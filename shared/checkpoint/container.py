"""What a format of checkpoint files must give."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from shardctl.shared.checkpoint.manifest import Manifest
from shardctl.shared.checkpoint.repository import Repository


class TokenizerFiles(NamedTuple):
    """A checkpoint's tokenizer and chat template, as transformers reads them."""

    folder: Path
    end_tokens: frozenset[int]  # those that the checkpoint names outside its tokenizer
    generation_config: Mapping[str, Any] = {}  # how its makers recommend to sample, under transformers' names
    chat_template: str | None = None  # for a tokenizer that has none: a multimodal checkpoint's processor may keep it


class Container(ABC):
    """The format of a checkpoint's files. It turns a `Repository` into a config, tensors and a tokenizer."""

    def __init__(self, repository: Repository) -> None:
        self.repository = repository

    @abstractmethod
    def manifest(self) -> Manifest:
        """Read the config and the list of tensors, without fetching any weights."""

    @abstractmethod
    def tokenizer_files(self) -> TokenizerFiles:
        """Fetch them, if they are not on this machine."""

    @abstractmethod
    def may_be_incomplete(self, manifest: Manifest) -> bool:
        """Whether a stored manifest may lack a tower or a pooling that the files have. It asks no server."""

    def stream(self, name: str, start: int, end: int) -> Generator[bytes, None, None]:
        """Yield a range of one of the files that the manifest names."""
        return self.repository.stream(name, start, end)
