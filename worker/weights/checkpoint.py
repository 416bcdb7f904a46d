"""Reads a checkpoint's tensors a few rows at a time, so that loading never holds more than it keeps."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.errors import ModelError
from shardctl.shared.model import Source
from shardctl.shared.progress import OnProgress, Progress
from shardctl.shared.repository import Repository, open_repository, read_range
from shardctl.shared.safetensors import FLOAT_DTYPES, TensorInfo


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    info: TensorInfo

    def rows(self, start: int, end: int) -> NDArray[np.float32]:
        """Return `tensor[start:end]`. Widening to float32 is exact."""
        count, *row_shape = self.info.shape
        row_bytes = (self.info.end - self.info.start) // count
        raw = read_range(self.path, self.info.start + start * row_bytes, self.info.start + min(end, count) * row_bytes)
        values: NDArray[np.float32]
        if self.info.dtype == "BF16":
            values = np.left_shift(np.frombuffer(raw, "<u2"), 16, dtype=np.uint32).view(np.float32)
        else:
            values = np.frombuffer(raw, "<f2" if self.info.dtype == "F16" else "<f4").astype(np.float32)
        return values.reshape(-1, *row_shape)


class Checkpoint:
    """Touches neither disk nor network until a tensor is asked for."""

    def __init__(self, source: Source) -> None:
        self.source = source

    @cached_property
    def _repository(self) -> Repository:
        return open_repository(self.source)

    def fetch(self, shapes: Mapping[str, tuple[int, ...]], on_progress: OnProgress) -> dict[str, StoredTensor]:
        """Check that the named tensors exist with these shapes, and download those that are not on this machine."""
        wanted = {name: self._find(name, shape) for name, shape in shapes.items()}
        self._repository.check_version()
        sizes = {info.file: self._repository.files[info.file] for info in wanted.values()}
        paths: dict[str, Path] = {}

        def report(received: int) -> None:
            on_progress(Progress("downloading", sum(sizes[file] for file in paths) + received, sum(sizes.values())))

        for file in sizes:
            paths[file] = self._repository.fetch(file, report)
        return {name: StoredTensor(paths[info.file], info) for name, info in wanted.items()}

    def _find(self, name: str, shape: tuple[int, ...]) -> TensorInfo:
        info, model = self._repository.tensors.get(name), self.source.location
        if info is None:
            raise ModelError(f"{model} has no tensor {name}, which its config.json calls for.")
        if info.shape != shape:
            raise ModelError(f"{name} in {model} has the shape {info.shape}, but its config.json calls for {shape}.")
        if info.dtype not in FLOAT_DTYPES:
            raise ModelError(f"{name} in {model} is stored as {info.dtype}, which is not supported.")
        return info
