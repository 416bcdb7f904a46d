"""What a broker remembers across restarts. Requests are not among it: their clients bring them back."""

from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct, field
from msgspec.structs import replace

from shardctl.broker.core.interfaces import PinnedModel
from shardctl.broker.persistence import json_files
from shardctl.shared.protocol.options import ServeOptions

FORMAT = 3
# Format 2 has no adapters and no `names`. It is still written without them, so that an older broker can read it.
_PLAIN_FORMAT = 2
# Format 1 has only `models`, with each one's architecture and size besides. Reading skips those.
_OLDER_FORMATS = (1, _PLAIN_FORMAT)


class ServedModel(Struct, frozen=True):
    """One model in the state file."""

    options: ServeOptions = field(name="order")
    pinned: PinnedModel = field(name="model")
    # It came from `shardctl load`. Otherwise it is the broker's own --model, which the next --model replaces.
    is_loaded: bool = False


class _State(json_files.VersionedFile, frozen=True, omit_defaults=True):
    models: tuple[ServedModel, ...]
    require_key: bool = False
    other_names: dict[str, str] = field(default_factory=dict)  # a model's own name, by each of its others


class StateFile:
    """The file `broker-PORT.json`. There is one for each port, so that brokers on one machine do not share it."""

    def __init__(self, folder: Path, port: int) -> None:
        self._path = folder / f"broker-{port}.json"
        self._state = json_files.read(self._path, _State, FORMAT, _OLDER_FORMATS) or _State(_PLAIN_FORMAT, ())

    @property
    def models(self) -> tuple[ServedModel, ...]:
        return self._state.models

    @property
    def require_key(self) -> bool:
        return self._state.require_key

    @property
    def other_names(self) -> dict[str, str]:
        return self._state.other_names

    def save(self, models: tuple[ServedModel, ...], other_names: Mapping[str, str] | None = None) -> None:
        """Write the file if these have changed, or if it has an older format."""
        self._write(replace(self._state, models=models, other_names=dict(other_names or {})))

    def save_require_key(self, require_key: bool) -> None:
        if require_key != self.require_key:
            self._write(replace(self._state, require_key=require_key))

    def _write(self, state: _State) -> None:
        is_plain = not any(served.options.adapter or served.options.names for served in state.models)
        state = replace(state, format=_PLAIN_FORMAT if is_plain else FORMAT)
        if state != self._state:
            self._state = state
            json_files.write(self._path, state)
