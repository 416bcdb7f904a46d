"""What each worker is told to hold."""

import hmac
from collections import defaultdict

from shardctl.broker.core.cluster import Cluster
from shardctl.broker.core.serving.pipeline import Pipeline, Stage
from shardctl.broker.core.workers.registry import Worker
from shardctl.shared.models.spec import Model, ShardSpec
from shardctl.shared.protocol.messages import Assign, Rendezvous


def assign(cluster: Cluster, unsettled: set[Model | None], secret: bytes) -> None:
    """Shards of `unsettled` models may be wanted again in a moment. None stands for one that is not yet known.

    Shards are listed oldest first, so that the ranks of several models all meet in the same order.
    """
    shards: dict[Worker, dict[str, ShardSpec]] = defaultdict(dict)
    meetings: dict[Worker, dict[str, Rendezvous]] = defaultdict(dict)
    for pipeline in cluster.pipelines.values():
        for stage in pipeline.stages:
            meeting = _meeting(pipeline, stage, secret) if len(stage.ranks) > 1 else None
            for rank in stage.ranks:
                shards[rank.worker][pipeline.epoch] = rank.spec
                meetings[rank.worker] |= {pipeline.epoch: meeting} if meeting else {}
    for worker in cluster.registry:
        unused = {shard.spec.model for shard in worker.shards if shard.epoch not in shards[worker]}
        keeps = bool(unused) and (None in unsettled or unused <= unsettled)
        assignment = Assign(worker.link, shards[worker], keeps, meetings[worker])
        if worker.is_draining and not assignment.shards:
            cluster.registry.dismiss(worker)
        elif assignment != worker.assignment:
            worker.assignment = assignment
            cluster.outbox.send(worker.control, assignment)


def _meeting(pipeline: Pipeline, stage: Stage, secret: bytes) -> Rendezvous | None:
    reports = [rank.worker.report(pipeline.epoch) for rank in stage.ranks]
    addresses = tuple(report.address if report else "" for report in reports)
    if not all(addresses):
        return None
    purpose = repr((pipeline.epoch, stage.ranks[0].spec.start, addresses))
    return Rendezvous(addresses, hmac.digest(secret, purpose.encode(), "sha256"))
