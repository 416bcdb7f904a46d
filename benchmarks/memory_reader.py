"""The fastest that this machine's threads can read a number of bytes: the ceiling on decode speed.

NumPy is no measure of that. Its reductions read one stream without prefetching, which the engine's products beat.
"""

import itertools
import mmap
import time
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from shardctl.worker.engines.cpu.jobs import Pointer, allocate, scalar
from shardctl.worker.engines.cpu.simd.intrinsics import LANES
from shardctl.worker.engines.cpu.simd.memory import load, prefetch, store
from shardctl.worker.engines.cpu.simd.vectors import splat
from shardctl.worker.engines.cpu.thread_pool import Phase, Program, ThreadPool

# Which way of reading is fastest depends on the processor, so all are tried.
_STREAMS = (1, 2, 4, 8)
_LOOKAHEAD_BYTES = (512, 2048, 8192)
_PASSES = 3
# Enough for a thread that is held up to have its work stolen.
_CHUNKS_FOR_A_THREAD = 32
_ITEM_BYTES = np.int32().itemsize


class ReadJob(NamedTuple):
    """The arguments of `read`. Sizes are in elements, of which a vector holds one cache line."""

    data: Pointer
    streams: int  # that a chunk is divided into, and that are read side by side
    stream_size: int
    lookahead: int
    sums: Pointer  # a vector for each chunk, so that the loads cannot be optimised away


def read(job: ReadJob, chunk: int, thread: int) -> None:
    data = job.data + chunk * job.streams * job.stream_size
    total = splat(0)
    for offset in range(0, job.stream_size, LANES):
        for stream in range(job.streams):
            at = stream * job.stream_size + offset
            prefetch(data, at + job.lookahead)
            total += load(data, at)
    store(job.sums, chunk * LANES, total)


class MemoryReader:
    """A buffer of about `size` bytes, and the engine's own thread pool to read it.

    With the size of a model's weights, the processor's caches hold as much of it as they do of those.
    """

    def __init__(self, size: int, threads: int) -> None:
        chunks = threads * _CHUNKS_FOR_A_THREAD
        granule = LANES * max(_STREAMS)
        chunk_size = size // _ITEM_BYTES // chunks // granule * granule
        self.size = chunks * chunk_size * _ITEM_BYTES
        data = _filled_buffer(self.size)
        sums = Pointer(allocate(np.int32, chunks * LANES))
        self._programs = []
        for streams, lookahead in itertools.product(_STREAMS, _LOOKAHEAD_BYTES):
            job = ReadJob(data, streams, chunk_size // streams, lookahead // _ITEM_BYTES, sums)
            self._programs.append(Program([Phase(read, job, scalar(chunks))]))
        self._pool = ThreadPool(threads)

    def bytes_per_second(self) -> float:
        """In the fastest of several passes, with each way of reading."""
        seconds = []
        for program in self._programs * _PASSES:
            started = time.perf_counter()
            self._pool.run(program)
            seconds.append(time.perf_counter() - started)
        return self.size / min(seconds)

    def close(self) -> None:
        self._pool.close()


def _filled_buffer(size: int) -> Pointer:
    """In huge pages, as converted weights are. No two pages are alike, or the system could back them with one."""
    memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    data = np.frombuffer(memory, np.int32)
    data[::LANES] = np.arange(len(data) // LANES, dtype=np.int32)
    return Pointer(data)
