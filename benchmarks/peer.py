"""Timing llama.cpp with its own benchmark programs."""

import json
import signal
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from benchmarks.programs import Argument, BenchmarkError, failure
from benchmarks.rows import Decode, Layout, Prefill, Workload

_HOST = "127.0.0.1"
_LISTEN_TIMEOUT_SECONDS = 30
# Attention's cost is linear in the depth, so a shorter context ranks the two settings the same for much less.
_TRIAL_DEPTH = 1024


@dataclass(frozen=True)
class Peer:
    """llama.cpp, with one model in one layout."""

    programs: Path  # its bin folder
    gguf: Path
    layout: Layout
    is_on_gpu: bool = False

    def better_flash_attention(self, workload: Workload) -> str:
        """Try "on" and "off", and return the faster."""
        repeats = 3 if isinstance(workload, Decode) and workload.streams == 1 else 1
        trial = replace(workload, depth=min(workload.depth, _TRIAL_DEPTH)) if isinstance(workload, Decode) else workload

        def speed(setting: str) -> float:
            with self.measuring(trial, setting, repeats) as measure:
                return statistics.median(measure() for _ in range(repeats))

        return max(("on", "off"), key=speed)

    @contextmanager
    def measuring(self, workload: Workload, flash_attention: str, repeats: int) -> Iterator[Callable[[], float]]:
        """Give a function that returns the tokens/s of the next repeat.

        One process does all the repeats, so it loads the model and fills a long context once. It is frozen whenever it
        has printed a result: what it does next (a new context, or the prompts) is not timed.
        """
        with ExitStack() as stack:
            arguments, field = self._arguments(workload, repeats)
            arguments += ["-m", self.gguf, "-fa", flash_attention, "-t", self.layout.threads]
            if self.layout.workers > 1:
                servers = [stack.enter_context(self._rpc_server()) for _ in range(self.layout.workers)]
                arguments += ["--rpc", ",".join(servers)]
            if self.layout.workers > 1 or self.is_on_gpu:
                arguments += ["-ngl", 99]
            command = [str(argument) for argument in arguments]
            log = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
            process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True))
            stack.callback(process.kill)

            def measure() -> float:
                process.send_signal(signal.SIGCONT)
                for line in process.stdout or ():
                    if line.startswith("{"):
                        process.send_signal(signal.SIGSTOP)
                        return float(json.loads(line)[field])
                log.seek(0)
                raise failure(command, log.read())

            yield measure

    def _arguments(self, workload: Workload, repeats: int) -> tuple[list[Argument], str]:
        """The command for a workload, and the field of its JSON lines that holds the speed."""

        def repeated(value: int) -> str:
            return ",".join([str(value)] * repeats)

        bench: list[Argument] = [self.programs / "llama-bench", "-o", "jsonl", "-r", 1]
        if isinstance(workload, Prefill):
            # Its warm-up is the whole prompt again. On a processor, loading has already touched the weights.
            warm_up = [] if self.is_on_gpu else ["--no-warmup"]
            return [*bench, "-p", repeated(workload.tokens), "-n", 0, *warm_up], "avg_ts"
        if workload.streams == 1:
            return [*bench, "-p", 0, "-n", repeated(workload.tokens), "-d", workload.depth], "avg_ts"
        context = workload.streams * (workload.depth + workload.tokens)
        batched: list[Argument] = [self.programs / "llama-batched-bench", "--output-format", "jsonl", "-c", context]
        batched += ["-npp", workload.depth, "-ntg", workload.tokens, "-npl", repeated(workload.streams)]
        return batched, "speed_tg"

    @contextmanager
    def _rpc_server(self) -> Iterator[str]:
        with socket.create_server((_HOST, 0)) as placeholder:
            port = placeholder.getsockname()[1]
        command = [str(self.programs / "ggml-rpc-server"), "-H", _HOST, "-p", str(port), "-t", str(self.layout.threads)]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
            try:
                _wait_until_listening(server)
                yield f"{_HOST}:{port}"
            finally:
                server.kill()


def _wait_until_listening(server: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + _LISTEN_TIMEOUT_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        if any(link.status == psutil.CONN_LISTEN for link in psutil.Process(server.pid).net_connections()):
            return
        time.sleep(0.01)
    raise BenchmarkError("ggml-rpc-server did not start listening.")
