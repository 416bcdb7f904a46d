"""The engines. Each is a package with `SUPPORT`, `devices()` and `create()`, which imports its libraries late."""

import importlib
import importlib.util
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import ModuleType

from shardctl.shared.errors import InvalidRequestError, ShardctlError, WorkerError
from shardctl.shared.models.support import Support
from shardctl.worker.engines.base import Device, Engine
from shardctl.worker.engines.tinygrad.gpus import find_gpus, nvidia_driver_problem
from shardctl.worker.engines.tinygrad.nvidia.nvrtc import INSTALL

log = logging.getLogger(__name__)

# In the order that `auto` prefers their accelerators, each with the packages that it needs.
ENGINES = {"mlx": ("mlx", "mlx_lm"), "tinygrad": ("tinygrad",), "cpu": ()}


def support_of(engine: str) -> Support:
    """What the engine declares, whether or not it is installed."""
    support: Support = importlib.import_module(f"{__name__}.{engine}").SUPPORT
    return support


def devices_of(engine: str) -> list[Device]:
    """Best first. Raises, with the remedy, if the engine cannot run here at all."""
    found: list[Device] = _package(engine).devices()
    return found


def create_engine(
    name: str, device: str | None, threads: int, worker_index: int = 0, warn: Callable[[str], None] = log.warning
) -> Engine:
    """Create the engine of that name, or the best that works for "auto".

    Without `device`, the workers of a machine are dealt out over its accelerators by their `worker_index`.
    `warn` is told of each GPU that "auto" has to leave unused.
    """
    if name != "auto":
        if name not in ENGINES:
            raise InvalidRequestError(f"There is no engine {name!r}. Choose auto, {', '.join(ENGINES)}.")
        engine: Engine = _package(name).create(device or _round_robin(devices_of(name), worker_index).name, threads)
        if name == "tinygrad" and not device:
            _warn_of_unreachable_cards(warn)
        return engine
    for candidate in _candidates(device, worker_index):
        if not device and not candidate.is_accelerator:
            _warn_of_unreachable_cards(warn)
        try:
            return create_engine(candidate.engine, candidate.name, threads)
        except ShardctlError as error:
            if device or candidate.engine == "cpu":
                raise
            warn(unused_note(candidate, str(error)))
    if device and device.upper().startswith("CUDA"):
        for _, problem in unreachable_cards():
            raise WorkerError(problem)
    raise InvalidRequestError(f"No engine has the device {device!r}. `shardctl doctor` lists them.")


def unreachable_cards() -> list[tuple[Device, str]]:
    """The NVIDIA cards that the tinygrad engine cannot even try, each with the reason."""
    if problem := nvidia_driver_problem():
        return [(Device("tinygrad", "CUDA", "an NVIDIA card", is_accelerator=True), problem)]
    if _is_installed("tinygrad"):
        return []
    problem = f"The engine for NVIDIA's cards is not installed. {INSTALL}"
    cards = [gpu for gpu in find_gpus() if gpu.name.startswith("CUDA")]
    return [(Device("tinygrad", card.name, card.description, is_accelerator=True), problem) for card in cards]


def unused_note(device: Device, problem: str) -> str:
    return f"{device.name} ({device.description}) is not used. {problem}"


def accelerators_of(engine: str) -> list[Device]:
    """Those of that engine, or for "auto" of the first that has any."""
    for name in ENGINES if engine == "auto" else [engine]:
        with suppress(WorkerError):  # the worker will say so
            if found := [device for device in devices_of(name) if device.is_accelerator]:
                return found
    return []


def workers_per_device(engine: Engine, workers: int, is_device_given: bool) -> int:
    """How many of a machine's workers are on this one's device."""
    if is_device_given:
        return workers
    accelerators = [device for device in devices_of(engine.name) if device.is_accelerator]
    return math.ceil(workers / max(len(accelerators), 1))


def _warn_of_unreachable_cards(warn: Callable[[str], None]) -> None:
    for card, problem in unreachable_cards():
        warn(unused_note(card, problem))


def _candidates(wanted: str | None, worker_index: int) -> Iterator[Device]:
    """On a processor the other engines are many times slower than `cpu`, so only their accelerators count."""
    for engine in ENGINES:
        try:
            devices = [device for device in devices_of(engine) if device.is_accelerator or engine == "cpu"]
        except WorkerError:
            continue
        if wanted:
            yield from (device for device in devices if device.name.lower() == wanted.lower())
        elif devices:
            yield _round_robin(devices, worker_index)


def _round_robin(devices: list[Device], worker_index: int) -> Device:
    """One of the accelerators, or of the other devices if there is none."""
    best = [device for device in devices if device.is_accelerator == devices[0].is_accelerator]
    return best[worker_index % len(best)]


def _is_installed(engine: str) -> bool:
    return all(map(importlib.util.find_spec, ENGINES[engine]))


def _package(engine: str) -> ModuleType:
    if not _is_installed(engine):
        extra = "cuda" if engine == "tinygrad" and unreachable_cards() else engine
        raise WorkerError(f"The {engine} engine is not installed. In shardctl's folder, run: pip install '.[{extra}]'")
    return importlib.import_module(f"{__name__}.{engine}")
