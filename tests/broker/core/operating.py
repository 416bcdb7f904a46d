"""An operator's commands to a simulated cluster, sent as a client sends them."""

import itertools

from shardctl.client.core.requests import ControlRequest
from shardctl.shared.protocol.messages import Load
from shardctl.shared.protocol.options import ServeOptions
from tests.simulator.directed import start
from tests.simulator.model import memory_to_share

_IDS = itertools.count()


def empty_cluster(*sizes, **keywords):
    """It serves nothing. Each worker has room for so many models of the toy's size."""
    cluster = start(0, stages=None, **keywords)
    cluster.broker.core.models.unload("toy")
    for size in sizes:
        cluster.start_worker(memory_bytes=size * memory_to_share(cluster.model, 1))
    cluster.start_client()
    cluster.run_for(1)
    return cluster


def send(cluster, kind, *fields, payload=None, **keywords):
    return cluster.clients[0]._begin(ControlRequest(kind(f"call{next(_IDS)}", *fields, **keywords), payload))


def call(cluster, kind, *fields, **keywords):
    """Return the broker's reply, or raise its refusal."""
    request = send(cluster, kind, *fields, **keywords)
    cluster.finish(request)
    return request.reply()


def load(cluster, name, is_default=False, **options):
    call(cluster, Load, ServeOptions(name, **options), is_default=is_default)
    cluster.run_for(1)


def model(cluster, name):
    return next(model for model in cluster.status().models if model.id == name)


def states(cluster):
    return {model.id: model.state for model in cluster.status().models}


def held(cluster):
    return {shard.spec.model.source.location for worker in cluster.workers.values() for shard in worker.shards}


def loads(cluster):
    return sum(len(worker.loaded) for worker in cluster.workers.values())


def restart_broker(cluster):
    served = [(each.options, each.pinned) for each in cluster.broker.core.models]
    cluster.broker.kill()
    cluster.start_broker()
    cluster.broker.core.models.unload("toy")
    for options, pinned in served:
        cluster.broker.core.models.load(options, pinned)
