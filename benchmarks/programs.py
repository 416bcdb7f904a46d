"""Running other programs, so that a failure says which one and why, and making files only once."""

import shlex
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

Argument = str | int | Path


class BenchmarkError(Exception):
    """A measurement could not be taken, or would not mean what its row says."""


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def failure(command: list[str], log: str) -> BenchmarkError:
    return BenchmarkError(f"`{shlex.join(command)}` failed:\n" + "\n".join(log.splitlines()[-15:]))


def run(*arguments: Argument) -> str:
    """Return what a program prints, on either stream."""
    command = [str(argument) for argument in arguments]
    try:
        ended = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    except OSError as error:
        raise BenchmarkError(f"{command[0]} cannot be run: {error.strerror}.") from None
    if ended.returncode:
        raise failure(command, ended.stdout)
    return ended.stdout


def made(path: Path, make: Callable[[Path], None]) -> Path:
    """An interrupted run leaves nothing that the next would take for finished."""
    if not path.exists():
        note(f"Making {path}")
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f"{path.name}.partial")
        make(partial)
        partial.rename(path)
    return path
