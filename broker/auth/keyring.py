"""A cluster's keys, on the broker's disk."""

import os
import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from filelock import FileLock
from msgspec import Meta
from msgspec.structs import replace

from shardctl.broker.persistence import json_files
from shardctl.shared.errors import BrokerError
from shardctl.shared.net.keys import ROLES, Key, Role
from shardctl.shared.net.transport import public_key

FORMAT = 1
_FILE_NAME = "keys.json"

_Secret = Annotated[bytes, Meta(min_length=32, max_length=32)]


class _Secrets(json_files.VersionedFile, frozen=True):
    broker: _Secret
    cluster: _Secret
    client: _Secret


class Keyring:
    """The file `keys.json`: the broker's secret, and a key for each role. It is made on first use."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / _FILE_NAME
        stored = json_files.read(self._path, _Secrets, FORMAT)
        self.is_new = stored is None
        self._secrets = stored or self._update(renewed=())

    @staticmethod
    def exists(folder: Path) -> bool:
        return os.access(folder / _FILE_NAME, os.R_OK)

    @property
    def broker_secret(self) -> bytes:
        return self._secrets.broker

    def key(self, role: Role) -> Key:
        return Key(role, public_key(self._secrets.broker), getattr(self._secrets, role))

    def roles(self) -> dict[bytes, Role]:
        """The role of each key, by its public half, which is what a peer shows in its handshake."""
        return {public_key(getattr(self._secrets, role)): role for role in ROLES}

    def rotate(self, roles: Iterable[Role]) -> None:
        self._secrets = self._update(roles)

    def refresh(self) -> bool:
        """Read the file again, and say whether a key has been rotated."""
        stored = json_files.read(self._path, _Secrets, FORMAT)
        if stored is None or stored == self._secrets:
            return False
        self._secrets = stored
        return True

    def _update(self, renewed: Iterable[Role]) -> _Secrets:
        """Make the file if there is none, and give the `renewed` roles new keys."""
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            with FileLock(self._path.with_suffix(".lock"), mode=0o600):  # `keys` may run beside a starting broker
                stored = json_files.read(self._path, _Secrets, FORMAT)
                if stored is None:
                    stored = _Secrets(FORMAT, broker=_new_secret(), cluster=_new_secret(), client=_new_secret())
                updated = replace(stored, **{role: _new_secret() for role in renewed})
                json_files.write(self._path, updated)
        except OSError as error:
            raise BrokerError(
                f"{self._path} cannot be written: {error.strerror}. Set SHARDCTL_HOME to a folder that can be."
            ) from None
        return updated


def _new_secret() -> bytes:
    return secrets.token_bytes(32)
