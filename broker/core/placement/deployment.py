"""One served model, from when it is loaded until it is unloaded."""

from collections.abc import Collection

from shardctl.broker.core.cluster import ClusterState, Demand
from shardctl.broker.core.interfaces import PinnedModel, PromptPreparer
from shardctl.broker.core.pictures.tile_cache import TileCache
from shardctl.broker.core.placement.draft_placer import DraftPlacer
from shardctl.broker.core.placement.lifecycle import DeploymentState, Lifecycle
from shardctl.broker.core.placement.placer import Placer
from shardctl.broker.core.placement.replica_set import ReplicaSet
from shardctl.broker.core.planning import notes
from shardctl.broker.core.serving.pipeline import Pipeline
from shardctl.broker.core.serving.request import Request
from shardctl.broker.core.serving.routing import RequestRouter
from shardctl.broker.core.serving.speculator import DraftModel
from shardctl.shared.errors import Failure, ShardctlError
from shardctl.shared.models.spec import Model
from shardctl.shared.protocol.options import MAX_NAMES, ServeOptions
from shardctl.shared.protocol.status import Task
from shardctl.shared.protocol.training import TrainingStatus

_MAX_OTHER_NAMES = 2 * MAX_NAMES


class Deployment:
    """One served model: its state, its requests, and the pipelines that run them as workers come and go.

    `Lifecycle` holds the state, `RequestRouter` the requests and `ReplicaSet` the pipelines. `Placer` decides when
    pipelines start and move.
    """

    def __init__(
        self, options: ServeOptions, remembered: PinnedModel | None, cluster: ClusterState, now: float
    ) -> None:
        self.options = options
        self.name = options.id
        self.other_names: tuple[str, ...] = ()  # such as the path of a folder as it was typed
        self.pinned = remembered  # from before a restart, or else from when its config has been read
        self.model: Model | None = None  # once its config has been read; with its full context
        self._preparer: PromptPreparer | None = None  # once its tokenizer is open
        initial = DeploymentState.REOPENING if remembered else DeploymentState.OPENING
        self.lifecycle = Lifecycle(self.name, initial, cluster.settings.capacity_wait, now)
        self.tiles = TileCache()
        self.training: TrainingStatus | None = None  # of its latest job
        self._cluster = cluster
        self._created_at = now
        self._router = RequestRouter(cluster)
        self._replicas = ReplicaSet(options, cluster, self._router, self._follow_pipelines, self._find_draft_model)
        self._placer: Placer | None = None  # from when its config has been read until it is closed
        self.draft: DraftPlacer | None = None  # likewise, if it has a draft model
        self._draft_problem: str | None = None  # why that could not be opened

    def add_name(self, name: str) -> None:
        """The oldest gives way, since every status carries them."""
        self.other_names = (*self.other_names, name)[-_MAX_OTHER_NAMES:]

    def remove_name(self, name: str) -> None:
        self.other_names = tuple(other for other in self.other_names if other != name)

    @property
    def state(self) -> DeploymentState:
        return self.lifecycle.state

    @property
    def is_closed(self) -> bool:
        return self.state is DeploymentState.CLOSED

    @property
    def closed_by(self) -> Failure | None:
        """What its requests are told, once it is closed."""
        return self.lifecycle.problem if self.is_closed else None

    @property
    def is_opening(self) -> bool:
        """Whether its config or its tokenizer is still being read."""
        return self._preparer is None and not self.is_closed

    @property
    def task(self) -> Task | None:
        """What it is for, once its config has been read."""
        if self.model is None:
            return None
        pooling = self.model.architecture.pooling
        if pooling is None:
            return "generate"
        return "rerank" if pooling.is_reranker else "embed"

    @property
    def served_model(self) -> Model | None:
        """With the context that its pipelines have, or last had."""
        return self._replicas.model or self.model

    @property
    def preparer(self) -> PromptPreparer | None:
        """It refuses the prompts that are past the present context."""
        if self._preparer and self._replicas.model:
            return self._preparer.for_model(self._replicas.model)
        return self._preparer

    @property
    def demand(self) -> Demand | None:
        model = self.served_model
        if model is None or self.is_closed:
            return None
        needed_tokens = self._router.needed_tokens if model.contexts else 0
        return Demand(self.options, model, self.pipelines, needed_tokens, self.draft.model if self.draft else None)

    @property
    def pipelines(self) -> list[Pipeline]:
        return self._replicas.pipelines

    @property
    def requests(self) -> Collection[Request]:
        return self._router.routes.keys()

    @property
    def note(self) -> str | None:
        """What a user should know of how it is served."""
        about_model = notes.about(self.served_model) if self.served_model else None
        return notes.join(self._replicas.note, about_model, self.draft.note if self.draft else self._draft_problem)

    @property
    def held_models(self) -> list[Model | None]:
        """Those whose shards workers hold for it. None stands for one that is still being opened."""
        return [self.model, self.draft.model] if self.draft else [self.model]

    def is_unsettled(self, now: float) -> bool:
        """Whether shards that are not in use now may be wanted again in a moment."""
        if self.state in (DeploymentState.OPENING, DeploymentState.REOPENING):
            return True
        return self._placer is not None and self._placer.is_unsettled(now)

    # Opening and closing

    def use_model(self, model: Model, now: float) -> None:
        """Its config has been read, so it can be placed."""
        grace_until = self._created_at
        if self.state is DeploymentState.REOPENING:
            grace_until += self._cluster.settings.restart_grace
        self.model = model
        self.pinned = PinnedModel.of(model)
        self._placer = Placer(
            options=self.options,
            model=model,
            cluster=self._cluster,
            lifecycle=self.lifecycle,
            replicas=self._replicas,
            router=self._router,
            grace_until=grace_until,
        )
        self.lifecycle.transition(self.lifecycle.unplaced_state, "Its config was read.", now)
        self._cluster.request_review()

    def use_draft(self, draft: Model | ShardctlError) -> None:
        if isinstance(draft, Model):
            self.draft = DraftPlacer(self.options, draft, self._cluster, self._replicas.pipelines)
        else:
            self._draft_problem = f"It runs without its draft model: {draft}"

    def use_preparer(self, preparer: PromptPreparer, now: float) -> None:
        """Its tokenizer is open, so it can take prompts."""
        self._preparer = preparer
        if self.state is DeploymentState.AWAITING_TOKENIZER:
            self.lifecycle.transition(DeploymentState.READY, "Its tokenizer was opened.", now)
        self._cluster.request_review()

    def close(self, failure: Failure, now: float) -> None:
        self._cluster.request_review()
        if self.is_closed:
            return
        self.lifecycle.transition(DeploymentState.CLOSED, failure.message, now, failure)
        self._placer = None
        if self.draft:
            self.draft.stop(failure.message)
            self.draft = None
        for request in list(self.requests):
            self.fail(request, failure.error())
        for pipeline in list(self.pipelines):
            self._replicas.stop(pipeline, failure.message, now)

    # Requests

    def add(self, request: Request) -> None:
        if self.closed_by:
            request.stream.fail(self.closed_by.error())
        else:
            self._router.route(request, self.pipelines)

    def remove(self, request: Request) -> None:
        self._router.remove(request)

    def fail(self, request: Request, error: ShardctlError) -> None:
        self._router.fail(request, error)

    # Pipelines

    def check_pipelines(self, now: float) -> None:
        self._replicas.check(now)

    def update_placement(self, now: float, is_memory_claimed: bool) -> None:
        if self._placer:
            self._placer.update(now, is_memory_claimed)

    def update_draft(self, now: float) -> None:
        if self.draft:
            self.draft.update(now)

    def evict(self, pipeline: Pipeline, now: float) -> None:
        """Give a pipeline's memory up to another model."""
        if self.draft and pipeline is self.draft.pipeline:
            self.draft.stop("Another model took its memory.")
        else:
            self._replicas.evict(pipeline, now)

    def _find_draft_model(self) -> DraftModel | None:
        return self.draft.find() if self.draft else None

    def _follow_pipelines(self, reason: str, now: float) -> None:
        """Move to the state that the pipelines call for, now that one has changed."""
        if self.is_closed:
            return
        if not self.pipelines:
            state = self.lifecycle.unplaced_state
        elif not any(pipeline.is_ready for pipeline in self.pipelines):
            state = DeploymentState.LOADING
        elif self._preparer is None:
            state = DeploymentState.AWAITING_TOKENIZER
        else:
            state = DeploymentState.READY
        self.lifecycle.transition(state, reason, now)
