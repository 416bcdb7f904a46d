"""The engines. Each is a package with `SUPPORT`, `devices()` and `create()`, which imports its libraries late."""

import importlib
import importlib.util
import logging
from collections.abc import Iterator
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


def create_engine(name: str, device: str | None, threads: int, slot: int = 0) -> Engine:
    """Without `device`, the workers of a machine take turns at its accelerators by their `slot`."""
    if name != "auto":
        if name not in ENGINES:
            raise InvalidRequestError(f"There is no engine {name!r}. Choose auto, {', '.join(ENGINES)}.")
        engine: Engine = _package(name).create(device or _in_turn(devices_of(name), slot).name, threads)
        return engine
    for candidate in _candidates(device, slot):
        try:
            return create_engine(candidate.engine, candidate.name, threads)
        except ShardctlError as error:
            if device or candidate.engine == "cpu":
                raise
            log.warning("passing over %s on %s: %s", candidate.engine, candidate.name, error)
    raise InvalidRequestError(f"No engine has the device {device!r}. `shardctl doctor` lists them.")


def sharing(engine: Engine, workers: int, is_device_given: bool) -> int:
    """How many of a machine's workers are on this one's device."""
    accelerators = 1 if is_device_given else sum(device.is_accelerator for device in devices_of(engine.name))
    return -(-workers // max(accelerators, 1))


def _candidates(wanted: str | None, slot: int) -> Iterator[Device]:
    """On a processor the other engines are many times slower than `cpu`, so only their accelerators count."""
    for engine in ENGINES:
        try:
            devices = [device for device in devices_of(engine) if device.is_accelerator or engine == "cpu"]
        except WorkerError:
            continue
        if wanted:
            yield from (device for device in devices if device.name.lower() == wanted.lower())
        elif devices:
            yield _in_turn(devices, slot)


def _in_turn(devices: list[Device], slot: int) -> Device:
    best = [device for device in devices if device.is_accelerator == devices[0].is_accelerator]
    return best[slot % len(best)]


def _package(engine: str) -> ModuleType:
    if not all(map(importlib.util.find_spec, ENGINES[engine])):
        raise WorkerError(f"The {engine} engine is not installed. In shardctl's folder, run: pip install '.[{engine}]'")
    return importlib.import_module(f"{__name__}.{engine}")
