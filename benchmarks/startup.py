"""From typing `shardctl run` to the first token: with nothing cached but the checkpoint, and with everything."""

import os
import pty
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from benchmarks.models import Models
from benchmarks.programs import failure
from benchmarks.results import Measurement


def measure_startup(models: Models, model: str, repeats: int) -> Iterator[Measurement]:
    models.folder(model)  # the download is not part of the figure
    command = [str(Path(sys.executable).with_name("shardctl")), "run", "Say hello.", "--model", models.location(model)]
    command += ["--workers", "2", "--max-tokens", "8", "--temperature", "0"]
    with tempfile.TemporaryDirectory(dir=models.work) as home:
        seconds, screen = _first_token(command, home)
        progress = "shows progress" if "compil" in screen.lower() else "SHOWS NO PROGRESS"
        detail = f"once, compiling and converting included; {progress}"
        yield Measurement("First token of `run`, first time", model, "auto", [seconds], "s", detail)
        warm = [_first_token(command, home)[0] for _ in range(repeats)]
        yield Measurement("First token of `run`, cached", model, "auto", warm, "s", "2 workers")


def _first_token(command: list[str], home: str) -> tuple[float, str]:
    """Return the seconds until the answer begins, and what a user's terminal would show beside it."""
    screen, terminal = pty.openpty()
    environment = os.environ | {"SHARDCTL_HOME": home, "TERM": "xterm"}
    with ThreadPoolExecutor(1) as pool:
        shown = pool.submit(_read_screen, screen)
        start = time.perf_counter()
        try:
            process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal, env=environment, bufsize=0)
        finally:
            os.close(terminal)
        answer = process.stdout.read(1) if process.stdout else b""
        seconds = time.perf_counter() - start
        process.communicate()
    if process.returncode or not answer:
        raise failure(command, shown.result())
    return seconds, shown.result()


def _read_screen(screen: int) -> str:
    shown = bytearray()
    with suppress(OSError):  # how Linux says that the last writer has gone
        while piece := os.read(screen, 65536):
            shown += piece
    os.close(screen)
    return shown.decode(errors="replace")
