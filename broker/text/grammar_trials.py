"""Tries each new grammar in a child process. The compiler is native code, which a schema can crash or keep busy."""

import atexit
import hashlib
import json
import signal
import subprocess
import sys
import threading
import time
from collections import OrderedDict
from contextlib import suppress

from shardctl.broker.text import grammar_trial_process
from shardctl.shared.errors import InvalidRequestError

TRIAL_CPU_SECONDS = 10.0
REQUEST_SECONDS = 60.0  # for all the trials of one request
_CACHED_TRIALS = 8192


class TrialProcess:
    """One child process, which runs one trial at a time."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", grammar_trial_process.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is for the broker
        )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def run(self, trial: bytes) -> str:
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            self._process.stdin.write(trial + b"\n")
            self._process.stdin.flush()
        if answer := self._process.stdout.readline():
            return str(json.loads(answer))
        self.close()
        if self._process.returncode == -signal.SIGPROF:
            raise InvalidRequestError(f"A schema takes more than {TRIAL_CPU_SECONDS:g} s to compile. Simplify it.")
        raise InvalidRequestError(
            f"A schema is too complex: its compiler ended with status {self._process.returncode}. Simplify it."
        )

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()


class TrialPool:
    """The idle child processes and the latest results. A thread has a child to itself, so it waits for no other."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[TrialProcess] = []
        self._results: OrderedDict[bytes, str] = OrderedDict()

    def run(self, trial: bytes) -> str:
        key = hashlib.sha256(trial).digest()
        with self._lock:
            if key in self._results:
                self._results.move_to_end(key)
                return self._results[key]
        process = self._take_process()
        result = process.run(trial)
        with self._lock:
            self._idle.append(process)
            self._results[key] = result
            if len(self._results) > _CACHED_TRIALS:
                self._results.popitem(last=False)
        return result

    def close(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().close()

    def _take_process(self) -> TrialProcess:
        with self._lock:
            while self._idle:
                process = self._idle.pop()
                if process.is_alive:
                    return process
                process.close()
        return TrialProcess()


_POOL = TrialPool()
atexit.register(_POOL.close)


class Trials:
    """The trials of one request, which share a time limit."""

    def __init__(self) -> None:
        self._deadline = time.monotonic() + REQUEST_SECONDS

    def problem(self, grammar: str, text: str | None = None) -> str:
        """Say why the grammar does not compile, or why an answer cannot begin with `text`. Empty if all is well."""
        if time.monotonic() >= self._deadline:
            raise InvalidRequestError(f"The schemas take more than {REQUEST_SECONDS:g} s to compile. Send fewer.")
        return _POOL.run(json.dumps([grammar, text, TRIAL_CPU_SECONDS]).encode())
