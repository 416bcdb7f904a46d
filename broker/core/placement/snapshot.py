"""What the cluster has to offer one model, written down so that the planner can work from it on another thread."""

from collections import defaultdict

from shardctl.broker.core.cluster import Cluster
from shardctl.broker.core.placement import machines
from shardctl.broker.core.planning import planner, sharing
from shardctl.broker.core.planning.costs import Placement, Replica
from shardctl.broker.core.planning.sharing import Tenant
from shardctl.shared.models.spec import Model
from shardctl.shared.protocol.options import ServeOptions


class ClusterSnapshot:
    """With `may_evict`, the replicas that other models can spare count as free memory."""

    def __init__(self, cluster: Cluster, order: ServeOptions, model: Model, now: float, may_evict: bool) -> None:
        self._order, self._model = order, model
        usable = machines.usable(cluster.registry, model, now)
        trusted = [worker for worker in usable if worker.is_trusted(model, now)]
        taken = cluster.taken(lambda pipeline: pipeline.name != order.name)
        if may_evict:
            needed = cluster.taken(lambda pipeline: pipeline.name != order.name and not pipeline.is_spare)
            for worker in (worker for worker in usable if not worker.may_fail_to_load(model, now)):
                taken[worker] = needed[worker]
        self.workers = {worker.name: worker for worker in usable}
        self.machines = {machine.name: machine for machine in machines.describe(usable, model, taken)}
        self.trusted = [self.machines[worker.name] for worker in trusted]
        self._others = _tenants(cluster, order.name, now) if may_evict else []
        self._on_empty_machines = Tenant(order, model, machines.describe(trusted, model, {}) if self._others else [])

    def first_placement(self) -> tuple[Placement, bool]:
        """Also whether it moves other models. That, and workers that have just failed, are last resorts."""
        found = planner.place(self._model, self.trusted, self._order)
        if not found and len(self.trusted) < len(self.machines):
            found = planner.place(self._model, list(self.machines.values()), self._order)
        if found or not self._others:
            return found, False
        return sharing.displace(self._on_empty_machines, self._others), True


def _tenants(cluster: Cluster, besides: str, now: float) -> list[Tenant]:
    replicas = defaultdict[tuple[ServeOptions, Model], list[Replica]](list)
    for pipeline in cluster.pipelines_besides(besides):
        replicas[pipeline.order, pipeline.model].append(pipeline.planned)
    return [
        Tenant(order, model, machines.describe(machines.usable(cluster.registry, model, now), model, {}), tuple(each))
        for (order, model), each in replicas.items()
    ]
