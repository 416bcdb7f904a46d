"""What a broker remembers across restarts. Requests are not among it: their clients bring them back."""

from pathlib import Path

from msgspec import field
from msgspec.structs import asdict, replace

from shardctl.broker.core.standby.election import Pairing
from shardctl.broker.core.standby.model_list import ModelList, ServedModel
from shardctl.broker.persistence import json_files

# The oldest format that can hold the state is written, so that an older broker can read it wherever it would not err.
FORMAT = 4
# Format 3 has no on-demand models, no chosen default and no pair.
_NAMED_FORMAT = 3
# Format 2 has no adapters and no `names` either.
_PLAIN_FORMAT = 2
# Format 1 has only `models`, with each one's architecture and size besides. Reading skips those.
_OLDER_FORMATS = (1, _PLAIN_FORMAT, _NAMED_FORMAT)


class _State(json_files.VersionedFile, frozen=True, omit_defaults=True):
    models: tuple[ServedModel, ...]
    require_key: bool = False
    other_names: dict[str, str] = field(default_factory=dict)  # this and the next are as in `ModelList`
    default: str | None = None
    pairing: Pairing | None = None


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
    def served(self) -> ModelList:
        return ModelList(self._state.models, self._state.other_names, self._state.default)

    @property
    def pairing(self) -> Pairing:
        return self._state.pairing or Pairing()

    def save(self, served: ModelList, pairing: Pairing | None = None) -> None:
        """Write the file if these have changed, or if it has an older format."""
        self._write(replace(self._state, **asdict(served), pairing=pairing))

    def save_require_key(self, require_key: bool) -> None:
        if require_key != self.require_key:
            self._write(replace(self._state, require_key=require_key))

    def _write(self, state: _State) -> None:
        state = replace(state, format=_oldest_format(state))
        if state != self._state:
            self._state = state
            json_files.write(self._path, state)


def _oldest_format(state: _State) -> int:
    options = [served.options for served in state.models]
    if state.default or state.pairing or any(each.on_demand or each.keep_alive is not None for each in options):
        return FORMAT
    return _NAMED_FORMAT if any(each.adapter or each.names for each in options) else _PLAIN_FORMAT
