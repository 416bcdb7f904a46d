"""The engines. Each is a package with `SUPPORT`, `devices()` and `create()`, which imports its libraries late."""

import importlib
import importlib.util
import logging
import math
from collections.abc import Iterator
from contextlib import suppress
from types import ModuleType

from shardctl.shared.errors import InvalidRequestError, ShardctlError, WorkerError
from shardctl.shared.models.support import Support
from shardctl.worker.engines.base import Device, Engine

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


def create_engine(name: str, device: str | None, threads: int, worker_index: int = 0) -> Engine:
    """Create the engine of that name, or the best that works for "auto".

    Without `device`, the workers of a machine are dealt out over its accelerators by their `worker_index`.
    """
    if name != "auto":
        if name not in ENGINES:
            raise InvalidRequestError(f"There is no engine {name!r}. Choose auto, {', '.join(ENGINES)}.")
        engine: Engine = _package(name).create(device or _round_robin(devices_of(name), worker_index).name, threads)
        return engine
    for candidate in _candidates(device, worker_index):
        try:
            return create_engine(candidate.engine, candidate.name, threads)
        except ShardctlError as error:
            if device or candidate.engine == "cpu":
                raise
            log.warning(
                "cannot use the %s engine on %s, so trying the next: %s", candidate.engine, candidate.name, error
            )
    raise InvalidRequestError(f"No engine has the device {device!r}. `shardctl doctor` lists them.")


def count_devices(engine: str) -> int:
    """The accelerators of that engine, or for "auto" of the first that has any. Without one, the processor counts."""
    for name in ENGINES if engine == "auto" else [engine]:
        with suppress(WorkerError):  # the worker will say so
            if count := sum(device.is_accelerator for device in devices_of(name)):
                return count
    return 1


def workers_per_device(engine: Engine, workers: int, is_device_given: bool) -> int:
    """How many of a machine's workers are on this one's device."""
    if is_device_given:
        return workers
    accelerators = [device for device in devices_of(engine.name) if device.is_accelerator]
    return math.ceil(workers / max(len(accelerators), 1))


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


def _package(engine: str) -> ModuleType:
    if not all(map(importlib.util.find_spec, ENGINES[engine])):
        raise WorkerError(f"The {engine} engine is not installed. In shardctl's folder, run: pip install '.[{engine}]'")
    return importlib.import_module(f"{__name__}.{engine}")
