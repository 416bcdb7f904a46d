"""The models that a broker serves, remembered across restarts. Requests are not: their clients bring them back."""

from pathlib import Path

from msgspec import Struct

from shardctl.broker.persistence import json_files
from shardctl.shared.models.spec import Model
from shardctl.shared.protocol.options import ServeOptions

FORMAT = 1


class ServedModel(Struct, frozen=True):
    """`is_loaded` tells one from `shardctl load` from the broker's own --model, which the next --model replaces."""

    order: ServeOptions
    model: Model
    is_loaded: bool = False


class _State(json_files.Stored, frozen=True):
    models: tuple[ServedModel, ...]


class StateFile:
    """One for each port, so that brokers on one machine do not share."""

    def __init__(self, folder: Path, port: int) -> None:
        self._path = folder / f"broker-{port}.json"
        state = json_files.read(self._path, _State, FORMAT)
        self.models = state.models if state else ()

    def save(self, models: tuple[ServedModel, ...]) -> None:
        if models != self.models:
            self.models = models
            json_files.write(self._path, _State(FORMAT, models))
