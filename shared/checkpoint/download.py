"""Fetches single tensors into the store: resumable, and each whole or not at all."""

import uuid
import zlib
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from shardctl.shared.checkpoint.fallback import OriginChain
from shardctl.shared.checkpoint.safetensors import TensorInfo
from shardctl.shared.checkpoint.tensor_cache import TensorCache, checksum, trailer
from shardctl.shared.protocol.progress import OnProgress, Progress


def download(
    store: TensorCache, origins: OriginChain, tensors: Mapping[str, TensorInfo], on_progress: OnProgress
) -> None:
    """What another process is fetching is left for last, and fetched here too only if it has not arrived by then."""
    sizes = {name: info.size for name, info in tensors.items()}
    done, total = 0, sum(sizes.values())

    def advance(size: int) -> None:
        nonlocal done
        done += size
        on_progress(Progress("downloading", done, total))

    advance(0)
    missing = dict(sorted(tensors.items(), key=lambda item: (item[1].file, item[1].start)))
    for is_last_chance in (False, True):
        with store.writing(), closing(_Reader(origins, list(missing.values()))) as reader:
            for name, info in list(missing.items()):
                with _draft_of(store.path(name), is_last_chance) as draft:
                    if store.path(name).exists():
                        advance(info.size)
                    elif draft:
                        for size in _complete(draft, info, reader):
                            advance(size)
                        draft.replace(store.path(name))
                    else:
                        continue
                del missing[name]


@contextmanager
def _draft_of(path: Path, is_needed: bool) -> Iterator[Path | None]:
    """The draft that outlives a process, so that the next can resume it. If that is in use, a private one or none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path.with_suffix(".lock"))
    with suppress(Timeout):
        lock.acquire(blocking=False)
    private = path.with_suffix(f".{uuid.uuid4().hex}.draft")
    try:
        yield path.with_suffix(".part") if lock.is_locked else private if is_needed else None
    finally:
        lock.release()
        private.unlink(missing_ok=True)


def _complete(draft: Path, info: TensorInfo, reader: "_Reader") -> Iterator[int]:
    """Yield the sizes of the pieces, starting with what was there already."""
    with draft.open("ab") as file:
        kept = file.truncate(min(file.tell(), info.size))
        crc = checksum(draft, kept)
        yield kept
        for piece in reader.read(info.file, info.start + kept, info.end):
            file.write(piece)
            crc = zlib.crc32(piece, crc)
            yield len(piece)
        file.write(trailer(crc))


class _Reader:
    """Tensors that lie side by side come in one request, since the Hub limits the number of those."""

    def __init__(self, origins: OriginChain, in_order: list[TensorInfo]) -> None:
        self._origins = origins
        # For the end of each tensor, the end of the last that follows it without a gap.
        self._reach: dict[tuple[str, int], int] = {}
        reach_from: dict[tuple[str, int], int] = {}
        for info in reversed(in_order):
            reach = self._reach[info.file, info.end] = reach_from.get((info.file, info.end), info.end)
            reach_from[info.file, info.start] = reach
        self._pieces: Generator[bytes, None, None] | None = None
        self._place = "", 0
        self._rest = memoryview(b"")

    def read(self, file: str, start: int, end: int) -> Iterator[memoryview]:
        if self._pieces is None or self._place != (file, start):
            self.close()
            self._pieces = self._origins.stream(file, start, self._reach[file, end])
        while start < end:
            arrived = self._rest or memoryview(next(self._pieces))
            piece, self._rest = arrived[: end - start], arrived[end - start :]
            start += len(piece)
            yield piece
        self._place = file, end

    def close(self) -> None:
        if self._pieces:
            self._pieces.close()
        self._pieces, self._rest = None, memoryview(b"")
