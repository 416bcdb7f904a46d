"""Both ends of the tie between a local cluster and its processes.

A child says in one line of its standard output whether it has started, and exits when its standard input closes,
which happens however the parent ends.
"""

import contextlib
import os
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping

import msgspec
from msgspec import Struct

from shardctl.shared.errors import Failure, ShardctlError


class StartupReport(Struct, frozen=True):
    port: int = 0
    http_port: int | None = None
    needs_key: bool = False
    failure: Failure | None = None


class ChildProcess:
    """`shardctl COMMAND`, in a session of its own so that Ctrl-C reaches only the parent."""

    def __init__(self, name: str, command: str, options: Mapping[str, object], key: str | None = None) -> None:
        self.name = name
        flags = [flag for option, value in options.items() for flag in _flags(option.replace("_", "-"), value)]
        inherited = {k: v for k, v in os.environ.items() if k not in ("SHARDCTL_KEY", "SHARDCTL_KEY_FILE")}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "shardctl", command, "--supervised", *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=inherited | ({"SHARDCTL_KEY": key} if key else {}),
            start_new_session=True,
        )
        self.pid = self._process.pid

    def wait_for_greeting(self, kind: type[ShardctlError]) -> StartupReport:
        line = self._process.stdout.readline() if self._process.stdout else b""
        try:
            greeting = msgspec.json.decode(line, type=StartupReport)
        except msgspec.DecodeError:
            raise kind(f"The {self.name} exited while starting.") from None
        if greeting.failure:
            raise greeting.failure.error()
        return greeting

    @property
    def ending(self) -> str | None:
        """How it ended, if it has."""
        code = self._process.poll()
        if code is None:
            return None
        return f"The {self.name} " + (f"was killed by signal {-code}." if code < 0 else f"exited with status {code}.")

    def kill(self) -> None:
        """Nothing is lost by it: what a child stores, it replaces atomically."""
        self._process.kill()
        for pipe in (self._process.stdin, self._process.stdout):
            if pipe:
                pipe.close()

    def wait(self) -> None:
        self._process.wait()


def report_startup(greeting: StartupReport) -> None:
    print(msgspec.json.encode(greeting).decode(), flush=True)


@contextlib.contextmanager
def supervised_startup(is_supervised: bool) -> Iterator[None]:
    """A parent reports its child's failure to start, so that there is one message."""
    if is_supervised:
        _exit_with_parent()
    try:
        yield
    except ShardctlError as error:
        if not is_supervised:
            raise
        report_startup(StartupReport(failure=Failure.of(error)))
        sys.exit(1)


def _flags(option: str, value: object) -> list[str]:
    if value is None or isinstance(value, bool):
        return [f"--{option}"] if value else []
    return [f"--{option}={each}" for each in (value if isinstance(value, list) else [value])]


def _exit_with_parent() -> None:
    def watch() -> None:
        while os.read(sys.stdin.fileno(), 1):
            pass
        os._exit(0)

    threading.Thread(target=watch, name="parent", daemon=True).start()
