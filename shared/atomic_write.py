"""Writing a file so that it appears whole or not at all."""

import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

DRAFT_SUFFIX = ".draft"


@contextmanager
def atomic_write(
    path: Path,
    *,
    mode: int = 0o666,
    sync: bool = False,
    resumable_draft: Path | None = None,
    unless: Callable[[], bool] = lambda: False,
) -> Iterator[BinaryIO]:
    """Open a draft beside `path`, and rename it to `path` if the block ends without an error.

    With `sync`, the contents reach the disk before the name does. A `resumable_draft` is appended to, and outlives a
    failure; any other draft is removed. If `unless()` holds in the end, the file that is there stays.
    """
    draft = resumable_draft or path.with_name(f"{path.name}.{uuid.uuid4().hex}{DRAFT_SUFFIX}")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with open(draft, "ab", opener=partial(os.open, mode=mode)) as file:
            yield file
            if sync:
                file.flush()
                os.fsync(file.fileno())
        if not unless():
            draft.replace(path)
    finally:
        if not resumable_draft:
            with suppress(OSError):
                draft.unlink()
