"""Fetches single tensors into the tensor cache: resumable, and each whole or not at all."""

import zlib
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from shardctl.shared.atomic_write import atomic_write
from shardctl.shared.checkpoint.draft_record import DraftRecord
from shardctl.shared.checkpoint.fallback import OriginChain
from shardctl.shared.checkpoint.tensor_cache import TensorCache, trailer
from shardctl.shared.checkpoint.tensors import TensorInfo
from shardctl.shared.protocol.progress import OnProgress, Progress


def download(
    cache: TensorCache, origins: OriginChain, tensors: Mapping[str, TensorInfo], on_progress: OnProgress
) -> None:
    """Fetch these tensors into the cache.

    What another process is fetching is left for last, and fetched here too only if it has not arrived by then.
    """
    total = sum(info.size for info in tensors.values())
    done = 0

    def advance(size: int) -> None:
        nonlocal done
        done += size
        on_progress(Progress("downloading", done, total))

    advance(0)
    missing = dict(sorted(tensors.items(), key=lambda item: (item[1].file, item[1].start)))
    for is_last_pass in (False, True):
        with cache.writing(), closing(_RangeReader(origins, list(missing.values()))) as reader:
            for name, info in list(missing.items()):
                path = cache.path(name)
                with _lock_draft(path) as shared_draft:
                    if cache.has(name, info.size):
                        advance(info.size)
                    elif shared_draft or is_last_pass:
                        _fetch(path, shared_draft, info, reader, advance)
                    else:
                        continue
                del missing[name]


@contextmanager
def _lock_draft(path: Path) -> Iterator[Path | None]:
    """The draft that outlives a process, so that the next can resume it. None if another process is writing it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path.with_suffix(".lock"))
    with suppress(Timeout):
        lock.acquire(blocking=False)
    try:
        yield path.with_suffix(".part") if lock.is_locked else None
    finally:
        lock.release()


def _fetch(
    path: Path, draft: Path | None, info: TensorInfo, reader: "_RangeReader", advance: Callable[[int], None]
) -> None:
    """Go on from whatever `draft` holds already, unless that is damaged."""
    record = DraftRecord(draft) if draft else None
    with atomic_write(path, resumable_draft=draft) as file:
        size, crc = record.intact_start(min(file.tell(), info.size)) if record else (0, 0)
        file.truncate(size)
        advance(size)
        for piece in reader.read(info.file, info.start + size, info.end):
            file.write(piece)
            size += len(piece)
            crc = zlib.crc32(piece, crc)
            if record:
                file.flush()
                record.update(size, crc)
            advance(len(piece))
        file.write(trailer(crc))
    if record:
        record.remove()


class _RangeReader:
    """A reader that gets neighbouring tensors in one request, since the Hub limits the number of those."""

    def __init__(self, origins: OriginChain, in_order: list[TensorInfo]) -> None:
        self._origins = origins
        # For the end of each tensor, the end of the last that follows it without a gap.
        self._run_ends: dict[tuple[str, int], int] = {}
        run_end_from: dict[tuple[str, int], int] = {}
        for info in reversed(in_order):
            run_end = run_end_from.get((info.file, info.end), info.end)
            self._run_ends[info.file, info.end] = run_end
            run_end_from[info.file, info.start] = run_end
        self._pieces: Generator[bytes, None, None] | None = None  # the open request
        self._position = "", 0  # the file and the offset at which it stands
        self._rest = memoryview(b"")  # what has arrived beyond that

    def read(self, file: str, start: int, end: int) -> Iterator[memoryview]:
        if self._pieces is None or self._position != (file, start):
            self.close()
            self._pieces = self._origins.stream(file, start, self._run_ends[file, end])
        while start < end:
            arrived = self._rest or memoryview(next(self._pieces))
            piece = arrived[: end - start]
            self._rest = arrived[end - start :]
            start += len(piece)
            yield piece
        self._position = file, end

    def close(self) -> None:
        if self._pieces:
            self._pieces.close()
        self._pieces = None
        self._rest = memoryview(b"")
