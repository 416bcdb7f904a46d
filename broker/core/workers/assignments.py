"""What each worker is told to hold."""

import hmac
from collections import defaultdict

from shardctl.broker.core.cluster import ClusterState
from shardctl.broker.core.serving.pipeline import Pipeline
from shardctl.broker.core.serving.stage import Stage
from shardctl.broker.core.workers.worker import Worker
from shardctl.shared.models.spec import Model, ShardSpec
from shardctl.shared.protocol.messages import Assign, Rendezvous


def send_assignments(cluster: ClusterState, unsettled: set[Model | None], secret: bytes) -> None:
    """Tell each worker its shards, and dismiss the draining workers that have none left.

    Workers keep their unused shards of `unsettled` models, which may be wanted again in a moment. None stands for a
    model that is still being opened, and so could be any.
    """
    shards: dict[Worker, dict[str, ShardSpec]] = defaultdict(dict)
    rendezvous: dict[Worker, dict[str, Rendezvous]] = defaultdict(dict)
    # Oldest first, so that the ranks of several models all link up in the same order.
    for pipeline in cluster.pipelines.values():
        for stage in pipeline.stages:
            of_stage = _rendezvous(pipeline, stage, secret)
            for rank in stage.ranks:
                shards[rank.worker][pipeline.epoch] = rank.spec
                if of_stage:
                    rendezvous[rank.worker][pipeline.epoch] = of_stage
    for worker in cluster.registry:
        if worker.is_draining and not shards[worker]:
            cluster.registry.dismiss(worker)
            continue
        unused = {shard.spec.model.at_full_context for shard in worker.shards if shard.epoch not in shards[worker]}
        keep_others = bool(unused) and (None in unsettled or unused <= unsettled)
        worker.assign(Assign(worker.link, shards[worker], keep_others, rendezvous[worker]), cluster.outbox)


def _rendezvous(pipeline: Pipeline, stage: Stage, secret: bytes) -> Rendezvous | None:
    """The addresses and the key with which a stage's ranks link up, once each has reported where it listens."""
    if len(stage.ranks) == 1:
        return None
    reports = [rank.worker.shard_report(pipeline.epoch) for rank in stage.ranks]
    addresses = tuple(report.address if report else "" for report in reports)
    if not all(addresses):
        return None
    purpose = repr((pipeline.epoch, stage.ranks[0].spec.start, addresses))
    return Rendezvous(addresses, hmac.digest(secret, purpose.encode(), "sha256"))
