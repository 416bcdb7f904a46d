"""The core's state, as users see it."""

import heapq
from collections import deque
from collections.abc import Iterable

from msgspec.structs import replace

from shardctl.broker.core.placement.deployment import Deployment
from shardctl.broker.core.placement.lifecycle import DeploymentState
from shardctl.broker.core.planning import costs
from shardctl.broker.core.serving.client_session import ClientSession, Submission
from shardctl.broker.core.serving.stage import StageRank
from shardctl.broker.core.workers.worker import Worker
from shardctl.shared.protocol.status import (
    ModelState,
    ModelStatus,
    RequestCounts,
    RequestStatus,
    ShardStatus,
    WorkerState,
    WorkerStatus,
)

_RATE_WINDOW_SECONDS = 3.0
_MAX_LISTED_REQUESTS = 500

_MODEL_STATES: dict[DeploymentState, ModelState] = {
    DeploymentState.OPENING: "opening",
    DeploymentState.REOPENING: "opening",
    DeploymentState.IDLE: "idle",
    DeploymentState.WAITING: "waiting",
    DeploymentState.ADOPTING: "waiting",
    DeploymentState.RECOVERING: "waiting",
    DeploymentState.LOADING: "loading",
    DeploymentState.AWAITING_TOKENIZER: "loading",
    DeploymentState.READY: "ready",
    DeploymentState.FAILED: "failed",
    DeploymentState.CLOSED: "failed",
}


class RateMeter:
    """The recent rate of a counter."""

    def __init__(self) -> None:
        self._readings: deque[tuple[float, int]] = deque()  # of time and count

    def record(self, now: float, count: int) -> None:
        self._readings.append((now, count))
        while now - self._readings[0][0] > _RATE_WINDOW_SECONDS:
            self._readings.popleft()

    @property
    def rate(self) -> float:
        if len(self._readings) < 2:
            return 0.0
        first_time, first_count = self._readings[0]
        last_time, last_count = self._readings[-1]
        return round((last_count - first_count) / max(last_time - first_time, 1e-3), 1)


def describe_worker(worker: Worker, training_bytes: int) -> WorkerStatus:
    capabilities = worker.capabilities
    estimates = list(worker.speed_estimates.values())
    return WorkerStatus(
        name=worker.name,
        state=_worker_state(worker),
        engine=capabilities.engine,
        device=capabilities.device,
        threads=capabilities.threads,
        memory_bytes=capabilities.memory_bytes,
        used_bytes=training_bytes + sum(shard.spec.memory_bytes for shard in worker.shards if shard.state != "failed"),
        sequences=sum(shard.sequences for shard in worker.shards),
        steps=worker.steps,
        busy_seconds=round(worker.busy_seconds, 4),
        speeds=estimates[-1].speeds if estimates else capabilities.speeds,
    )


def describe_model(deployment: Deployment, now: float) -> ModelStatus:
    status = ModelStatus(
        id=deployment.name,
        state=_MODEL_STATES[deployment.state],
        problem=deployment.lifecycle.problem,
        shards=(),
        other_names=deployment.other_names,
        base=deployment.options.name if deployment.options.names else None,
        adapter=deployment.options.adapter,
        training=deployment.training,
        on_demand=deployment.options.on_demand,
        expires_in=deployment.expires_in(now),
        is_replacing=deployment.is_replacing,
        options=deployment.options,
        transitions=tuple(deployment.lifecycle.transitions),
    )
    model = deployment.served_model
    if model is None or deployment.is_closed:
        return status
    if model.source.is_folder:  # a path that was typed beside the broker may mean nothing elsewhere
        status = replace(status, options=replace(deployment.options, name=model.source.location))
    pooling = model.architecture.pooling
    ends = model.architecture.encoder_ends
    status = replace(
        status,
        version=model.source.shown_version,
        dtype=model.dtype,
        layers=model.architecture.layer_count,
        context=model.context,
        full_context=model.at_full_context.context,
        kv_tokens=model.kv_tokens,
        family=model.architecture.family,
        weight_bytes=model.weight_bytes,
        can_think=deployment.preparer is not None and deployment.preparer.can_think,
        can_fill_in=deployment.preparer is not None and deployment.preparer.can_fill_in,
        has_chat_template=deployment.preparer is None or deployment.preparer.has_chat_template,
        note=deployment.note,
        draft=deployment.options.draft,
        task=deployment.task,
        can_see=model.tower is not None,
        dimensions=pooling.width if pooling and not pooling.is_reranker else None,
        scores_are_logits=ends is not None and ends.score_activation == "identity",
    )
    if draft := deployment.draft and deployment.draft.pipeline:
        status = replace(status, draft_shard=_describe_shard(draft.ranks[0], draft.epoch, replica=0))
    pipelines = deployment.pipelines
    if not pipelines:
        return status
    ready = [pipeline for pipeline in pipelines if pipeline.is_ready]
    fastest = min(ready or pipelines, key=lambda pipeline: pipeline.planned_seconds)
    shards = [
        _describe_shard(rank, pipeline.epoch, replica)
        for replica, pipeline in enumerate(pipelines)
        for rank in pipeline.ranks
    ]
    return replace(
        status,
        shards=tuple(shards),
        kv_tokens_running=sum(pipeline.pool.running_tokens for pipeline in ready),
        kv_tokens_cached=sum(pipeline.pool.cache.tokens for pipeline in ready),
        predicted_tokens_per_second=round(costs.stream_speed(model, (fastest.as_measured(),)), 2),
    )


def count_requests(deployments: Iterable[Deployment], clients: Iterable[ClientSession]) -> RequestCounts:
    running = 0
    live = sum(len(client.pending_prompts) for client in clients)
    for deployment in deployments:
        running += sum(len(pipeline.pool.running) for pipeline in deployment.pipelines)
        live += len(deployment.requests)
    return RequestCounts(running=running, queued=live - running)


def describe_requests(submissions: Iterable[Submission], now: float) -> tuple[RequestStatus, ...]:
    """The oldest, in that order."""
    oldest = heapq.nsmallest(_MAX_LISTED_REQUESTS, submissions, key=lambda each: (each.submitted_at, each.number))
    return tuple(_describe_request(submission, now) for submission in oldest)


def _describe_request(submission: Submission, now: float) -> RequestStatus:
    request = submission.request
    is_running = any(request in pipeline.pool.running for pipeline in submission.deployment.pipelines)
    return RequestStatus(
        id=submission.number,
        model=submission.deployment.name,
        state="running" if is_running else "queued",
        age_seconds=round(now - submission.submitted_at, 1),
        prompt_tokens=request.prompt_length if request else 0,
        generated_tokens=len(request.tokens) - request.prompt_length if request else 0,
    )


def _worker_state(worker: Worker) -> WorkerState:
    if worker.is_draining:
        return "draining"
    return "connecting" if worker.data is None else "ready"


def _describe_shard(rank: StageRank, epoch: str, replica: int) -> ShardStatus:
    report = rank.worker.shard_report(epoch)
    spec = rank.spec
    return ShardStatus(
        worker=rank.worker.name,
        layers=(spec.start, spec.end),
        state="ready" if report and report.state == "ready" else "loading",
        progress=report.progress if report else None,
        weight_bytes=spec.weight_bytes,
        kv_bytes=spec.kv_bytes,
        replica=replica,
        rank=spec.rank,
        steps=rank.steps,
        busy_seconds=round(rank.busy_seconds, 4),
    )
