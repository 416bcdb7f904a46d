"""Taking memory from other models."""

from shardctl.broker.core.cluster import Cluster
from shardctl.broker.core.placement import machines
from shardctl.broker.core.placement.replanner import Proposal
from shardctl.broker.core.planning import sharing
from shardctl.broker.core.planning.costs import Placement
from shardctl.broker.core.serving.pipeline import Pipeline
from shardctl.broker.core.workers.registry import Worker
from shardctl.shared.models.spec import Model


def make_room(cluster: Cluster, name: str, model: Model, placement: Placement, proposal: Proposal, now: float) -> bool:
    """Say whether a plan still holds, and if so evict the pipelines that it counted on."""
    others = cluster.pipelines_besides(name)
    needed = {proposal.workers[worker]: size for worker, size in sharing.memory_of(model, placement).items()}
    movable = {other for other in others if proposal.displacing or (other.is_spare and not proposal.kept)}

    def crowded(by: set[Pipeline]) -> set[Worker]:
        taken = cluster.taken(by.__contains__)
        return {worker for worker, size in needed.items() if size + taken[worker] > worker.capabilities.memory_bytes}

    gone = needed.keys() - machines.usable(cluster.registry, model, now)
    if gone or crowded({*others} - movable) or (placement and proposal.displacing not in (None, others)):
        return False
    in_the_way = crowded({*others})
    for other in others:
        if other in movable and any(rank.worker in in_the_way for rank in other.ranks):
            cluster.evict(other)
    return True
