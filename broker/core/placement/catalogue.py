"""The models that are served, and what operators order about them."""

from collections.abc import Callable, Iterator
from functools import partial

from msgspec.structs import replace

from shardctl.broker.core.cluster import Cluster
from shardctl.broker.core.interfaces import ModelResolver, PinnedModel, Reader, WeightSource
from shardctl.broker.core.outbox import Job
from shardctl.broker.core.placement import machines
from shardctl.broker.core.placement.capacity_wait import CROWDED
from shardctl.broker.core.placement.deployment import Deployment
from shardctl.broker.core.placement.snapshot import ClusterSnapshot
from shardctl.broker.core.planning import explain
from shardctl.shared.errors import Failure, InvalidRequestError, ModelNotFoundError, OverloadedError, ShardctlError
from shardctl.shared.models.aliases import full_name
from shardctl.shared.models.spec import Model, Source
from shardctl.shared.protocol.options import ServeOptions
from shardctl.shared.protocol.status import PlanReport

_MAX_MODELS = 64


class Catalogue:
    def __init__(self, cluster: Cluster, library: ModelResolver, clock: Callable[[], float]) -> None:
        self.by_name: dict[str, Deployment] = {}
        self._cluster = cluster
        self._library = library
        self._clock = clock
        self._suppliers: dict[Source, WeightSource] = {}

    def __iter__(self) -> Iterator[Deployment]:
        return iter(self.by_name.values())

    def find(self, name: str | None) -> Deployment:
        """Without a name, the one that has been served longest."""
        if not self.by_name:
            raise ModelNotFoundError("The broker serves no model. Start it with --model, or use `shardctl load`.")
        name = next(iter(self.by_name)) if name is None else name
        if deployment := self.by_name.get(name) or self.by_name.get(full_name(name)):
            return deployment
        raise ModelNotFoundError(f"The broker does not serve {name!r:.200}, only {', '.join(self.by_name)}.")

    def load(self, order: ServeOptions, remembered: PinnedModel | None = None) -> None:
        """One that is remembered from before a restart is not looked up again, so it cannot change."""
        order.check()
        earlier, cluster = self.by_name.get(order.name), self._cluster
        if earlier and not earlier.open_failure and earlier.order == order:
            return
        if earlier and not earlier.open_failure:
            raise InvalidRequestError(f"{order.name} is served already, with other options. Unload it first.")
        if not earlier and len(self.by_name) >= _MAX_MODELS:
            raise OverloadedError(f"The broker serves {_MAX_MODELS} models, which is its limit.")
        deployment = self.by_name[order.name] = Deployment(order, cluster, self._clock(), remembered)

        def failed(error: ShardctlError) -> None:
            deployment.close(Failure.of(error), self._clock())

        def opened(reader: Reader) -> None:
            deployment.reader, cluster.needs_review = reader, True

        def described(model: Model) -> None:  # workers can load while the tokenizer does
            pinned = PinnedModel.of(model)
            others = (other for other in self if other is not deployment and not other.open_failure)
            if twin := next((other for other in others if other.pinned == pinned), None):
                failed(InvalidRequestError(f"{order.name} is served already, as {twin.order.name}."))
                return
            deployment.pinned = pinned
            deployment.model, cluster.needs_review = model, True
            cluster.outbox.jobs.append(Job(partial(self._library.reader, model), opened, failed))

        describe = partial(self._library.describe, order, remembered)
        cluster.outbox.jobs.append(Job(describe, described, failed, is_transfer=True))

    def unload(self, name: str) -> None:
        deployment = self.by_name.pop(self.find(name).order.name)
        deployment.close(Failure.of(ModelNotFoundError(f"{deployment.order.name} was unloaded.")), self._clock())
        self._suppliers.clear()
        for worker in self._cluster.registry:
            if deployment.model:
                worker.forget(deployment.model)

    def plan(
        self, order: ServeOptions, done: Callable[[PlanReport], None], failed: Callable[[ShardctlError], None]
    ) -> None:
        """What `load` would do, if the model were not served yet."""
        order.check()
        cluster = self._cluster

        def described(model: Model) -> None:
            served = next((other.order for other in self if other.model and other.model.source == model.source), None)
            now, own = self._clock(), replace(order, name=served.name if served else order.name)
            snapshot = ClusterSnapshot(cluster, own, model, now, may_evict=True)
            unusable = {w.name: why for w in cluster.registry if (why := machines.why_unusable(w, model, now))}
            is_crowded = bool(cluster.pipelines_besides(own.name))

            def report() -> PlanReport:
                found = explain.report(
                    model, [*snapshot.machines.values()], own, snapshot.first_placement()[0], unusable
                )
                if served and served != own:
                    note = f"It is served with {served.flags or 'no options'}; give the same to see that placement."
                    found = replace(found, note=note)
                return replace(found, problem=found.problem and found.problem + CROWDED * is_crowded)

            cluster.outbox.jobs.append(Job(report, done, failed))

        cluster.outbox.jobs.append(Job(partial(self._library.describe, order), described, failed, is_transfer=True))

    def supplier(self, source: Source) -> WeightSource:
        if not any(deployment.pinned and deployment.pinned.source == source for deployment in self):
            # As after a restart, until the broker has opened its models again.
            raise OverloadedError(f"The broker does not serve that version of {source.location:.200}.")
        if source not in self._suppliers:
            self._suppliers[source] = self._library.supplier(source)
        return self._suppliers[source]
