"""Runs the core's slow jobs on threads, and hands their outcomes back to the routing loop."""

import logging
import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any

from shardctl.broker.core.outbox import Job
from shardctl.shared.errors import BrokerError, ShardctlError
from shardctl.shared.net.transport import Wakeup

log = logging.getLogger(__name__)

_THREADS_PER_QUEUE = 4

_JobQueue = SimpleQueue[Job[Any] | None]  # None ends a thread


class JobRunner:
    """Two thread pools: one for jobs that may wait for the network, and one for the rest.

    They are daemon threads rather than an executor, whose threads would hold up the exit until a download ends.
    """

    def __init__(self, wakeup: Wakeup) -> None:
        self._wakeup = wakeup
        self._transfers = _JobQueue()
        self._computations = _JobQueue()
        self._outcomes: SimpleQueue[Callable[[], None]] = SimpleQueue()
        for queue in (self._transfers, self._computations):
            for _ in range(_THREADS_PER_QUEUE):
                threading.Thread(target=self._work, args=(queue,), name="job", daemon=True).start()

    def start(self, job: Job[Any]) -> None:
        queue = self._transfers if job.is_transfer else self._computations
        queue.put(job)

    def deliver_outcomes(self) -> None:
        """Call `done` or `failed` of each job that has ended, on the caller's thread."""
        while not self._outcomes.empty():
            callback = self._outcomes.get()
            callback()

    def close(self) -> None:
        for queue in (self._transfers, self._computations):
            for _ in range(_THREADS_PER_QUEUE):
                queue.put(None)

    def _work(self, queue: _JobQueue) -> None:
        while job := queue.get():
            self._outcomes.put(_run(job))
            del job  # or it would keep its prompt until the next comes
            self._wakeup.set()


def _run(job: Job[Any]) -> Callable[[], None]:
    """Do a job, and return the call that reports its outcome."""
    try:
        return partial(job.done, job.work())
    except ShardctlError as error:
        return partial(job.failed, error)
    except Exception as error:
        log.debug("a job failed", exc_info=True)
        return partial(job.failed, BrokerError(f"The broker could not do this: {error!r}"))
