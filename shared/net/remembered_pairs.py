"""The other broker of a pair, on disk, so that a process that starts after a takeover finds it too."""

import hashlib
from contextlib import suppress

import msgspec
from msgspec import Struct

from shardctl.shared.atomic_write import atomic_write
from shardctl.shared.errors import InvalidRequestError
from shardctl.shared.net.address import Address
from shardctl.shared.net.broker_choice import KnownBrokers
from shardctl.shared.net.keys import Key
from shardctl.shared.paths import state_folder

FORMAT = 1


class _Record(Struct):
    format: int
    others: tuple[str, ...]


class PairFile:
    """The file in `pairs/` for one address and one broker's keys. It is a hint, so no trouble with it is an error."""

    def __init__(self, given: Address, key: Key | None) -> None:
        identity = str(given).encode() + (key.broker_public if key else b"")
        self._path = state_folder() / "pairs" / f"{hashlib.sha256(identity).hexdigest()[:20]}.json"
        self.others = self._read()  # where else the brokers behind that address were last time

    def save(self, known: KnownBrokers) -> None:
        others = tuple(sorted((address for address in known.addresses if address != known.given), key=str))
        if others == self.others:
            return
        self.others = others
        with suppress(OSError):
            if not others:
                self._path.unlink()
                return
            self._path.parent.parent.mkdir(parents=True, exist_ok=True, mode=0o700)  # keys may be put there later
            with atomic_write(self._path) as file:
                file.write(msgspec.json.encode(_Record(FORMAT, tuple(map(str, others)))))

    def _read(self) -> tuple[Address, ...]:
        with suppress(OSError, ValueError, RecursionError, InvalidRequestError):
            record = msgspec.json.decode(self._path.read_bytes(), type=_Record)
            if record.format == FORMAT:
                return tuple(map(Address.parse, record.others))
        return ()
