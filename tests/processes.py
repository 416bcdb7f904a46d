"""Real shardctl processes, started as a user would start them."""

import contextlib
import itertools
import json
import os
import random
import socket
import subprocess
import sys
import time
from pathlib import Path

SHARDCTL = [sys.executable, "-m", "shardctl"]
# Enough for a download and a first compilation on a slow machine.
READY_SECONDS = 240


def wait_until(condition, seconds=60):
    """Return the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{condition} did not come true in {seconds} s"
        time.sleep(0.02)
    return value


def _own_ports():
    """Every fourth port below those of outgoing connections, divided among pytest's processes.

    A port is free until its broker starts, and again after a kill, so only this keeps two clusters from sharing one.
    """
    index = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    count = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
    ports = range(20_000, 30_000, 4)[index::count]
    return itertools.cycle(random.sample(ports, len(ports)))


_PORTS = _own_ports()


def free_port():
    """A port with the next two free too."""
    for port in itertools.islice(_PORTS, 100):
        with contextlib.ExitStack() as stack, contextlib.suppress(OSError):
            for offset in range(3):
                stack.enter_context(socket.socket()).bind(("127.0.0.1", port + offset))
            return port
    raise AssertionError("no free port")


def share_kernels(home):
    """Make `home` a SHARDCTL_HOME that has none of the tests' weights, but all of their compiled kernels."""
    kernels = Path(os.environ["SHARDCTL_HOME"], "cache", "kernels")
    kernels.mkdir(parents=True, exist_ok=True)
    (home / "cache").mkdir(parents=True)
    (home / "cache" / "kernels").symlink_to(kernels)


class Processes:
    """One cluster's processes, with their own state folder and the shared cache. All are killed at the end."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.home = self.folder / "home"
        self.home.mkdir()
        shared_cache = Path(os.environ["SHARDCTL_HOME"], "cache")
        shared_cache.mkdir(parents=True, exist_ok=True)
        (self.home / "cache").symlink_to(shared_cache)
        self.env = os.environ | {"SHARDCTL_HOME": str(self.home)}
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.url = f"http://127.0.0.1:{self.port + 2}"
        self._started = []
        self._numbers = itertools.count()

    def run(self, *arguments, program=SHARDCTL, env=None, timeout=READY_SECONDS, **options):
        """Run a command to its end."""
        options.setdefault("text", True)
        command, env = [*program, *map(str, arguments)], self.env | (env or {})
        return subprocess.run(command, env=env, capture_output=True, timeout=timeout, check=False, **options)

    def start(self, *arguments, program=SHARDCTL, env=None):
        """Start a command. Its output is in the file `log`."""
        log = self.folder / f"{next(self._numbers)}-{arguments[0]}.log"
        with log.open("wb") as output:
            command, env = [*program, *map(str, arguments)], self.env | (env or {})
            process = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        process.log = log
        self._started.append(process)
        return process

    def broker(self, *options, **settings):
        return self.start("broker", "--port", self.port, "--no-http", "--no-announce", *options, **settings)

    def worker(self, name, *options, **settings):
        defaults = ("--broker", self.address, "--name", name, "--threads", 1, "--memory", "4GB")
        return self.start("worker", *defaults, *options, **settings)

    def keys(self, *options):
        return json.loads(self.run("keys", "--json", *options).stdout)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._started:
            process.kill()
        for process in self._started:
            process.wait()
            print(f"--- {process.log.name}\n{process.log.read_text(errors='replace')[-3000:]}")  # shown on failure
