"""A cluster's keys, on the broker's disk."""

import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import msgspec
from filelock import FileLock
from msgspec import Meta
from msgspec.structs import replace

from shardctl.broker.persistence import json_files
from shardctl.shared.atomic_write import atomic_write
from shardctl.shared.errors import BrokerError
from shardctl.shared.net.keys import ROLES, Key, Role
from shardctl.shared.net.transport import public_key

FORMAT = 1
_FILE_NAME = "keys.json"
_MAX_EXPORT_BYTES = 65_536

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

    def export(self, path: Path) -> None:
        """Write all of the secrets to a file for `import_keys`. It may hold an earlier export, but nothing else."""
        if path.exists() and not _holds_keys_of(path, self._secrets.broker):
            raise BrokerError(f"{path} exists, and is no earlier export of these keys. Name another file.")
        try:
            with atomic_write(path, mode=0o600, sync=True) as file:
                file.write(json_files.encode(self._secrets))
        except OSError as error:
            raise BrokerError(f"{path} cannot be written: {error.strerror}.") from None

    def refresh(self) -> bool:
        """Read the file again, and say whether a key has been rotated."""
        stored = json_files.read(self._path, _Secrets, FORMAT)
        if stored is None or stored == self._secrets:
            return False
        self._secrets = stored
        return True

    def _update(self, renewed: Iterable[Role]) -> _Secrets:
        """Make the file if there is none, and give the `renewed` roles new keys."""
        with _locked(self._path):
            stored = json_files.read(self._path, _Secrets, FORMAT)
            if stored is None:
                stored = _Secrets(FORMAT, broker=_new_secret(), cluster=_new_secret(), client=_new_secret())
            updated = replace(stored, **{role: _new_secret() for role in renewed})
            json_files.write(self._path, updated)
        return updated


def import_keys(exported: Path, folder: Path, may_replace: bool) -> None:
    """Make the keys in a file from `Keyring.export` those of this machine."""
    imported = _read_export(exported)
    path = folder / _FILE_NAME
    with _locked(path):
        stored = None if may_replace else json_files.read(path, _Secrets, FORMAT)
        if stored not in (None, imported):
            raise BrokerError(f"This machine has other keys, in {path}. Add --replace to give those up.")
        json_files.write(path, imported)


def _read_export(path: Path) -> _Secrets:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_EXPORT_BYTES)
        # It is ASCII, so this undoes whatever encoding or byte order mark it got on its way.
        text = content.replace(b"\0", b"").decode("ascii", errors="ignore")
        found = msgspec.json.decode(text, type=json_files.VersionedFile).format
        if found != FORMAT:
            raise BrokerError(f"{path} has format {found}, and this shardctl reads keys in format {FORMAT}.")
        return msgspec.json.decode(text, type=_Secrets)
    except OSError as error:
        raise BrokerError(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError):
        raise BrokerError(f"{path} is not a whole file from `shardctl keys --export`.") from None


def _holds_keys_of(path: Path, broker_secret: bytes) -> bool:
    try:
        return _read_export(path).broker == broker_secret
    except BrokerError:
        return False


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """`keys` may run beside a starting broker."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with FileLock(path.with_suffix(".lock"), mode=0o600):
            yield
    except OSError as error:
        raise BrokerError(
            f"{path} cannot be written: {error.strerror}. Set SHARDCTL_HOME to a folder that can be."
        ) from None


def _new_secret() -> bytes:
    return secrets.token_bytes(32)
