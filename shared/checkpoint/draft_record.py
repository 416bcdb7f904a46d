"""The checksum of a tensor that is partly fetched, so that a download does not resume from damaged bytes."""

import struct
from contextlib import suppress
from pathlib import Path

from shardctl.shared.checkpoint.tensor_cache import checksum

_FORMAT = 1
# A magic string, the format's version, a number of bytes, and the CRC-32 of that many at the start of the draft.
_RECORD = struct.Struct("<8sIQI")
_MAGIC = b"shardctl"


class DraftRecord:
    """A file beside a draft that says how much of it has been written. Only the holder of the draft's lock uses it."""

    def __init__(self, draft: Path) -> None:
        self._draft = draft
        self._path = draft.with_suffix(".crc")

    def intact_start(self, most: int) -> tuple[int, int]:
        """Return how many of the draft's first `most` bytes can be kept, and their CRC-32."""
        if not self._path.exists():  # the first release kept no record
            return most, checksum(self._draft, most)
        with suppress(struct.error):
            magic, version, size, crc = _RECORD.unpack(self._path.read_bytes())
            if (magic, version) == (_MAGIC, _FORMAT) and size <= most and checksum(self._draft, size) == crc:
                return size, crc
        return 0, 0

    def update(self, size: int, crc: int) -> None:
        """Overwrites in place, so that a process that is killed leaves no empty record."""
        with self._path.open("r+b" if self._path.exists() else "wb") as file:
            file.write(_RECORD.pack(_MAGIC, _FORMAT, size, crc))

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)
