"""Where shardctl keeps things on disk. SHARDCTL_HOME moves all of it."""

import glob
import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    """The folder for what can be made again: converted weights and compiled kernels."""
    home = os.environ.get("SHARDCTL_HOME")
    return Path(home).expanduser() / "cache" if home else platformdirs.user_cache_path("shardctl")


def state_folder() -> Path:
    """The folder for what cannot be made again: a broker's keys, and the list of models that it serves."""
    home = os.environ.get("SHARDCTL_HOME")
    return Path(home).expanduser() / "state" if home else platformdirs.user_state_path("shardctl")


def matching(folder: Path, pattern: str) -> list[Path]:
    """Like `Path.glob`, which in Python 3.11 raises if another process removes a folder meanwhile."""
    return [folder / name for name in glob.glob(pattern, root_dir=folder)]  # noqa: PTH207
