"""Child processes that end with their parent: the parent's side, and then the child's.

A child reports in one line of its standard output whether it has started. It watches its parent's process, and
exits however that ends.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping

import msgspec
import psutil
from msgspec import Struct

from shardctl.shared.errors import Failure, ShardctlError

# `os.getppid()` will not do: the parent may be gone before the child asks, and Windows puts a launcher between them.
_PARENT_VARIABLE = "SHARDCTL_PARENT_PID"
_POLL_SECONDS = 0.25


class StartupReport(Struct, frozen=True):
    """The line in which a child tells its parent that it has started, or why not."""

    port: int = 0  # where a broker or a gateway listens
    needs_key: bool = False
    failure: Failure | None = None
    notes: tuple[str, ...] = ()  # what a worker's user should know, whatever the log level


class ChildProcess:
    """A running `shardctl COMMAND`, in a session of its own so that Ctrl-C reaches only the parent."""

    def __init__(self, name: str, command: str, options: Mapping[str, object], key: str | None = None) -> None:
        self.name = name
        flags = [flag for option, value in options.items() for flag in _flags(option.replace("_", "-"), value)]
        environment = os.environ.copy()
        environment[_PARENT_VARIABLE] = str(os.getpid())
        environment.pop("SHARDCTL_KEY", None)
        environment.pop("SHARDCTL_KEY_FILE", None)
        if key:
            environment["SHARDCTL_KEY"] = key  # not a flag, which other users could see
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "shardctl", command, "--supervised", *flags],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            env=environment,
            start_new_session=True,
        )
        self.pid = self._process.pid

    def wait_until_started(self, error_type: type[ShardctlError]) -> StartupReport:
        """Return the child's report. Raise the failure that it reports, or `error_type` if it exits without a word."""
        line = self._process.stdout.readline() if self._process.stdout else b""
        try:
            report = msgspec.json.decode(line, type=StartupReport)
        except msgspec.DecodeError:
            raise error_type(f"The {self.name} exited while starting.") from None
        if report.failure:
            raise report.failure.error()
        return report

    @property
    def exit_message(self) -> str | None:
        """A sentence on how it ended, or None while it runs."""
        code = self._process.poll()
        if code is None:
            return None
        if code < 0:
            return f"The {self.name} was killed by signal {-code}."
        return f"The {self.name} exited with status {code}."

    def failure_message(self) -> str | None:
        """Once it has exited: any failure that it reported after its start, or how it ended. None for status 0."""
        if self._process.returncode == 0:
            return None
        rest = self._process.stdout.read() if self._process.stdout else b""
        with contextlib.suppress(msgspec.DecodeError):
            if failure := msgspec.json.decode(rest, type=StartupReport).failure:
                return failure.message
        return self.exit_message

    def terminate(self) -> None:
        self._process.terminate()

    def kill(self) -> None:
        """End it at once. Nothing is lost: what a child stores, it replaces atomically."""
        self._process.kill()
        if self._process.stdout:
            self._process.stdout.close()

    def stop(self, grace_seconds: float) -> None:
        """Ask it to end, and kill it if it has not in that time."""
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(grace_seconds)
        self.kill()
        self.wait()

    def wait(self) -> None:
        self._process.wait()


def report_startup(report: StartupReport) -> None:
    print(msgspec.json.encode(report).decode(), flush=True)


@contextlib.contextmanager
def supervised_startup(is_supervised: bool) -> Iterator[None]:
    """Wrap a command's startup. A child hands its failure to its parent to print, so that there is one message."""
    if is_supervised:
        _exit_with_parent()
    try:
        yield
    except ShardctlError as error:
        if not is_supervised:
            raise
        report_startup(StartupReport(failure=Failure.of(error)))
        sys.exit(1)


def on_termination(callback: Callable[[], None]) -> None:
    """Have SIGINT and SIGTERM call it, in place of ending the process."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: callback())


def _flags(option: str, value: object) -> list[str]:
    if value is None or value is False:
        return []
    if value is True:
        return [f"--{option}"]
    if isinstance(value, list):
        return [f"--{option}={each}" for each in value]
    return [f"--{option}={value}"]


def _exit_with_parent() -> None:
    """Poll the parent. On Windows, a thread that waited on a pipe from it would block NumPy's import."""
    parent_pid = int(os.environ.get(_PARENT_VARIABLE, os.getppid()))

    def watch() -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            parent = psutil.Process(parent_pid)
            while parent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(_POLL_SECONDS)
        os._exit(0)

    threading.Thread(target=watch, name="parent", daemon=True).start()
