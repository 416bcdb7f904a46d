"""The models that a broker serves, remembered across restarts. Requests are not: their clients bring them back."""

from pathlib import Path

from msgspec import Struct, field

from shardctl.broker.core.interfaces import PinnedModel
from shardctl.broker.persistence import json_files
from shardctl.shared.protocol.options import ServeOptions

FORMAT = 2
# Format 1 has all that format 2 has, and each model's architecture and size besides. Reading skips those.
_OLDER_FORMATS = (1,)


class ServedModel(Struct, frozen=True):
    """One model in the state file."""

    options: ServeOptions = field(name="order")
    pinned: PinnedModel = field(name="model")
    # It came from `shardctl load`. Otherwise it is the broker's own --model, which the next --model replaces.
    is_loaded: bool = False


class _State(json_files.VersionedFile, frozen=True):
    models: tuple[ServedModel, ...]


class StateFile:
    """The file `broker-PORT.json`. There is one for each port, so that brokers on one machine do not share it."""

    def __init__(self, folder: Path, port: int) -> None:
        self._path = folder / f"broker-{port}.json"
        self._state = json_files.read(self._path, _State, FORMAT, _OLDER_FORMATS) or _State(FORMAT, ())

    @property
    def models(self) -> tuple[ServedModel, ...]:
        return self._state.models

    def save(self, models: tuple[ServedModel, ...]) -> None:
        """Write the file if the models have changed, or if it has an older format."""
        state = _State(FORMAT, models)
        if state != self._state:
            self._state = state
            json_files.write(self._path, state)
