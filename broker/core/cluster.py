"""What every deployment shares."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from shardctl.broker.core.outbox import Outbox
from shardctl.broker.core.serving.pipeline import Pipeline
from shardctl.broker.core.settings import Settings
from shardctl.broker.core.workers.registry import Worker, WorkerRegistry
from shardctl.shared.protocol.status import Totals


@dataclass
class Cluster:
    registry: WorkerRegistry
    settings: Settings
    outbox: Outbox
    totals: Totals
    new_id: Callable[[], str]
    evict: Callable[[Pipeline], None]
    # Of all models, by epoch, oldest first; and those that may have a step to send.
    pipelines: dict[str, Pipeline] = field(default_factory=dict)
    active: dict[Pipeline, None] = field(default_factory=dict)
    needs_review: bool = False
    # Whether --min-workers have been there, or a model has done without.
    has_gathered: bool = False

    def pipelines_besides(self, name: str) -> list[Pipeline]:
        return [pipeline for pipeline in self.pipelines.values() if pipeline.name != name]

    def taken(self, counts: Callable[[Pipeline], bool] = lambda _: True) -> Counter[Worker]:
        """The memory that those pipelines take on each worker."""
        taken = Counter[Worker]()
        for pipeline in filter(counts, self.pipelines.values()):
            for rank in pipeline.ranks:
                taken[rank.worker] += rank.memory_bytes
        return taken
