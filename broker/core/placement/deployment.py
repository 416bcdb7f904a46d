"""One served model, from when it is loaded until it is unloaded."""

import math
from collections.abc import Collection

from shardctl.broker.core.cluster import ClusterState, Demand
from shardctl.broker.core.interfaces import PinnedModel, PromptPreparer
from shardctl.broker.core.pictures.tile_cache import TileCache
from shardctl.broker.core.placement.draft_placer import DraftPlacer
from shardctl.broker.core.placement.lifecycle import DeploymentState, Lifecycle
from shardctl.broker.core.placement.opening import Described
from shardctl.broker.core.placement.placer import Placer
from shardctl.broker.core.placement.replica_set import ReplicaSet
from shardctl.broker.core.placement.residency import Residency
from shardctl.broker.core.planning import notes
from shardctl.broker.core.serving.pipeline import Pipeline
from shardctl.broker.core.serving.request import Request
from shardctl.broker.core.serving.routing import RequestRouter
from shardctl.broker.core.serving.speculator import DraftModel
from shardctl.shared.errors import Failure, ShardctlError
from shardctl.shared.models.spec import Model, Source
from shardctl.shared.protocol.options import MAX_NAMES, ServeOptions
from shardctl.shared.protocol.status import Task
from shardctl.shared.protocol.training import TrainingStatus

_MAX_OTHER_NAMES = 2 * MAX_NAMES


class Deployment:
    """One served model: its state, its requests, and the pipelines that run them as workers come and go.

    `Lifecycle` holds the state, `RequestRouter` the requests and `ReplicaSet` the pipelines. `Placer` decides when
    pipelines start and move, and `Residency` when an on-demand model is placed at all.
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
        self._is_successor = False  # it has replaced another model
        self._grace_until: float | None = None  # see `Placer`; only for its first placement
        self._keeps_shards_until = -math.inf  # after a restart, though it is idle, for requests that resume
        self._router = RequestRouter(cluster)
        self._replicas = ReplicaSet(options, cluster, self._router, self._follow_pipelines, self._find_draft_model)
        self._residency = Residency(options, self._router, now)
        self._placer: Placer | None = None  # from when it can be placed until it is closed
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
    def is_replacing(self) -> bool:
        """Whether it has taken another model's name, and has yet to be ready. One on demand never needs to be."""
        return self._is_successor and not (self.options.on_demand or self.lifecycle.has_been_ready or self.is_closed)

    @property
    def is_training(self) -> bool:
        return any(pipeline.is_training for pipeline in self.pipelines)

    @property
    def sources(self) -> list[Source]:
        """The checkpoints and the adapter that its workers need."""
        own = [self.pinned.source, self.pinned.adapter] if self.pinned else []
        draft = self.draft.model.source if self.draft else None
        return list(filter(None, [*own, draft]))

    def demand(self, now: float) -> Demand | None:
        model = self.served_model
        if model is None or self._placer is None or self.state is DeploymentState.IDLE:
            return None
        return Demand(
            options=self.options,
            model=model,
            pipelines=self.pipelines,
            needed_tokens=self._router.needed_tokens if model.contexts else 0,
            draft=self.draft.model if self.draft else None,
            may_give_way=self.options.on_demand and bool(self.pipelines) and not self.is_training,
            is_busy=self._residency.is_busy(now),
            last_used_at=self._residency.last_used_at,
        )

    def expires_in(self, now: float) -> float | None:
        """The seconds until it is idle, if it is on demand, placed, and not kept for ever."""
        seconds = self._residency.seconds_left(now) if self.options.on_demand and self.pipelines else math.inf
        return round(seconds, 1) if seconds < math.inf else None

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
        about_draft = self.draft.note if self.draft else self._draft_problem
        return notes.join(self._placer.note if self._placer else None, self._replicas.note, about_model, about_draft)

    @property
    def held_models(self) -> list[Model | None]:
        """Those whose shards workers hold for it. None stands for one that is still being opened."""
        return [self.model, self.draft.model] if self.draft else [self.model]

    def is_unsettled(self, now: float) -> bool:
        """Whether shards that are not in use now may be wanted again in a moment."""
        if self.state in (DeploymentState.OPENING, DeploymentState.REOPENING):
            return True
        if self.state is DeploymentState.IDLE:
            return now < self._keeps_shards_until
        return self._placer is not None and self._placer.is_unsettled(now)

    # Opening and closing

    def use_model(self, described: Described, now: float, is_successor: bool = False) -> None:
        """Its config has been read, so it can be placed. An on-demand model is not, until a prompt has been read."""
        self.model = described.model
        self._is_successor = is_successor
        self.pinned = PinnedModel.of(described.model)
        if described.draft:
            self.draft = DraftPlacer(self.options, described.draft, self._cluster, self._replicas.pipelines)
        elif described.draft_error:
            self._draft_problem = f"It runs without its draft model: {described.draft_error}"
        if self.state is DeploymentState.REOPENING:
            self._grace_until = self._created_at + self._cluster.settings.restart_grace
        elif not is_successor:  # whose options may call for other shards than those that are there
            self._grace_until = self._created_at
        if not self.options.on_demand:
            self._make_placer()
            self.lifecycle.transition(self.lifecycle.unplaced_state, "Its config was read.", now)
        self._cluster.request_review()

    def use_preparer(self, preparer: PromptPreparer, now: float) -> None:
        """Its tokenizer is open, so it can take prompts."""
        self._preparer = preparer
        if self.state is DeploymentState.AWAITING_TOKENIZER:
            self.lifecycle.transition(DeploymentState.READY, "Its tokenizer was opened.", now)
        elif self.options.on_demand and not self.is_closed:
            if self.state is DeploymentState.REOPENING:
                self._keeps_shards_until = now + self._cluster.settings.lease
            self._make_placer()
            self.lifecycle.transition(DeploymentState.IDLE, "Its config and its tokenizer were read.", now)
        self._cluster.request_review()

    def close(self, failure: Failure, now: float) -> None:
        self._cluster.request_review()
        if self.is_closed:
            return
        self.lifecycle.transition(DeploymentState.CLOSED, failure.message, now, failure)
        self._placer = None
        for request in list(self.requests):
            self.fail(request, failure.error())
        self._stop_pipelines(failure.message, now)
        self.draft = None

    def _make_placer(self) -> None:
        assert self.model, "its config has been read"
        self._placer = Placer(
            options=self.options,
            model=self.model,
            cluster=self._cluster,
            lifecycle=self.lifecycle,
            replicas=self._replicas,
            router=self._router,
            grace_until=self._grace_until,
        )
        self._grace_until = None

    def _stop_pipelines(self, reason: str, now: float) -> None:
        self._cluster.turns.leave(self.name)
        if self.draft:
            self.draft.stop(reason)
        self._replicas.stop_all(reason, now)

    # Requests

    def add(self, request: Request) -> None:
        """One that has nothing to compute ends here, unless it is to wait for an on-demand model."""
        is_on_demand = self.options.on_demand
        is_preload = is_on_demand and request.options.is_preload
        if not is_preload:
            request.finish_if_due()
        if request.stream.is_closed:
            pass
        elif self.closed_by:
            request.stream.fail(self.closed_by.error())
        elif is_preload:
            self._router.add_preload(request)
        elif is_on_demand and self._must_hold_requests:
            self._router.hold(request)
        else:
            self._router.route(request, self.pipelines)
        if is_on_demand:
            self._residency.note_request(request)
            self._wake_if_wanted(request.arrived_at)
            if self.state is not DeploymentState.READY or request.options.keep_alive is not None:
                self._cluster.request_review()

    def remove(self, request: Request) -> None:
        self._router.remove(request)
        if self.options.on_demand and not self._router.has_unheld_requests:  # its memory may be due to another model
            self._cluster.request_review()

    def fail(self, request: Request, error: ShardctlError) -> None:
        self._router.fail(request, error)

    # On demand

    def reserve(self, now: float) -> None:
        """Have it placed for a training job that is about to begin."""
        self._residency.reserve(now)
        self._wake_if_wanted(now)

    def follow_usage(self, now: float) -> None:
        """Let an on-demand model go idle once nothing keeps it."""
        if not self.options.on_demand or self._placer is None or self.state is DeploymentState.IDLE:
            return
        is_ready = self.state is DeploymentState.READY
        if is_ready:
            self._router.finish_preloads()
        if not self._must_hold_requests:
            self._router.stop_holding(self.pipelines)
        is_wanted = self._residency.is_wanted(now) or self.is_training
        self._residency.record(is_wanted or not is_ready, now)
        if is_wanted:
            return
        if not self.pipelines:
            self.become_idle("No request waits for it.", now)
        elif self._residency.seconds_left(now) == 0:
            self.become_idle("Its keep-alive has passed.", now)

    def become_idle(self, reason: str, now: float) -> None:
        """Give its memory back. If requests are held for it, it waits for another turn at once."""
        self.lifecycle.transition(DeploymentState.IDLE, reason, now)
        self._stop_pipelines(reason, now)
        self._router.stop_holding(self.pipelines)
        self._keeps_shards_until = -math.inf
        self._make_placer()
        self._wake_if_wanted(now)

    @property
    def _must_hold_requests(self) -> bool:
        """Whether another model waits for its memory. Those that come while it loads are still served in this turn."""
        return self.state is DeploymentState.READY and self._cluster.turns.is_claimed(self.name)

    def _wake_if_wanted(self, now: float) -> None:
        if self.state is DeploymentState.IDLE and self._residency.is_wanted(now):
            self._residency.begin_stay()
            self.lifecycle.transition(DeploymentState.WAITING, "A request waits for it.", now)
            self._cluster.request_review()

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
        if self.state in (DeploymentState.CLOSED, DeploymentState.IDLE):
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
