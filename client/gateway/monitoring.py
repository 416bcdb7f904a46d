"""The routes for operators: readiness, status and Prometheus metrics."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from shardctl.client.gateway.completion import RequestContext
from shardctl.client.gateway.errors import HttpError
from shardctl.client.gateway.handlers import Json, RawBody
from shardctl.client.waiting import why_not_ready
from shardctl.shared.errors import ModelNotFoundError
from shardctl.shared.protocol.status import BUCKET_SECONDS, Histogram, Status

_COUNTERS = {
    "requests": "Requests taken",
    "prompt_tokens": "Prompt tokens of requests that got a first token",
    "generated_tokens": "Tokens generated",
    "preemptions": "Requests that gave up their KV cache, to be recomputed",
    "failovers": "Working placements that were lost with a worker",
    "dropped_messages": "Malformed messages",
}


async def ready(body: Json, conversation: RequestContext) -> Json:
    try:
        model = await conversation.cluster.model(None)
    except ModelNotFoundError as error:
        raise HttpError(503, str(error)) from None
    if reason := why_not_ready(model):
        raise HttpError(503, reason)
    return {"status": "ready", "model": model.id}


async def status(body: Json, conversation: RequestContext) -> RawBody:
    return RawBody("application/json", msgspec.json.encode(await conversation.cluster.recent_status()))


async def metrics(body: Json, conversation: RequestContext) -> RawBody:
    return RawBody(CONTENT_TYPE_LATEST, generate_latest(_Collector(await conversation.cluster.recent_status())))


@dataclass(frozen=True)
class _Collector:
    """The broker does the counting, so every gateway reports the whole cluster."""

    status: Status

    def collect(self) -> Iterator[Metric]:
        totals, requests = self.status.totals, self.status.requests
        yield _histogram("first_token_seconds", "From a tokenized prompt to its first token", totals.first_token)
        yield _histogram("inter_token_seconds", "Between two tokens of a request", totals.inter_token)
        for name, meaning in _COUNTERS.items():
            yield CounterMetricFamily(f"shardctl_{name}", meaning, getattr(totals, name))
        yield GaugeMetricFamily("shardctl_requests_running", "Requests that hold KV cache", requests.running)
        yield GaugeMetricFamily("shardctl_requests_queued", "Requests that wait", requests.queued)
        yield GaugeMetricFamily("shardctl_workers", "Workers that are present", len(self.status.workers))
        yield from self._of_models()
        yield from self._of_workers()

    def _of_models(self) -> Iterator[Metric]:
        is_ready = GaugeMetricFamily("shardctl_model_ready", "1 if the model can answer", labels=["model"])
        kv = GaugeMetricFamily("shardctl_kv_tokens", "The KV pool, by use", labels=["model", "use"])
        for model in self.status.models:
            is_ready.add_metric([model.id], model.state == "ready")
            pool = (model.kv_tokens or 0) * len({shard.replica for shard in model.shards})
            used = {"running": model.kv_tokens_running, "cached": model.kv_tokens_cached}
            for use, tokens in (used | {"free": pool - sum(used.values())}).items():
                kv.add_metric([model.id, use], tokens)
        yield from (is_ready, kv)

    def _of_workers(self) -> Iterator[Metric]:
        busy = CounterMetricFamily("shardctl_stage_busy_seconds", "Time spent on steps", labels=["worker"])
        memory = GaugeMetricFamily("shardctl_worker_memory_bytes", "Budgeted for shards", labels=["worker"])
        for worker in self.status.workers:
            busy.add_metric([worker.name], worker.busy_seconds)
            memory.add_metric([worker.name], worker.used_bytes)
        yield from (busy, memory)


def _histogram(name: str, meaning: str, histogram: Histogram) -> Metric:
    bounds = [*(str(float(seconds)) for seconds in BUCKET_SECONDS), "+Inf"]
    buckets = list(zip(bounds, itertools.accumulate(histogram.counts), strict=True))
    return HistogramMetricFamily(f"shardctl_{name}", meaning, buckets, histogram.seconds)
