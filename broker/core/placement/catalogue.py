"""The models that are served, by their names."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from shardctl.broker.core.cluster import ClusterState
from shardctl.broker.core.interfaces import ModelResolver, PinnedModel, PromptPreparer
from shardctl.broker.core.outbox import Job
from shardctl.broker.core.placement.deployment import Deployment
from shardctl.broker.core.placement.opening import Described, describe
from shardctl.shared.errors import (
    Failure,
    InvalidRequestError,
    ModelError,
    ModelNotFoundError,
    OverloadedError,
    ShardctlError,
)
from shardctl.shared.models.aliases import full_name
from shardctl.shared.models.spec import Model
from shardctl.shared.protocol.options import ServeOptions

_MAX_MODELS = 64
# None is a model that is still being opened. One of the wrong kind is the last resort, and says what it is.
_BEST_TO_EMBED = ("embed", "rerank", None, "generate")


class Catalogue:
    """The deployment to which each name's new requests go, the default first.

    One that has been replaced is outgoing until its requests have ended. Only then is its successor placed.
    """

    def __init__(self, cluster: ClusterState, resolver: ModelResolver, clock: Callable[[], float]) -> None:
        self._by_name: dict[str, Deployment] = {}
        self.outgoing: list[Deployment] = []  # oldest first
        self._default_name: str | None = None  # kept while it is unloaded, so that it is the default again
        self.chosen_default: str | None = None  # by `load --default`; it is remembered across restarts
        self._cluster = cluster
        self._resolver = resolver
        self._clock = clock

    def __iter__(self) -> Iterator[Deployment]:
        return iter(self._by_name.values())

    def get(self, id: str) -> Deployment | None:
        return self._by_name.get(id)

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

    def current(self, id: str) -> Deployment:
        """The one deployment of that id that may have pipelines."""
        return next((deployment for deployment in self.outgoing if deployment.name == id), self._by_name[id])

    @property
    def all_current(self) -> list[Deployment]:
        return list(map(self.current, self._by_name))

    def load(self, options: ServeOptions, remembered: PinnedModel | None = None) -> None:
        """Start to serve a model under a new name. One that is remembered from before a restart is not looked up."""
        options.check()
        earlier = self._by_name.get(options.id)
        if earlier and not earlier.is_closed:
            if earlier.options == options:
                return
            raise InvalidRequestError(f"{options.id} is served already, with other options. Unload it first.")
        if not earlier and len(self._by_name) >= _MAX_MODELS:
            raise OverloadedError(f"The broker serves {_MAX_MODELS} models, which is its limit.")
        if all(other.is_closed and not other.pinned for other in self):  # no model, or only names that were not found
            self._default_name = options.id
        deployment = self._add(options, remembered)
        job = Job(
            partial(describe, self._resolver, options, remembered),
            done=partial(self._on_described, deployment),
            failed=partial(self._close, deployment),
            is_transfer=True,
        )
        self._cluster.outbox.run(job)

    def replace(self, earlier: Deployment, options: ServeOptions, described: Described, reader: PromptPreparer) -> None:
        """Give a deployment's names to a model that has been opened."""
        self.outgoing.append(earlier)
        deployment = self._add(options, remembered=None)
        for name in earlier.other_names:
            if name not in (*earlier.options.names, *options.names):
                deployment.add_name(name)
        deployment.use_model(described, self._clock(), is_successor=True)
        deployment.use_preparer(reader, self._clock())

    def close_outgoing(self, in_use: Iterable[Deployment]) -> None:
        """Close the replaced deployments for which no request is open."""
        wanted = set(in_use)
        for deployment in list(self.outgoing):
            if deployment not in wanted:
                was_current = deployment is self.current(deployment.name)
                self.outgoing.remove(deployment)
                self._retire(deployment, ModelError(f"{deployment.name} was replaced."))
                if was_current:
                    self.current(deployment.name).lifecycle.capacity_wait.restart(self._clock())

    def check(self, options: ServeOptions) -> None:
        """Refuse an operator's options if one of their further names is another model's id."""
        options.check()
        for name in options.names[1:]:
            if name != options.id and name in self._by_name:
                raise InvalidRequestError(f"Another model is served as {name}. Unload it first, or use another --name.")

    def check_is_distinct(self, options: ServeOptions, model: Model) -> None:
        """Refuse another spelling of a model that is served. With --name, a second copy is meant."""
        if options.names:
            return
        for other in self:
            is_pinning_adapter = other.options.adapter and other.model is None
            is_comparable = not (other.name == options.id or other.options.names or other.is_closed)
            if is_comparable and not is_pinning_adapter and other.pinned == PinnedModel.of(model):
                raise InvalidRequestError(f"{options.id} is served already, as {other.name}.")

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

    def claim_names(self, options: ServeOptions) -> None:
        """Give a served model its further names, but for any that has since become another model's id."""
        for name in options.names[1:]:
            if name not in self._by_name:
                self.add_name(options.id, name)

    def unload(self, name: str) -> None:
        deployment = self.find(name)
        del self._by_name[deployment.name]
        replaced = [other for other in self.outgoing if other.name == deployment.name]
        self.outgoing = [other for other in self.outgoing if other not in replaced]
        for each in (*replaced, deployment):
            self._retire(each, ModelNotFoundError(f"{deployment.name} was unloaded."))

    def _add(self, options: ServeOptions, remembered: PinnedModel | None) -> Deployment:
        deployment = self._by_name[options.id] = Deployment(options, remembered, self._cluster, self._clock())
        if options.id == self._default_name:
            self._by_name = {options.id: deployment} | self._by_name
        for other in self:
            other.remove_name(options.id)
        self.claim_names(options)
        return deployment

    def _on_described(self, deployment: Deployment, described: Described) -> None:
        if deployment.is_closed:  # it was unloaded meanwhile
            return
        try:
            self.check_is_distinct(deployment.options, described.model)
        except InvalidRequestError as error:
            self._close(deployment, error)
            return

        def opened(preparer: PromptPreparer) -> None:
            deployment.use_preparer(preparer, self._clock())

        deployment.use_model(described, self._clock())  # workers can load while the tokenizer does
        open_tokenizer = partial(self._resolver.open_tokenizer, described.model)
        self._cluster.outbox.run(Job(open_tokenizer, done=opened, failed=partial(self._close, deployment)))

    def _retire(self, deployment: Deployment, error: ShardctlError) -> None:
        """Close a deployment, and forget what is known of its model."""
        models = deployment.held_models
        self._close(deployment, error)
        for model in filter(None, models):
            for worker in self._cluster.registry:
                worker.forget(model)

    def _close(self, deployment: Deployment, error: ShardctlError) -> None:
        deployment.close(Failure.of(error), self._clock())
