"""Child processes that answer requests over pipes, for native code that a request can crash or keep busy."""

import atexit
import hashlib
import resource
import signal
import struct
import subprocess
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import IO

_REQUEST_HEADER = struct.Struct("<Qd")  # the length, and the seconds of CPU time that the request may take
_ANSWER_HEADER = struct.Struct("<Q")
_MEMORY_BYTES = 2 << 30
_CACHE_ENTRY_BYTES = 256  # about what an answer costs to keep, beyond its length


class ChildEndedError(Exception):
    """A child process ended before it answered."""

    def __init__(self, status: int) -> None:
        super().__init__(f"a child process ended with status {status}")
        self.status = status
        self.ran_out_of_time = status == -signal.SIGPROF


class _Child:
    """One child process, which answers one request at a time."""

    def __init__(self, module: str) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is for the parent
        )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, request: bytes, cpu_seconds: float) -> bytes:
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError, EOFError):
            _write(self._process.stdin, _REQUEST_HEADER.pack(len(request), cpu_seconds), request)
            [length] = _ANSWER_HEADER.unpack(_read(self._process.stdout, _ANSWER_HEADER.size))
            return _read(self._process.stdout, length)
        self.close()
        raise ChildEndedError(self._process.returncode)

    def close(self) -> None:
        self._process.kill()
        with suppress(BrokenPipeError):  # part of a request was still unsent
            self._process.communicate()


class ChildPool:
    """The idle children of one module, which calls `serve_parent`, and their latest answers.

    A thread has a child to itself, so it waits for no other.
    """

    def __init__(self, module: str, cache_bytes: int) -> None:
        self._module = module
        self._lock = threading.Lock()
        self._idle: list[_Child] = []
        self._answers: OrderedDict[bytes, bytes] = OrderedDict()  # by the hash of the request, oldest first
        self._free_bytes = cache_bytes
        atexit.register(self.close)

    def ask(self, request: bytes, cpu_seconds: float) -> bytes:
        """Raises `ChildEndedError` if the request ends its child."""
        key = hashlib.sha256(request).digest()
        with self._lock:
            if key in self._answers:
                self._answers.move_to_end(key)
                return self._answers[key]
        child = self._take_child()
        answer = child.ask(request, cpu_seconds)
        with self._lock:
            self._idle.append(child)
            if key not in self._answers:
                self._keep(key, answer)
        return answer

    def close(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().close()

    def _keep(self, key: bytes, answer: bytes) -> None:
        self._answers[key] = answer
        self._free_bytes -= len(answer) + _CACHE_ENTRY_BYTES
        while self._free_bytes < 0:
            _, oldest = self._answers.popitem(last=False)
            self._free_bytes += len(oldest) + _CACHE_ENTRY_BYTES

    def _take_child(self) -> _Child:
        with self._lock:
            while self._idle:
                child = self._idle.pop()
                if child.is_alive:
                    return child
                child.close()
        return _Child(self._module)


def serve_parent(answer_to: Callable[[bytes], bytes]) -> None:
    """Answer a `ChildPool`, with bounded memory and time, until its process ends."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # the limit is lower already, or the system has none
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    with suppress(EOFError):
        while True:
            length, cpu_seconds = _REQUEST_HEADER.unpack(_read(sys.stdin.buffer, _REQUEST_HEADER.size))
            signal.setitimer(signal.ITIMER_PROF, cpu_seconds)  # its signal ends the process, even in native code
            answer = answer_to(_read(sys.stdin.buffer, length))
            _write(sys.stdout.buffer, _ANSWER_HEADER.pack(len(answer)), answer)


def _read(pipe: IO[bytes], length: int) -> bytes:
    content = pipe.read(length)
    if len(content) < length:
        raise EOFError
    return content


def _write(pipe: IO[bytes], header: bytes, content: bytes) -> None:
    pipe.writelines([header, content])
    pipe.flush()
