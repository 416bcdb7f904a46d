"""Statuses of clusters that would be slow or impossible to start, built from the real types."""

from shardctl.client.base import status_as_dict
from shardctl.shared.errors import Failure
from shardctl.shared.protocol.speeds import Speeds
from shardctl.shared.protocol.status import ModelStatus, RequestCounts, ShardStatus, Status, Totals, WorkerStatus


def worker(name, **changes):
    hardware = {"engine": "cpu", "device": "cpu", "threads": 4, "memory_bytes": 8 * 10**9, "used_bytes": 2 * 10**9}
    work = {"sequences": 0, "steps": 0, "busy_seconds": 0, "speeds": Speeds()}
    return WorkerStatus(name, "ready", **hardware | work | changes)


def shard(worker, start, end, progress=None, **place):
    return ShardStatus(worker, (start, end), "loading" if progress else "ready", progress, 10**9, 10**8, **place)


def model(*shards, id="acme/small", state="ready", problem=None, **abilities):
    layers = max((shard.layers[1] for shard in shards), default=4)
    failure = problem and Failure("capacity", problem)
    return ModelStatus(
        id, state, failure, shards, dtype="q4", layers=layers, context=8192, kv_tokens=16384, **abilities
    )


def status(workers, models, failovers=0, standby=None):
    totals = Totals(failovers=failovers)
    return status_as_dict(Status(tuple(workers), tuple(models), RequestCounts(0, 0), totals, 0.0, standby=standby))


ONE_WORKER = status([worker("a")], [model(shard("a", 0, 4))])
