"""Runs a list of phases on several threads, in compiled code and without the GIL.

It is a work-stealing pool, of which the calling thread is thread 0. That one deals each phase's chunks out in one
contiguous queue for each thread, so that each reads its weights as one stream. A thread claims chunks from the front of
its own queue and then steals from the back of the others', so the caller never waits for one that has claimed nothing.
"""

import ctypes
import threading
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from shardctl.worker.engines.cpu.compiler import inline
from shardctl.worker.engines.cpu.jobs import PackedJob, Pointer, Task, allocate
from shardctl.worker.engines.cpu.simd.threads import (
    acquire,
    atomic_add,
    atomic_read,
    atomic_replace,
    atomic_swap,
    call_task,
    integers_at,
    pause,
    release,
)

# Integers that different threads write lie this far apart, on cache lines of their own.
_SPACING = 16
# Some tens of microseconds: longer than the gap between two phases, and shorter than that between two steps.
_SPINS = 3000
_CALLER = 0
# A queue is a range of chunks in one integer, `end << 32 | next`, so that claiming one is a single compare-and-swap.
_END = 1 << 32
# In place of a queue, it tells its thread to end.
_STOPPED = -1

_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_take_lock = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))
_free_lock = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_free_lock", ctypes.pythonapi))


class Phase(NamedTuple):
    """One parallel loop of a step. It ends before the next one starts."""

    task: Task[Any]  # run once for each chunk, in any order
    job: tuple[Any, ...]  # the task's arguments
    chunks: Pointer  # their number, which may change from step to step


class Program:
    """Phases, compiled and laid out for the pool: a task, a job and a number of chunks, each by its address."""

    def __init__(self, phases: Sequence[Phase]) -> None:
        self.phases = phases
        self._jobs = [PackedJob(phase.job) for phase in phases]
        rows = [
            (job.compile(phase.task), job.address, phase.chunks.array.ctypes.data)
            for phase, job in zip(phases, self._jobs, strict=True)
        ]
        self._table = np.array(rows, np.int64)
        self.address: int = self._table.ctypes.data


class _PoolState(NamedTuple):
    """What the threads share."""

    threads: int
    current: Pointer  # the task and the job of the phase that is open
    unfinished: Pointer  # the number of its chunks that are not done
    queues: Pointer  # one for each thread, `_SPACING` apart
    asleep: Pointer  # a flag for each thread, `_SPACING` apart
    locks: Pointer  # one for each thread to sleep on; it is held, except to wake that thread


@inline
def _wake(state: _PoolState, thread: int) -> None:
    asleep = state.asleep + thread * _SPACING
    if atomic_read(asleep) and atomic_swap(asleep, 0):
        release(state.locks[thread])


@inline
def _is_needed(state: _PoolState, thread: int) -> bool:
    """Whether its wait is over: the caller's when the phase is done, another's when it has chunks or must end."""
    if thread == _CALLER:
        return bool(atomic_read(state.unfinished) == 0)
    queue = atomic_read(state.queues + thread * _SPACING)
    return bool(queue == _STOPPED or queue % _END < queue // _END)


@inline
def _wait(state: _PoolState, thread: int) -> None:
    """Spin for a while, and then sleep, until the thread is needed."""
    asleep = state.asleep + thread * _SPACING
    spins = 0
    while not _is_needed(state, thread):
        pause()
        spins += 1
        if spins == _SPINS:
            atomic_swap(asleep, 1)
            # Whoever clears the flag first decides: if a waker does, it releases the lock, which must then be taken.
            if not (_is_needed(state, thread) and atomic_swap(asleep, 0)):
                acquire(state.locks[thread])
            spins = 0


@inline
def _run_chunks(state: _PoolState, thread: int) -> None:
    """Empty the thread's own queue, at turn 0, and then steal from each of the others."""
    done = 0
    for turn in range(state.threads):
        queue = state.queues + (thread + turn) % state.threads * _SPACING
        while True:
            seen = atomic_read(queue)
            first, end = seen % _END, seen // _END
            if first >= end:
                break
            is_stealing = turn > 0
            chunk = end - 1 if is_stealing else first
            rest = seen - _END if is_stealing else seen + 1
            if atomic_replace(queue, seen, rest):
                call_task(state.current[0], state.current[1], chunk, thread)
                done += 1
    if done and atomic_add(state.unfinished, -done) == 0:
        _wake(state, _CALLER)


def _run_program(state: _PoolState, program: int, phases: int) -> None:
    table = integers_at(program)
    for row in range(0, 3 * phases, 3):
        task = table[row]
        job = table[row + 1]
        chunks = integers_at(table[row + 2])[0]
        if chunks <= 1 or state.threads == 1:
            for chunk in range(chunks):
                call_task(task, job, chunk, _CALLER)
            continue
        state.current[0] = task
        state.current[1] = job
        state.unfinished[0] = chunks
        for thread in range(state.threads - 1, -1, -1):
            first = thread * chunks // state.threads
            end = (thread + 1) * chunks // state.threads
            atomic_swap(state.queues + thread * _SPACING, end * _END + first)
            if first < end:
                _wake(state, thread)
        _run_chunks(state, _CALLER)
        _wait(state, _CALLER)


def _worker_loop(state: _PoolState, thread: int, _: int) -> None:
    while atomic_read(state.queues + thread * _SPACING) != _STOPPED:
        _run_chunks(state, thread)
        _wait(state, thread)


def _stop_worker(state: _PoolState, thread: int, _: int) -> None:
    atomic_swap(state.queues + thread * _SPACING, _STOPPED)
    _wake(state, thread)


class ThreadPool:
    """Threads that run programs together with the caller. They end on `close()`, or when the pool is collected."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        current, unfinished, queues, asleep, locks = map(Pointer, allocate(np.int64, 5, threads * _SPACING))
        state = PackedJob(_PoolState(threads, current, unfinished, queues, asleep, locks))
        self._state = state
        self._run_program = _Callback(state.compile(_run_program))
        worker_loop = _Callback(state.compile(_worker_loop))
        stop_worker = _Callback(state.compile(_stop_worker))
        for thread in range(threads):
            locks[thread] = _new_lock()
            _take_lock(int(locks[thread]), 0)
        workers = {}
        for thread in range(1, threads):
            arguments = (state.address, thread, 0)
            workers[thread] = threading.Thread(target=worker_loop, args=arguments, name="cpu-engine", daemon=True)
            workers[thread].start()

        def shut_down() -> None:
            for thread, worker in workers.items():
                stop_worker(state.address, thread, 0)
                worker.join()
            for thread in range(threads):
                _free_lock(int(locks[thread]))

        self.close = weakref.finalize(self, shut_down)
        # At exit another thread may be in the middle of a step, and needs its locks.
        self.close.atexit = False

    def run(self, program: Program) -> None:
        self._run_program(self._state.address, program.address, len(program.phases))
