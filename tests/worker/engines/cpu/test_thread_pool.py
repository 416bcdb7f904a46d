from typing import NamedTuple

import numpy as np
import pytest

from shardctl.worker.engines.cpu.jobs import Pointer, scalar
from shardctl.worker.engines.cpu.simd.threads import atomic_add, atomic_read, pause
from shardctl.worker.engines.cpu.thread_pool import Phase, Program, ThreadPool


class Tally(NamedTuple):
    finished: Pointer
    due: int
    visits: Pointer


def visit(job, chunk, thread):
    """Counts only if every chunk of every earlier phase has finished."""
    atomic_add(job.visits + chunk, 1 if atomic_read(job.finished) >= job.due else 1000)
    atomic_add(job.finished, 1)


class Meeting(NamedTuple):
    arrived: Pointer
    threads: int
    attended: Pointer


def meet(job, chunk, thread):
    atomic_add(job.arrived, 1)
    while atomic_read(job.arrived) < job.threads:
        pause()
    job.attended[chunk] = thread


@pytest.mark.parametrize("threads", [1, 2, 9])
def test_each_chunk_runs_once_and_phases_do_not_overlap(threads):
    sizes, finished = [0, 1, 2, 3, 50, 1, 1000, 8] * 4, scalar()
    visits = [np.zeros(size + 1, np.int64) for size in sizes]
    jobs = [Tally(finished, sum(sizes[:index]), Pointer(counts)) for index, counts in enumerate(visits)]
    pool, program = (
        ThreadPool(threads),
        Program([Phase(visit, job, scalar(n)) for job, n in zip(jobs, sizes, strict=True)]),
    )
    for _ in range(300):
        finished[0] = 0
        pool.run(program)
    pool.close()
    assert [counts.tolist() for counts in visits] == [[300] * size + [0] for size in sizes]


def test_every_thread_is_woken_for_its_share():
    """No chunk can end until all have started, so a lost wake-up hangs."""
    pool, job = ThreadPool(4), Meeting(scalar(), 4, Pointer(np.zeros(4, np.int64)))
    program = Program([Phase(meet, job, scalar(4))])
    for _ in range(30):
        job.arrived[0] = 0
        pool.run(program)
        assert sorted(job.attended.array) == [0, 1, 2, 3]
    pool.close()
