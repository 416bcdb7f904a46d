"""The core's state, as users see it."""

from collections import deque
from collections.abc import Iterable

from msgspec.structs import replace

from shardctl.broker.core.placement.deployment import Deployment
from shardctl.broker.core.planning import costs
from shardctl.broker.core.serving.pipeline import Rank
from shardctl.broker.core.workers.registry import Worker
from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.protocol.status import ModelStatus, RequestCounts, ShardStatus, WorkerStatus

_SPEED_WINDOW_SECONDS = 3.0


class Speedometer:
    """The recent rate of a counter."""

    def __init__(self) -> None:
        self._readings: deque[tuple[float, int]] = deque()

    def read(self, now: float, count: int) -> None:
        self._readings.append((now, count))
        while now - self._readings[0][0] > _SPEED_WINDOW_SECONDS:
            self._readings.popleft()

    @property
    def rate(self) -> float:
        if len(self._readings) < 2:
            return 0.0
        (then, before), (now, after) = self._readings[0], self._readings[-1]
        return round((after - before) / max(now - then, 1e-3), 1)


def describe_worker(worker: Worker) -> WorkerStatus:
    capabilities = worker.capabilities
    return WorkerStatus(
        name=worker.name,
        state="draining" if worker.is_draining else "connecting" if worker.data is None else "ready",
        engine=capabilities.engine,
        device=capabilities.device,
        threads=capabilities.threads,
        memory_bytes=capabilities.memory_bytes,
        used_bytes=sum(shard.spec.memory_bytes for shard in worker.shards if shard.state != "failed"),
        sequences=sum(shard.sequences for shard in worker.shards),
        steps=worker.steps,
        busy_seconds=round(worker.busy_seconds, 4),
        speeds=next(reversed(worker.gauges.values())).speeds if worker.gauges else capabilities.speeds,
    )


def describe_model(deployment: Deployment) -> ModelStatus:
    name, model, pipelines = deployment.order.name, deployment.model, deployment.pipelines
    if deployment.open_failure:
        return ModelStatus(name, "failed", deployment.open_failure, ())
    if model is None:
        return ModelStatus(name, "opening", None, ())
    status = ModelStatus(
        id=name,
        state="failed" if deployment.has_failed else "waiting",
        problem=deployment.problem,
        shards=(),
        version=model.source.version,
        dtype=model.dtype,
        layers=model.architecture.layer_count,
        context=model.context,
        kv_tokens=model.kv_tokens,
        family=model.architecture.family,
        weight_bytes=ShardSpec(model, 0, model.architecture.layer_count).weight_bytes,
        can_think=bool(deployment.reader and deployment.reader.can_think),
    )
    if not pipelines:
        return status
    ready = [pipeline for pipeline in pipelines if pipeline.is_ready]
    fastest = min(ready or pipelines, key=lambda pipeline: pipeline.planned_seconds)
    return replace(
        status,
        state="ready" if ready and deployment.reader else "loading",
        shards=tuple(_describe_shard(rank, p.epoch, number) for number, p in enumerate(pipelines) for rank in p.ranks),
        kv_tokens_running=sum(pipeline.pool.running_tokens for pipeline in ready),
        kv_tokens_cached=sum(pipeline.pool.cache.tokens for pipeline in ready),
        predicted_tokens_per_second=round(costs.stream_speed(model, (fastest.as_measured(),)), 2),
        note=deployment.note,
    )


def count_requests(deployments: Iterable[Deployment], unread: int) -> RequestCounts:
    running, live = 0, unread
    for deployment in deployments:
        running += sum(len(pipeline.pool.running) for pipeline in deployment.pipelines)
        live += len(deployment.requests)
    return RequestCounts(running, live - running)


def _describe_shard(rank: Rank, epoch: str, replica: int) -> ShardStatus:
    report, spec = rank.worker.report(epoch), rank.spec
    return ShardStatus(
        worker=rank.worker.name,
        layers=(spec.start, spec.end),
        state="ready" if report and report.state == "ready" else "loading",
        progress=report.progress if report else None,
        weight_bytes=spec.weight_bytes,
        kv_bytes=spec.kv_bytes,
        replica=replica,
        rank=spec.rank,
    )
