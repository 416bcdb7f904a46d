"""`plan`: what `load` would do."""

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from shardctl.broker.core.cluster import ClusterState
from shardctl.broker.core.interfaces import ModelResolver
from shardctl.broker.core.outbox import Job
from shardctl.broker.core.placement import machines
from shardctl.broker.core.placement.capacity_wait import OTHER_MODELS_HINT
from shardctl.broker.core.placement.catalogue import Catalogue
from shardctl.broker.core.placement.opening import Described, describe, weights_of
from shardctl.broker.core.placement.snapshot import ClusterSnapshot
from shardctl.broker.core.planning import draft_host, explain, notes
from shardctl.shared.errors import ShardctlError
from shardctl.shared.protocol.options import ServeOptions
from shardctl.shared.protocol.status import PlanReport


class PlanReporter:
    """Plans a model on the cluster as it is, and changes nothing."""

    def __init__(
        self, cluster: ClusterState, models: Catalogue, resolver: ModelResolver, clock: Callable[[], float]
    ) -> None:
        self._cluster = cluster
        self._models = models
        self._resolver = resolver
        self._clock = clock

    def plan(
        self, options: ServeOptions, done: Callable[[PlanReport], None], failed: Callable[[ShardctlError], None]
    ) -> None:
        """Report what `load` would do, if the model were not served yet."""
        options.check()
        outbox = self._cluster.outbox

        def on_described(described: Described) -> None:
            outbox.run(Job(self._prepare_as_served(options, described), done, failed))

        outbox.run(Job(partial(describe, self._resolver, options), on_described, failed, is_transfer=True))

    def prepare(self, options: ServeOptions, described: Described) -> Callable[[], PlanReport]:
        """Note how the cluster stands, and return the slow part, which may run on another thread.

        The memory of the model that has the same id counts as free.
        """
        cluster = self._cluster
        now = self._clock()
        model = described.model
        snapshot = ClusterSnapshot(cluster, options, model, now, may_evict=True, draft=described.draft)
        unusable = {}
        for worker in cluster.registry:
            if reason := machines.why_unusable(worker, model, now):
                unusable[worker.name] = reason
        others = {pipeline.model_name for pipeline in cluster.pipelines_besides(options.id)}

        def make_report() -> PlanReport:
            displaced = snapshot.choose_displaced()
            left = snapshot.without(displaced)
            plan, _ = left.first_plan()
            report = explain.report(plan.model, list(left.machines.values()), options, plan.placement, unusable)
            report = draft_host.add_to_report(report, described.draft, left.draft_hosts, plan)
            if report.problem and others - displaced:
                return replace(report, problem=f"{report.problem} {OTHER_MODELS_HINT}")
            if displaced and not report.problem:
                note = f"{', '.join(sorted(displaced))} would give way to it."
                return replace(report, note=notes.join(report.note, note))
            return report

        return make_report

    def _prepare_as_served(self, options: ServeOptions, described: Described) -> Callable[[], PlanReport]:
        """A model that is served is planned under that name, so that the memory which it holds counts as free."""
        weights = weights_of(described.model)
        alike = [other for other in self._models if other.model and weights_of(other.model) == weights]
        served = min(alike, key=lambda other: other.name != options.id, default=None)
        if not (served and served.model):
            return self.prepare(options, described)
        given = served.options
        options = replace(
            options, name=given.name, names=given.names, on_demand=given.on_demand, keep_alive=given.keep_alive
        )
        model = replace(described.model, served_as=served.model.served_as)
        make_report = self.prepare(options, described._replace(model=model))
        if given == options:
            return make_report
        flags = replace(given, names=(), on_demand=False, keep_alive=None).flags

        def make_report_with_note() -> PlanReport:
            report = make_report()
            note = f"It is served with {flags or 'no options'}; give the same to see that placement."
            return replace(report, note=notes.join(report.note, note))

        return make_report_with_note
