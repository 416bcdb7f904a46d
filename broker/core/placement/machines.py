"""The registry, as the planner sees it."""

import ipaddress
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from statistics import median

from msgspec.structs import astuple

from shardctl.broker.core.planning.costs import Machine
from shardctl.broker.core.workers.registry import Worker
from shardctl.shared.models.spec import Model
from shardctl.shared.protocol.speeds import Speeds

# Up to this factor, a gap between what workers state and what they achieve is taken to hold for their untried peers.
_SHARED_ERROR = 2.0


def why_unusable(worker: Worker, model: Model, now: float) -> str | None:
    if worker.data is None or worker.is_draining:
        return "it is draining" if worker.is_draining else "it is still connecting"
    if not worker.supports(model):
        return f"its {worker.capabilities.engine} engine cannot run {model.architecture.family} in {model.dtype}"
    failure = worker.load_failure(model, now)
    return f"it has just failed to load the model: {failure.message}" if failure else None


def usable(workers: Iterable[Worker], model: Model, now: float) -> list[Worker]:
    return [worker for worker in workers if not why_unusable(worker, model, now)]


def describe(workers: list[Worker], model: Model, taken: Mapping[Worker, int]) -> list[Machine]:
    """`taken` is the memory that other models keep."""
    speeds = _speeds(workers, model)
    return [
        Machine(
            name=worker.name,
            memory_bytes=max(worker.capabilities.memory_bytes - taken.get(worker, 0), 0),
            speeds=speeds[worker],
            engine=worker.capabilities.engine,
            can_rank=worker.capabilities.can_rank and not worker.rank_trouble,
            is_private=_is_loopback(worker.capabilities.host),
            held=worker.held(model),
        )
        for worker in workers
    ]


def _speeds(workers: list[Worker], model: Model) -> dict[Worker, Speeds]:
    stated, learnt = _stated(workers), {w: w.gauges[model].speeds for w in workers if model in w.gauges}
    errors = defaultdict(list)
    for worker, real in learnt.items():
        bandwidth, compute, *_ = astuple(stated[worker])
        errors[worker.capabilities.engine].append(
            (real.memory_bytes_per_second / bandwidth, real.multiply_adds_per_second / compute)
        )
    factors = {
        engine: [min(max(m, 1 / _SHARED_ERROR), _SHARED_ERROR) for m in _medians(each)]
        for engine, each in errors.items()
    }

    def corrected(worker: Worker) -> Speeds:
        (bandwidth, compute, *link), (more_bandwidth, more_compute) = (
            astuple(stated[worker]),
            factors.get(worker.capabilities.engine, (1, 1)),
        )
        return Speeds(bandwidth * more_bandwidth, compute * more_compute, *link)

    return {worker: learnt.get(worker) or corrected(worker) for worker in workers}


def _stated(workers: list[Worker]) -> dict[Worker, Speeds]:
    """Workers that are alike and on one machine differ only in what happened while they measured."""
    twins = defaultdict(list)
    for worker in workers:
        c = worker.capabilities
        twins[c.host or c.name, c.engine, c.device, c.threads].append(worker)
    stated: dict[Worker, Speeds] = {}
    for alike in twins.values():
        pooled = Speeds(*_medians(astuple(worker.capabilities.speeds) for worker in alike))
        stated |= dict.fromkeys(alike, pooled if len(alike) > 1 else alike[0].capabilities.speeds)
    return stated


def _medians(rows: Iterable[tuple[float, ...]]) -> list[float]:
    return [median(column) for column in zip(*rows, strict=True)]


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return bool(host) and ipaddress.ip_address(host).is_loopback
    return False
