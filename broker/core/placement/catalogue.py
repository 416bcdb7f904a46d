"""The models that are served, and the commands that operators give about them."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from shardctl.broker.core.cluster import ClusterState
from shardctl.broker.core.interfaces import ModelResolver, PinnedModel, PromptPreparer, WeightSource
from shardctl.broker.core.outbox import Job
from shardctl.broker.core.placement import machines
from shardctl.broker.core.placement.capacity_wait import OTHER_MODELS_HINT
from shardctl.broker.core.placement.deployment import Deployment
from shardctl.broker.core.placement.snapshot import ClusterSnapshot
from shardctl.broker.core.planning import draft_host, explain, notes
from shardctl.shared.errors import (
    Failure,
    InvalidRequestError,
    ModelError,
    ModelNotFoundError,
    OverloadedError,
    ShardctlError,
)
from shardctl.shared.models.aliases import full_name
from shardctl.shared.models.spec import Model, Source
from shardctl.shared.protocol.options import ServeOptions
from shardctl.shared.protocol.status import PlanReport

_MAX_MODELS = 64
# None is a model that is still being opened. One of the wrong kind is the last resort, and says what it is.
_BEST_TO_EMBED = ("embed", "rerank", None, "generate")


class _Described(NamedTuple):
    model: Model
    draft: Model | None = None
    draft_error: ShardctlError | None = None


class Catalogue:
    """The broker's deployments by name, the default first. It carries out `load`, `unload` and `plan`."""

    def __init__(self, cluster: ClusterState, resolver: ModelResolver, clock: Callable[[], float]) -> None:
        self._by_name: dict[str, Deployment] = {}
        self._default_name: str | None = None  # kept while it is unloaded, so that it is the default again
        self.chosen_default: str | None = None  # by `load --default`; it is remembered across restarts
        self._cluster = cluster
        self._resolver = resolver
        self._clock = clock
        self._weight_sources: dict[Source, WeightSource] = {}

    def __iter__(self) -> Iterator[Deployment]:
        return iter(self._by_name.values())

    def find(self, name: str | None, embeds: bool = False) -> Deployment:
        """Without a name, the first that generates or, with `embeds`, that gives vectors."""
        if not self._by_name:
            raise ModelNotFoundError("The broker serves no model. Start it with --model, or use `shardctl load`.")
        if name is None:
            if embeds:
                return min(self, key=lambda deployment: _BEST_TO_EMBED.index(deployment.task))
            return min(self, key=lambda deployment: deployment.task in ("embed", "rerank"))
        if deployment := self._by_name.get(name) or self._by_name.get(full_name(name)):
            return deployment
        if deployment := next((deployment for deployment in self if name in deployment.other_names), None):
            return deployment
        raise ModelNotFoundError(f"The broker does not serve {name!r:.200}, only {', '.join(self._by_name)}.")

    def load(self, options: ServeOptions, remembered: PinnedModel | None = None) -> None:
        """Start to serve a model. One that is remembered from before a restart is not looked up again."""
        options.check()
        earlier = self._by_name.get(options.id)
        if earlier and not earlier.is_closed:
            if earlier.options == options:
                return
            raise InvalidRequestError(
                f"{options.id} is served already, with other options. Unload it first, or give this another --name."
            )
        for name in options.names[1:]:
            if name != options.id and name in self._by_name:
                raise InvalidRequestError(f"Another model is served as {name}. Unload it first, or use another --name.")
        if not earlier and len(self._by_name) >= _MAX_MODELS:
            raise OverloadedError(f"The broker serves {_MAX_MODELS} models, which is its limit.")
        deployment = Deployment(options, remembered, self._cluster, self._clock())
        if all(other.is_closed and not other.pinned for other in self):  # no model, or only names that were not found
            self._default_name = options.id
        self._by_name[options.id] = deployment
        if options.id == self._default_name:
            self._by_name = {options.id: deployment} | self._by_name
        for name in options.names[1:]:
            self.add_name(options.id, name)
        job = Job(
            partial(self._describe, options, remembered),
            done=partial(self._on_described, deployment),
            failed=partial(self._close, deployment),
            is_transfer=True,
        )
        self._cluster.outbox.run(job)

    def load_afresh(
        self, options: ServeOptions, done: Callable[[], None], failed: Callable[[ShardctlError], None]
    ) -> None:
        """Like `load`, but a folder that is served already is read again. If that fails, the old model stays."""
        earlier = self._by_name.get(options.id)
        self.load(options)
        served = earlier.model if earlier and not earlier.is_closed else None
        if not (earlier and served and any(source and source.is_folder for source in _sources(served))):
            done()
            return
        # A base model on the Hub keeps its commit when its adapter changes.
        kept = None if served.source.is_folder else replace(PinnedModel.of(served.at_full_context), adapter=None)

        def described(model: Model) -> None:
            if _sources(model) != _sources(served) and not earlier.is_closed:
                self._retire(earlier, ModelError(f"{earlier.name} was replaced by the new files in its folder."))
                self.load(options, kept)
                for other_name in earlier.other_names:
                    self.add_name(options.id, other_name)
            done()

        describe = partial(self._resolver.describe, options, kept)
        self._cluster.outbox.run(Job(describe, described, failed, is_transfer=True))

    def set_default(self, name: str) -> None:
        """Put a served model first, so that requests which name none go to it."""
        deployment = self.find(name)
        self.chosen_default = self._default_name = deployment.name
        self._by_name = {deployment.name: deployment} | self._by_name

    def add_name(self, name: str, other_name: str) -> None:
        """Let requests ask for a model by another name too. Any model that had that name loses it."""
        for deployment in self:
            deployment.remove_name(other_name)
        self.find(name).add_name(other_name)

    def unload(self, name: str) -> None:
        deployment = self.find(name)
        del self._by_name[deployment.name]
        self._retire(deployment, ModelNotFoundError(f"{deployment.name} was unloaded."))

    def plan(
        self, options: ServeOptions, done: Callable[[PlanReport], None], failed: Callable[[ShardctlError], None]
    ) -> None:
        """Report what `load` would do, if the model were not served yet."""
        options.check()
        outbox = self._cluster.outbox

        def described(models: _Described) -> None:
            outbox.run(Job(self._prepare_report(options, models.model, models.draft), done, failed))

        outbox.run(Job(partial(self._describe, options, None), described, failed, is_transfer=True))

    def weight_source(self, source: Source) -> WeightSource:
        """Where workers can fetch the weights of a served model."""
        sources = [deployment.pinned.source for deployment in self if deployment.pinned]
        sources += [deployment.draft.model.source for deployment in self if deployment.draft]
        sources += [pinned.adapter for deployment in self if (pinned := deployment.pinned) and pinned.adapter]
        if source not in sources:
            # The worker tries again, since a restarted broker may still be opening the model.
            raise OverloadedError(f"The broker does not serve that version of {source.location:.200}.")
        if source not in self._weight_sources:
            self._weight_sources[source] = self._resolver.weight_source(source)
        return self._weight_sources[source]

    def _describe(self, options: ServeOptions, remembered: PinnedModel | None) -> _Described:
        """This is slow. After a restart, the loss of a draft model does not keep the model itself from serving."""
        model = self._resolver.describe(options, remembered)
        if not options.draft_model:
            return _Described(model)
        try:
            return _Described(model, self._resolver.describe_draft(options, model, is_trusted=bool(remembered)))
        except ShardctlError as error:
            if not remembered:
                raise
            return _Described(model, draft_error=error)

    def _on_described(self, deployment: Deployment, described: _Described) -> None:
        model = described.model
        if deployment.is_closed:  # it was unloaded meanwhile
            return
        pinned = PinnedModel.of(model)
        for other in self:
            is_pinning_adapter = other.options.adapter and other.model is None
            if other is not deployment and not other.is_closed and not is_pinning_adapter and other.pinned == pinned:
                self._close(deployment, InvalidRequestError(f"{deployment.name} is served already, as {other.name}."))
                return

        def opened(preparer: PromptPreparer) -> None:
            deployment.use_preparer(preparer, self._clock())

        if draft := described.draft or described.draft_error:
            deployment.use_draft(draft)
        deployment.use_model(model, self._clock())  # workers can load while the tokenizer does
        open_tokenizer = partial(self._resolver.open_tokenizer, model)
        self._cluster.outbox.run(Job(open_tokenizer, done=opened, failed=partial(self._close, deployment)))

    def _retire(self, deployment: Deployment, error: ShardctlError) -> None:
        """Close a deployment, and forget what is known of its model."""
        models = deployment.held_models
        self._close(deployment, error)
        self._weight_sources.clear()
        for model in filter(None, models):
            for worker in self._cluster.registry:
                worker.forget(model)

    def _close(self, deployment: Deployment, error: ShardctlError) -> None:
        deployment.close(Failure.of(error), self._clock())

    def _prepare_report(self, options: ServeOptions, model: Model, draft: Model | None) -> Callable[[], PlanReport]:
        """Note how the cluster stands, and return the slow part, which may run on another thread."""
        cluster = self._cluster
        now = self._clock()
        served = next((other.options for other in self if _has_same_weights(other, model)), None)
        if served:  # under that name, the memory that it holds counts as free
            options = replace(options, name=served.name, names=served.names)
        snapshot = ClusterSnapshot(cluster, options, model, now, may_evict=True, draft=draft)
        unusable = {}
        for worker in cluster.registry:
            if reason := machines.why_unusable(worker, model, now):
                unusable[worker.name] = reason
        has_other_models = bool(cluster.pipelines_besides(options.id))

        def make_report() -> PlanReport:
            plan, _ = snapshot.first_plan()
            report = explain.report(plan.model, list(snapshot.machines.values()), options, plan.placement, unusable)
            report = draft_host.add_to_report(report, draft, snapshot.draft_hosts, plan)
            if served and served != options:
                note = f"It is served with {served.flags or 'no options'}; give the same to see that placement."
                report = replace(report, note=notes.join(report.note, note))
            if report.problem and has_other_models:
                report = replace(report, problem=f"{report.problem} {OTHER_MODELS_HINT}")
            return report

        return make_report


def _has_same_weights(deployment: Deployment, model: Model) -> bool:
    served = deployment.model
    return served is not None and _sources(served) == _sources(model)


def _sources(model: Model) -> tuple[Source, Source | None]:
    return model.source, model.adapter_source
