"""A job's output folder: the adapter in PEFT's files, and the checkpoint from which the job can go on.

The checkpoint is one tar file, so that one rename replaces it. It holds `job.json` and, after step 0, a safetensors
file `LAYER/PART.safetensors` for each part of each layer's state.
"""

import io
import json
import tarfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, get_args

import msgspec
from filelock import FileLock, Timeout
from msgspec import Struct

from shardctl.cli.training.settings import TrainingSettings
from shardctl.shared.atomic_write import DRAFT_SUFFIX, atomic_write
from shardctl.shared.errors import InvalidRequestError, ShardctlError
from shardctl.shared.protocol.training import StatePart

FORMAT_VERSION = 1

_CHECKPOINT = "checkpoint.tar"
_CONFIG = "adapter_config.json"
_WEIGHTS = "adapter_model.safetensors"
_LOCK = ".lock"
_RECORD = "job.json"


class BaseModel(Struct, frozen=True):
    """The model that an adapter is trained for."""

    id: str  # under which it was served
    name: str  # its Hub id or its path
    revision: str | None
    version: str
    dtype: str
    layers: int


class JobRecord(Struct, kw_only=True):
    """All that a checkpoint holds beside tensors."""

    format: int = FORMAT_VERSION
    base: BaseModel
    data_digest: str
    settings: TrainingSettings
    steps: int
    step: int = 0  # the last that is done
    losses: list[float] = []  # of each step
    validation_losses: list[tuple[int, float]] = []  # with their steps


class LayerState(NamedTuple):
    """One part of one layer's state."""

    layer: int
    part: StatePart
    file: bytes  # in the safetensors format


class _Versioned(Struct):
    format: int


def state_keys(layers: int) -> list[tuple[int, StatePart]]:
    return [(layer, part) for layer in range(layers) for part in get_args(StatePart)]


def module_names(tensor_names: Iterable[str]) -> list[str]:
    """Such as `q_proj`, of `base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight`."""
    return sorted({name.split(".")[-3] for name in tensor_names})


class OutputFolder:
    """The folder of `--output`. Files that are not its own are left alone."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._checkpoint = path / _CHECKPOINT

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other jobs out, and remove what a killed one left half written."""
        lock = FileLock(self.path / _LOCK, blocking=False)
        with self._writing():
            is_new = not self.path.exists()
            if not (is_new or self.path.is_dir()):
                raise InvalidRequestError(f"{self.path} is a file, and --output names a folder.")
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except Timeout:
                raise InvalidRequestError(f"Another job is writing to {self.path}.") from None
            for name in (_CHECKPOINT, _CONFIG, _WEIGHTS):
                for draft in self.path.glob(f"{name}.*{DRAFT_SUFFIX}"):
                    draft.unlink()
        try:
            yield
        finally:
            with suppress(OSError):
                (self.path / _LOCK).unlink()
            lock.release()
            if is_new:
                with suppress(OSError):  # unless it is empty
                    self.path.rmdir()

    def check_unused(self) -> None:
        """The checkpoint of a job that saved no step is nothing to lose."""
        names = {file.name for file in self.path.iterdir()} - {_LOCK}
        if names == {_CHECKPOINT} and self.read_record().step == 0:
            return
        if _CHECKPOINT in names:
            raise InvalidRequestError(
                f"{self.path} already holds a job. Go on with --resume, replace it with --overwrite, or name another "
                "--output."
            )
        if names:
            raise InvalidRequestError(f"{self.path} is not empty. Name another --output, or pass --overwrite.")

    def read_record(self) -> JobRecord:
        if not self._checkpoint.exists():
            raise InvalidRequestError(f"{self.path} has no checkpoint to resume. To begin, leave --resume out.")
        with self._reading() as archive:
            content = _read_member(archive, _RECORD)
            version = msgspec.json.decode(content, type=_Versioned).format
            if version != FORMAT_VERSION:
                raise InvalidRequestError(
                    f"{self._checkpoint} has format {version}, and this shardctl reads {FORMAT_VERSION}. Upgrade it."
                )
            return msgspec.json.decode(content, type=JobRecord)

    def read_states(self, record: JobRecord) -> Iterator[LayerState]:
        with self._reading() as archive:
            for layer, part in state_keys(record.base.layers) if record.step else ():
                yield LayerState(layer, part, _read_member(archive, _member_name(layer, part)))

    def write_checkpoint(self, record: JobRecord, states: Iterable[LayerState]) -> None:
        """The last one stays unless this is written whole, also if `states` raises."""
        with (
            self._writing(),
            atomic_write(self._checkpoint, sync=True) as file,
            tarfile.open(fileobj=file, mode="w") as archive,
        ):
            _write_member(archive, _RECORD, msgspec.json.encode(record))
            for state in states:
                _write_member(archive, _member_name(state.layer, state.part), state.file)

    def write_adapter(self, record: JobRecord) -> None:
        """From the checkpoint."""
        import safetensors.numpy

        tensors: dict[str, Any] = {}
        with self._reading() as archive:
            for layer in range(record.base.layers):
                tensors |= safetensors.numpy.load(_read_member(archive, _member_name(layer, "adapter")))
        alpha = record.settings.lora_alpha
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": record.base.name,
            "revision": record.base.revision,
            "r": record.settings.rank,
            "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
            "lora_dropout": 0.0,
            "bias": "none",
            "target_modules": module_names(tensors),
            "inference_mode": True,
        }
        files = {
            _WEIGHTS: safetensors.numpy.save(tensors, metadata={"format": "pt"}),
            _CONFIG: f"{json.dumps(config, indent=2)}\n".encode(),
        }
        for name, content in files.items():
            path = self.path / name
            with self._writing():
                if not (path.exists() and path.read_bytes() == content):  # a served adapter keeps its version
                    with atomic_write(path, sync=True) as file:
                        file.write(content)

    @contextmanager
    def _reading(self) -> Iterator[tarfile.TarFile]:
        try:
            with tarfile.open(self._checkpoint, "r:") as archive:
                yield archive
        except (OSError, tarfile.TarError, KeyError, msgspec.DecodeError) as error:
            raise ShardctlError(
                f"The checkpoint {self._checkpoint} cannot be read: {error}. Start again with --overwrite."
            ) from None

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ShardctlError(f"{self.path} cannot be written: {error.strerror}.") from None


def _member_name(layer: int, part: StatePart) -> str:
    return f"{layer}/{part}.safetensors"


def _read_member(archive: tarfile.TarFile, name: str) -> bytes:
    file = archive.extractfile(name)
    return file.read() if file else b""


def _write_member(archive: tarfile.TarFile, name: str, content: bytes) -> None:
    header = tarfile.TarInfo(name)
    header.size = len(content)
    archive.addfile(header, io.BytesIO(content))
