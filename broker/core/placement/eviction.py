"""Taking memory from other models."""

from collections.abc import Iterable

from shardctl.broker.core.cluster import ClusterState, memory_taken
from shardctl.broker.core.placement import machines
from shardctl.broker.core.placement.replanner import Proposal
from shardctl.broker.core.planning import sharing
from shardctl.broker.core.planning.contexts import Plan
from shardctl.broker.core.serving.pipeline import Pipeline
from shardctl.broker.core.workers.worker import Worker


def make_room(cluster: ClusterState, name: str, plan: Plan, proposal: Proposal, now: float) -> bool:
    """Evict the pipelines that are in a plan's way. If it no longer fits the cluster, return False instead."""
    model, placement = plan
    present = cluster.pipelines_besides(name)
    others = [other for other in present if other.model_name not in proposal.displaced]
    needed = {proposal.workers[worker]: size for worker, size in sharing.memory_of(model, placement).items()}
    if proposal.kept:  # a model that runs does not take memory for more replicas
        evictable = set()
    else:
        evictable = {other for other in others if other.is_spare or other.model_name in proposal.giving_way}

    def overfilled(beside: Iterable[Pipeline]) -> set[Worker]:
        taken = memory_taken(beside)
        return {worker for worker, size in needed.items() if size + taken[worker] > worker.capabilities.memory_bytes}

    if needed.keys() - machines.usable(cluster.registry, model, now):
        return False  # a worker has gone
    if overfilled(other for other in others if other not in evictable):
        return False
    chose_context = bool(model.contexts) and plan is proposal.best
    if placement and (proposal.giving_way or chose_context) and proposal.others != present:
        return False  # the models that it would displace, or that it left room for, have moved since it was planned

    for displaced in sorted({other.model_name for other in present} & proposal.displaced):
        cluster.displace(displaced, name)
    contested = overfilled(others)
    for other in others:
        if other in evictable and any(rank.worker in contested for rank in other.ranks):
            cluster.evict(other)
    return True
