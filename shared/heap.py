"""Has a server give freed memory back to the system. glibc would keep all that its largest requests ever took."""

import ctypes
import functools
import platform
import threading
import time

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_LARGE_BLOCK_BYTES = 4 * 2**20
_TRIM_SECONDS = 1.0


@functools.cache
def start_trimming() -> None:
    """This holds for the whole process, and a second call does nothing."""
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    # Left alone, both rise with the largest block freed, and `malloc_trim` does not shrink the other threads' heaps.
    libc.mallopt(_M_MMAP_THRESHOLD, _LARGE_BLOCK_BYTES)
    libc.mallopt(_M_TRIM_THRESHOLD, _LARGE_BLOCK_BYTES)

    def trim() -> None:
        while True:
            time.sleep(_TRIM_SECONDS)
            libc.malloc_trim(0)

    threading.Thread(target=trim, name="trim", daemon=True).start()
