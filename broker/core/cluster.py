"""What every deployment shares."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from shardctl.broker.core.outbox import Outbox
from shardctl.broker.core.serving.pipeline import Pipeline
from shardctl.broker.core.settings import BrokerSettings
from shardctl.broker.core.turns import Turns
from shardctl.broker.core.workers.registry import WorkerRegistry
from shardctl.broker.core.workers.worker import Worker
from shardctl.shared.models.spec import Model
from shardctl.shared.protocol.options import ServeOptions
from shardctl.shared.protocol.status import Totals


class Demand(NamedTuple):
    """What one served model has and needs of the cluster, for the planning of all."""

    options: ServeOptions
    model: Model  # with the context that it has now
    pipelines: Sequence[Pipeline]
    needed_tokens: int  # the context that its answers under way need
    draft: Model | None = None
    may_give_way: bool = False  # it is on demand and placed, and is not being trained
    is_busy: bool = False  # if so, only once its requests have ended
    last_used_at: float = 0.0


class ClusterState:
    """The part of the broker's state that belongs to no one model: the workers, and all the pipelines on them."""

    def __init__(
        self,
        *,
        registry: WorkerRegistry,
        settings: BrokerSettings,
        outbox: Outbox,
        totals: Totals,
        new_id: Callable[[], str],
        evict: Callable[[Pipeline], None],
        displace: Callable[[str, str], None],
        demands: Callable[[], list[Demand]],
    ) -> None:
        self.registry = registry
        self.settings = settings
        self.outbox = outbox
        self.totals = totals
        self.new_id = new_id  # never the same twice, even across restarts
        self.evict = evict  # has the pipeline's own deployment stop it
        self.displace = displace  # has the on-demand model of the first name give way to the second
        self.demands = demands  # of the models whose configs have been read, except for idle ones
        self.turns = Turns()
        self.pipelines: dict[str, Pipeline] = {}  # by epoch, oldest first
        self.awaits_min_workers = True  # until --min-workers have been there, or a model has done without them
        self._active: dict[Pipeline, None] = {}  # an ordered set: those that may have a step to send
        self._drafting: dict[Pipeline, None] = {}  # those of draft models, which work for the others
        self._needs_review = False
        self.now = 0.0  # of the latest dispatch

    def request_review(self) -> None:
        """Have every deployment look at its pipelines and its plan, before the next step is sent."""
        self._needs_review = True

    def take_review_request(self) -> bool:
        was_requested = self._needs_review
        self._needs_review = False
        return was_requested

    def stop_awaiting_min_workers(self) -> None:
        self.awaits_min_workers = False

    def add_pipeline(self, pipeline: Pipeline) -> None:
        self.pipelines[pipeline.epoch] = pipeline
        if pipeline.model.drafts_for:
            self._drafting[pipeline] = None

    def remove_pipeline(self, pipeline: Pipeline) -> None:
        del self.pipelines[pipeline.epoch]
        self._active.pop(pipeline, None)
        self._drafting.pop(pipeline, None)
        self.registry.invalidate_plans()

    def activate(self, pipeline: Pipeline) -> None:
        """Include a pipeline in `dispatch`, until it is idle again."""
        self._active[pipeline] = None

    def dispatch(self, now: float) -> None:
        self.now = now
        for pipeline in list(self._active):
            pipeline.dispatch(now)
            if pipeline.is_idle:
                del self._active[pipeline]
        for pipeline in self._drafting:
            pipeline.dispatch(now)

    def pipelines_besides(self, model_name: str) -> list[Pipeline]:
        return [pipeline for pipeline in self.pipelines.values() if pipeline.model_name != model_name]


def memory_taken(pipelines: Iterable[Pipeline]) -> Counter[Worker]:
    """The bytes that these pipelines take on each worker."""
    taken = Counter[Worker]()
    for pipeline in pipelines:
        for rank in pipeline.ranks:
            taken[rank.worker] += rank.memory_bytes + rank.training_bytes
    return taken
