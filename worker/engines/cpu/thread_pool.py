"""Runs a list of phases on several threads, in compiled code and without the GIL.

The calling thread leads. It deals each phase's chunks out in one contiguous share for each thread, so that each reads
its weights as one stream. A thread claims chunks from the front of its own share and then from the back of the others',
so the leader never waits for a thread that has claimed nothing.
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
    cells_at,
    pause,
    release,
)

# Cells that different threads write lie this far apart, on cache lines of their own.
_SPACING = 16
# Some tens of microseconds: longer than the gap between two phases, and shorter than that between two steps.
_SPINS = 3000
_LEADER = 0
# A share is `end << 32 | next`.
_END = 1 << 32
_DISMISSED = -1

_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_take_lock = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))
_free_lock = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_free_lock", ctypes.pythonapi))


class Phase(NamedTuple):
    """`task` is run once for each chunk, in any order. A phase ends before the next one starts."""

    task: Task[Any]
    job: tuple[Any, ...]
    chunks: Pointer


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


class Board(NamedTuple):
    """What the threads share."""

    threads: int
    current: Pointer  # the task and the job of the phase that is open
    unfinished: Pointer
    shares: Pointer
    asleep: Pointer
    locks: Pointer  # each is held, except to wake its thread


@inline
def _wake(board: Board, thread: int) -> None:
    asleep = board.asleep + thread * _SPACING
    if atomic_read(asleep) and atomic_swap(asleep, 0):
        release(board.locks[thread])


@inline
def _is_needed(board: Board, thread: int) -> bool:
    if thread == _LEADER:
        return bool(atomic_read(board.unfinished) == 0)
    share = atomic_read(board.shares + thread * _SPACING)
    return bool(share == _DISMISSED or share % _END < share // _END)


@inline
def _wait(board: Board, thread: int) -> None:
    asleep, spins = board.asleep + thread * _SPACING, 0
    while not _is_needed(board, thread):
        pause()
        spins += 1
        if spins == _SPINS:
            atomic_swap(asleep, 1)
            # Whoever clears the flag first decides: if a waker does, it releases the lock, which must then be taken.
            if not (_is_needed(board, thread) and atomic_swap(asleep, 0)):
                acquire(board.locks[thread])
            spins = 0


@inline
def _work(board: Board, thread: int) -> None:
    done = 0
    for turn in range(board.threads):
        share = board.shares + (thread + turn) % board.threads * _SPACING
        while True:
            seen = atomic_read(share)
            first, end = seen % _END, seen // _END
            if first >= end:
                break
            if atomic_replace(share, seen, seen - _END if turn else seen + 1):
                call_task(board.current[0], board.current[1], end - 1 if turn else first, thread)
                done += 1
    if done and atomic_add(board.unfinished, -done) == 0:
        _wake(board, _LEADER)


def _lead(board: Board, program: int, phases: int) -> None:
    table = cells_at(program)
    for row in range(0, 3 * phases, 3):
        task, job, chunks = table[row], table[row + 1], cells_at(table[row + 2])[0]
        if chunks <= 1 or board.threads == 1:
            for chunk in range(chunks):
                call_task(task, job, chunk, _LEADER)
            continue
        board.current[0], board.current[1], board.unfinished[0] = task, job, chunks
        for thread in range(board.threads - 1, -1, -1):
            first, end = thread * chunks // board.threads, (thread + 1) * chunks // board.threads
            atomic_swap(board.shares + thread * _SPACING, end * _END + first)
            if first < end:
                _wake(board, thread)
        _work(board, _LEADER)
        _wait(board, _LEADER)


def _help(board: Board, thread: int, _: int) -> None:
    while atomic_read(board.shares + thread * _SPACING) != _DISMISSED:
        _work(board, thread)
        _wait(board, thread)


def _dismiss(board: Board, thread: int, _: int) -> None:
    atomic_swap(board.shares + thread * _SPACING, _DISMISSED)
    _wake(board, thread)


class ThreadPool:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        current, unfinished, shares, asleep, locks = map(Pointer, allocate(np.int64, 5, threads * _SPACING))
        board = PackedJob(Board(threads, current, unfinished, shares, asleep, locks))
        self._lead, serve, dismiss = (_Callback(board.compile(task)) for task in (_lead, _help, _dismiss))
        self._board = board
        for thread in range(threads):
            locks[thread] = _new_lock()
            _take_lock(int(locks[thread]), 0)
        helpers = {
            thread: threading.Thread(target=serve, args=(board.address, thread, 0), name="cpu-engine", daemon=True)
            for thread in range(1, threads)
        }
        for helper in helpers.values():
            helper.start()

        def disband() -> None:
            for thread, helper in helpers.items():
                dismiss(board.address, thread, 0)
                helper.join()
            for thread in range(threads):
                _free_lock(int(locks[thread]))

        self.close = weakref.finalize(self, disband)
        # At exit another thread may be in the middle of a step, and needs its locks.
        self.close.atexit = False

    def run(self, program: Program) -> None:
        self._lead(self._board.address, program.address, len(program.phases))
