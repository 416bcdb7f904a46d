"""Taking memory from other models."""

from collections.abc import Iterable

from shardctl.broker.core.cluster import ClusterState, memory_taken
from shardctl.broker.core.placement import machines
from shardctl.broker.core.placement.replanner import Proposal
from shardctl.broker.core.planning import sharing
from shardctl.broker.core.planning.plan import Placement
from shardctl.broker.core.serving.pipeline import Pipeline
from shardctl.broker.core.workers.worker import Worker
from shardctl.shared.models.spec import Model


def make_room(
    cluster: ClusterState, name: str, model: Model, placement: Placement, proposal: Proposal, now: float
) -> bool:
    """Evict the pipelines that are in a placement's way. If it no longer fits the cluster, return False instead."""
    others = cluster.pipelines_besides(name)
    needed = {proposal.workers[worker]: size for worker, size in sharing.memory_of(model, placement).items()}
    if proposal.displacing:
        evictable = set(others)
    elif proposal.kept:  # a model that runs does not take memory for more replicas
        evictable = set()
    else:
        evictable = {other for other in others if other.is_spare}

    def overfilled(beside: Iterable[Pipeline]) -> set[Worker]:
        taken = memory_taken(beside)
        return {worker for worker, size in needed.items() if size + taken[worker] > worker.capabilities.memory_bytes}

    if needed.keys() - machines.usable(cluster.registry, model, now):
        return False  # a worker has gone
    if overfilled(other for other in others if other not in evictable):
        return False
    if placement and proposal.displacing is not None and proposal.displacing != others:
        return False  # the models that it would displace have moved since it was planned

    contested = overfilled(others)
    for other in others:
        if other in evictable and any(rank.worker in contested for rank in other.ranks):
            cluster.evict(other)
    return True
