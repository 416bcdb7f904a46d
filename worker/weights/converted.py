"""Weights in an engine's own format, kept on disk and mapped into memory."""

import mmap
import struct
import time
import zlib
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.atomic_write import DRAFT_SUFFIX, atomic_write
from shardctl.shared.checkpoint.tensor_cache import TensorCache
from shardctl.shared.errors import ModelError
from shardctl.shared.models.spec import Source

# A magic string, the format's version and the size of what follows, padded so that the rest is aligned.
_HEADER = struct.Struct("<8sQQ104x")
_MAGIC = b"shardctl"
# A checksum file: the magic string, its own format's version, and the CRC-32 of a whole converted file.
_CHECKSUM = struct.Struct("<8sII")
_CHECKSUM_FORMAT = 1
_ABANDONED_AFTER_SECONDS = 3600
# Linux can cache a write of a whole, aligned huge page as one, which makes it some percent faster to stream.
_HUGE_PAGE = 2 << 20


class ConvertedWeights:
    """The files of one checkpoint in one dtype and slice. Any number of processes may read and write them at once."""

    def __init__(self, source: Source, variant: str, version: int) -> None:
        """The variant of a vision tower begins with `tower`. Those of different mmproj files are kept apart."""
        self._cache = TensorCache(source)
        suffix = self._cache.tower_suffix if variant.startswith("tower") else ""
        self.folder = self._cache.folder / f"{variant}{suffix}"
        self._version = version

    def has(self, name: str, size: int) -> bool:
        """Whether the file is of this version and matches its checksum. Reads all of it."""
        try:
            expected = self._checksum_path(name).read_bytes()
            with self._open(name, size) as memory:
                return _pack_checksum(zlib.crc32(memory)) == expected
        except (OSError, ValueError):
            return False

    def lacks_checksum(self, name: str) -> bool:
        """Whether there is a file from a release that kept no checksums."""
        return self._path(name).exists() and not self._checksum_path(name).exists()

    def adopt(self, name: str, size: int) -> bool:
        """Take a file as it is, and record its checksum. False if it is cut off, or of another version."""
        try:
            with self._open(name, size) as memory:
                crc = zlib.crc32(memory)
        except (OSError, ValueError):
            return False
        with suppress(OSError):  # a read-only cache still serves
            self._write_checksum(name, crc)
        return True

    def write(self, name: str, size: int, pieces: Iterable[NDArray[np.uint8]]) -> None:
        """The file appears whole or not at all. One with the same bytes stays, so that workers share its memory."""
        self._remove_abandoned_drafts()
        was_written = partial(self.has, name, size)
        with self._cache.writing(), atomic_write(self._path(name), sync=True, unless=was_written) as file:
            pending = bytearray(self._header(size))
            crc = zlib.crc32(pending)
            for piece in pieces:
                appended_at = len(pending)
                pending += piece.data
                crc = zlib.crc32(pending[appended_at:], crc)
                while len(pending) >= _HUGE_PAGE:
                    file.write(pending[:_HUGE_PAGE])
                    del pending[:_HUGE_PAGE]
            file.write(pending)
            self._write_checksum(name, crc)  # before the file appears, so that it never lacks one

    def map(self, name: str, size: int) -> NDArray[np.uint8]:
        """Return the file's contents, all in memory, so that no step waits for the disk."""
        try:
            contents = np.frombuffer(self._open(name, size), np.uint8)
        except (OSError, ValueError) as error:
            raise ModelError(f"Cannot read the converted weights {self._path(name)}: {error}.") from None
        contents[:: mmap.PAGESIZE].max()  # touches every page
        return contents[_HEADER.size :]

    def _open(self, name: str, size: int) -> mmap.mmap:
        """Even the header is read through the mapping: after an ordinary read, Linux caches the file in small pages."""
        with self._path(name).open("rb") as file:
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        with suppress(AttributeError, OSError):  # Only Linux has this, and only on some file systems.
            memory.madvise(mmap.MADV_HUGEPAGE)
        if len(memory) != _HEADER.size + size or memory[: _HEADER.size] != self._header(size):
            memory.close()
            raise ValueError("it is cut off, or of another version")
        return memory

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.bin"

    def _checksum_path(self, name: str) -> Path:
        return self._cache.folder / "checksums" / f"{self.folder.name}-{name}.crc"

    def _write_checksum(self, name: str, crc: int) -> None:
        with atomic_write(self._checksum_path(name)) as file:
            file.write(_pack_checksum(crc))

    def _header(self, size: int) -> bytes:
        return _HEADER.pack(_MAGIC, self._version, size)

    def _remove_abandoned_drafts(self) -> None:
        """A worker that is killed leaves one behind."""
        for draft in self.folder.glob(f"*{DRAFT_SUFFIX}"):
            with suppress(OSError):
                if time.time() - draft.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                    draft.unlink()


def _pack_checksum(crc: int) -> bytes:
    return _CHECKSUM.pack(_MAGIC, _CHECKSUM_FORMAT, crc)
