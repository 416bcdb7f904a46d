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

_THREADS = 4


class Jobs:
    """Daemon threads rather than an executor, whose threads would hold up the exit until a download ends."""

    def __init__(self, wakeup: Wakeup) -> None:
        self._wakeup = wakeup
        self._waiting: dict[bool, SimpleQueue[Job[Any] | None]] = {False: SimpleQueue(), True: SimpleQueue()}
        self._finished: SimpleQueue[Callable[[], None]] = SimpleQueue()
        for lane in [*self._waiting.values()] * _THREADS:
            threading.Thread(target=self._work, args=(lane,), name="job", daemon=True).start()

    def start(self, job: Job[Any]) -> None:
        self._waiting[job.is_transfer].put(job)

    def deliver(self) -> None:
        while not self._finished.empty():
            self._finished.get()()

    def close(self) -> None:
        for lane in [*self._waiting.values()] * _THREADS:
            lane.put(None)

    def _work(self, lane: "SimpleQueue[Job[Any] | None]") -> None:
        while job := lane.get():
            try:
                outcome = partial(job.done, job.work())
            except ShardctlError as error:
                outcome = partial(job.failed, error)
            except Exception as error:
                log.debug("a job failed", exc_info=True)
                outcome = partial(job.failed, BrokerError(f"The broker could not do this: {error!r}"))
            self._finished.put(outcome)
            self._wakeup.set()
