"""What the cluster has to offer one model, written down so that the planner can work from it on another thread."""

from collections import defaultdict

from shardctl.broker.core.cluster import ClusterState, memory_taken
from shardctl.broker.core.placement import machines
from shardctl.broker.core.planning import planner, sharing
from shardctl.broker.core.planning.plan import Placement, Replica
from shardctl.broker.core.planning.sharing import Tenant
from shardctl.broker.core.serving.pipeline import Pipeline
from shardctl.shared.models.spec import Model
from shardctl.shared.protocol.options import ServeOptions


class ClusterSnapshot:
    """The workers that can run one model, with the memory that other models leave them, at one moment.

    With `may_evict`, the replicas that other models can spare count as free memory.
    """

    def __init__(self, cluster: ClusterState, options: ServeOptions, model: Model, now: float, may_evict: bool) -> None:
        usable = machines.usable(cluster.registry, model, now)
        trusted = [worker for worker in usable if worker.is_trusted(model, now)]
        others = cluster.pipelines_besides(options.name)
        taken = memory_taken(others)
        if may_evict:
            needed = memory_taken(other for other in others if not other.is_spare)
            for worker in usable:
                if not worker.recent_load_failure(model, now):
                    taken[worker] = needed[worker]

        self.workers = {worker.name: worker for worker in usable}
        self.machines = {machine.name: machine for machine in machines.describe(usable, model, taken)}
        self.trusted = [self.machines[worker.name] for worker in trusted]  # those that have not failed of late
        self._options = options
        self._model = model
        # For moving other models aside: those models, and the trusted machines as if they were empty.
        self._other_tenants = _tenants(cluster, others, now) if may_evict else []
        self._empty_machines = machines.describe(trusted, model, {}) if self._other_tenants else []

    def first_placement(self) -> tuple[Placement, bool]:
        """Return a placement from scratch, and whether it moves other models.

        Workers that have failed of late are used only if need be, and other models are moved only after that.
        """
        found = planner.place(self._model, self.trusted, self._options)
        if not found and len(self.trusted) < len(self.machines):
            found = planner.place(self._model, list(self.machines.values()), self._options)
        if found or not self._other_tenants:
            return found, False
        newcomer = Tenant(self._options, self._model, self._empty_machines)
        return sharing.displace(newcomer, self._other_tenants), True


def _tenants(cluster: ClusterState, pipelines: list[Pipeline], now: float) -> list[Tenant]:
    placements = defaultdict[tuple[ServeOptions, Model], list[Replica]](list)
    for pipeline in pipelines:
        placements[pipeline.serve_options, pipeline.model].append(pipeline.planned)
    tenants = []
    for (options, model), replicas in placements.items():
        empty_machines = machines.describe(machines.usable(cluster.registry, model, now), model, {})
        tenants.append(Tenant(options, model, empty_machines, tuple(replicas)))
    return tenants
