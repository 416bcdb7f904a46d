"""A broker and workers that a benchmark can kill and start again, on loopback."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Self

from shardctl.shared.paths import cache_folder

Process = subprocess.Popen[bytes]


class Processes:
    """The processes of one cluster. They share the usual cache, but keep their state in a folder of their own."""

    def __init__(self) -> None:
        self._home = tempfile.TemporaryDirectory(prefix="shardctl-benchmark-")
        cache_folder().mkdir(parents=True, exist_ok=True)
        Path(self._home.name, "cache").symlink_to(cache_folder())
        self.port = _free_port_pair()
        self.address = f"127.0.0.1:{self.port}"
        self._started: list[Process] = []

    def python(self, module: str, *arguments: object) -> Process:
        command = [sys.executable, "-m", module, *map(str, arguments)]
        environment = os.environ | {"SHARDCTL_HOME": self._home.name}
        self._started.append(subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL))
        return self._started[-1]

    def broker(self, *options: object) -> Process:
        return self.python("shardctl", "broker", "--port", self.port, "--no-http", *options)

    def gateway(self) -> tuple[Process, int]:
        """Start a gateway, and return it with its port once it listens."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        process = self.python("shardctl", "gateway", "--broker", self.address, "--http-port", port)
        while process.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    return process, port
            time.sleep(0.1)
        raise OSError("The gateway did not start.")

    def worker(self, name: str, threads: int = 1, broker: str | None = None) -> Process:
        options = ("--broker", broker or self.address, "--name", name, "--threads", threads, "--memory", "4GB")
        return self.python("shardctl", "worker", *options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._started:
            process.kill()
            process.wait()
        self._home.cleanup()


def _free_port_pair() -> int:
    """Below the range of outgoing connections, one of which could otherwise take it while the broker is down."""
    for port in range(27_700, 28_700, 2):
        with socket.socket() as first, socket.socket() as second:
            try:
                first.bind(("127.0.0.1", port))
                second.bind(("127.0.0.1", port + 1))
            except OSError:
                continue
            return port
    raise OSError("No two neighbouring ports are free.")
