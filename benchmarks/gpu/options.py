"""The command line, which every process of a run reads alike."""

import argparse
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.gpu.bundle import ROOT

BESIDE_THE_BUILD = ("references", "sampler", "failover")
CHECKS = (*BESIDE_THE_BUILD, "kernels")
# In the order in which they run, so that a run that is short of time has what matters most.
PARTS = (*BESIDE_THE_BUILD, "llama-q4_k_m", "q4_k_m", "mlx4", "llama-bf16", "bf16", "two-workers", "profile", "kernels")
MOST_TOKENS = 128


@dataclass(frozen=True)
class Options:
    """What the user asked for."""

    prepare: bool
    python_version: str
    complete: bool
    without: list[str]
    bundle: Path
    work: Path
    device: str  # once the other cards are hidden
    card: int | None  # which of NVIDIA's cards that is
    parts: list[str] | None  # None stands for all that are not finished
    profile: bool
    seconds: int
    shape: str
    repeats: int
    tokens: int
    llama_cpp: Path | None


def parse_options(arguments: Sequence[str], description: str | None = None) -> Options:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=description)
    add = parser.add_argument
    add("--device", type=str.upper, default="CUDA:0", help="as `shardctl doctor` names it (default: %(default)s)")
    add("--parts", nargs="+", choices=PARTS, metavar="PART", help=f"run these, finished or not: {', '.join(PARTS)}")
    add("--profile", action="store_true", help="also time each kernel of a step")
    add("--seconds", type=_positive, default=570, help="the time budget (default: %(default)s)")
    add("--repeats", type=_positive, default=5, help="of each timing (default: %(default)s)")
    add("--tokens", type=_positive, default=MOST_TOKENS, help="to decode in a stream (default and most: %(default)s)")
    add("--shape", choices=("8b", "tiny"), default="8b", help="`tiny` only tries the command (default: %(default)s)")
    add("--llama-cpp", type=_path, metavar="DIR", help="a build to use, with its programs in DIR/bin")
    add("--bundle", type=_path, default=ROOT / "gpu-bundle", metavar="DIR", help="what --prepare makes")
    work = Path.home() / ".cache" / "shardctl" / "gpu-check"
    add("--work", type=_path, default=work, metavar="DIR", help="for results, builds and models (default: %(default)s)")
    add = parser.add_argument_group("where there is a network").add_argument
    add("--prepare", action="store_true", help="make the bundle, and do nothing else")
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    add("--python-version", default=version, metavar="X.Y", help="that of the GPU's machine (default: %(default)s)")
    add("--complete", action="store_true", help="also take NumPy, Numba and Pillow, for a Python that lacks them")
    add("--without", nargs="+", default=[], metavar="PACKAGE", help="leave out more, which that Python has")
    given = parser.parse_args(arguments)
    if given.tokens > MOST_TOKENS:
        parser.error(f"--tokens must be at most {MOST_TOKENS}")
    if not re.fullmatch(r"3\.[0-9]+", given.python_version):
        parser.error(f"--python-version must be like 3.12, not {given.python_version!r}")
    if given.llama_cpp and not (given.llama_cpp / "bin" / "llama-bench").is_file():
        parser.error(f"{given.llama_cpp} has no bin/llama-bench")
    given.card = None
    if nvidia := re.fullmatch(r"CUDA(?::([0-9]+))?", given.device):
        given.device = "CUDA:0"
        given.card = int(nvidia[1] or 0)
    return Options(**vars(given))


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def _path(text: str) -> Path:
    return Path(text).expanduser().resolve()
