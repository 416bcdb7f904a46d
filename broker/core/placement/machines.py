"""The workers, as the planner sees them."""

import ipaddress
from collections import defaultdict
from collections.abc import Iterable, Mapping
from statistics import median

from msgspec.structs import astuple, replace

from shardctl.broker.core.planning import explain
from shardctl.broker.core.planning.plan import Machine
from shardctl.broker.core.workers.worker import Worker
from shardctl.shared.models.spec import Model
from shardctl.shared.protocol.speeds import Speeds

# Up to this factor, a gap between what workers state and what they achieve is taken to hold for their untried peers.
_MAX_CORRECTION = 2.0


def why_unusable(worker: Worker, model: Model, now: float) -> str | None:
    if worker.is_draining:
        return "it is draining"
    if worker.data is None:
        return "it is still connecting"
    if inability := explain.inability(model, worker.capabilities.engine, worker.capabilities.support):
        return inability
    if failure := worker.blocking_load_failure(model, now):
        return f"it has just failed to load the model: {failure.message}"
    return None


def usable(workers: Iterable[Worker], model: Model, now: float) -> list[Worker]:
    return [worker for worker in workers if not why_unusable(worker, model, now)]


def describe(workers: list[Worker], model: Model, taken: Mapping[Worker, int]) -> list[Machine]:
    """The planner's view of each worker. `taken` is the memory that other models keep."""
    speeds = _expected_speeds(workers, model)
    return [
        Machine(
            name=worker.name,
            memory_bytes=max(worker.capabilities.memory_bytes - taken.get(worker, 0), 0),
            speeds=speeds[worker],
            engine=worker.capabilities.engine,
            limits=worker.capabilities.support.limits,
            slicing=None if worker.rank_link_failure else worker.capabilities.support.slicing,
            is_private=_is_loopback(worker.capabilities.host),
            held=worker.held_shard(model),
            encoding_sizes=worker.capabilities.support.encoding_sizes,
            is_overflow=worker.capabilities.is_overflow,
        )
        for worker in workers
    ]


def _expected_speeds(workers: list[Worker], model: Model) -> dict[Worker, Speeds]:
    """Measured speeds for workers that have run the model, and for the rest their stated ones, corrected."""
    stated = _stated_speeds(workers)
    measured = {worker: speeds for worker in workers if (speeds := worker.measured_speeds(model))}
    corrections = _corrections(stated, measured)
    expected = dict(measured)
    for worker in workers:
        if worker not in measured:
            bandwidth_factor, compute_factor = corrections.get(worker.capabilities.engine, (1, 1))
            expected[worker] = replace(
                stated[worker],
                memory_bytes_per_second=stated[worker].memory_bytes_per_second * bandwidth_factor,
                multiply_adds_per_second=stated[worker].multiply_adds_per_second * compute_factor,
            )
    return expected


def _corrections(stated: Mapping[Worker, Speeds], measured: Mapping[Worker, Speeds]) -> dict[str, list[float]]:
    """By engine, the usual ratio of measured to stated speed: for memory, and for arithmetic."""
    ratios = defaultdict(list)
    for worker, speeds in measured.items():
        bandwidth_ratio = speeds.memory_bytes_per_second / stated[worker].memory_bytes_per_second
        compute_ratio = speeds.multiply_adds_per_second / stated[worker].multiply_adds_per_second
        ratios[worker.capabilities.engine].append((bandwidth_ratio, compute_ratio))
    return {
        engine: [min(max(ratio, 1 / _MAX_CORRECTION), _MAX_CORRECTION) for ratio in _column_medians(rows)]
        for engine, rows in ratios.items()
    }


def _stated_speeds(workers: list[Worker]) -> dict[Worker, Speeds]:
    """Workers that are alike and on one machine get their median, since only noise makes their benchmarks differ."""
    groups = defaultdict(list)
    for worker in workers:
        capabilities = worker.capabilities
        host = capabilities.host or capabilities.name
        groups[host, capabilities.engine, capabilities.device, capabilities.threads].append(worker)
    stated: dict[Worker, Speeds] = {}
    for alike in groups.values():
        speeds = Speeds(*_column_medians(astuple(worker.capabilities.speeds) for worker in alike))
        stated.update(dict.fromkeys(alike, speeds))
    return stated


def _column_medians(rows: Iterable[tuple[float, ...]]) -> list[float]:
    return [median(column) for column in zip(*rows, strict=True)]


def _is_loopback(host: str) -> bool:
    if not host:
        return False
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
