"""The routes for operators: readiness, status and Prometheus metrics."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from shardctl.client.gateway.client import why_unavailable
from shardctl.client.gateway.completion import RequestContext
from shardctl.client.gateway.errors import HttpError
from shardctl.client.gateway.handlers import Json, RawBody
from shardctl.shared.errors import ModelNotFoundError
from shardctl.shared.protocol.status import BUCKET_SECONDS, Histogram, Status

_COUNTERS = {
    "requests": "Requests taken",
    "prompt_tokens": "Prompt tokens of requests that got a first token",
    "generated_tokens": "Tokens generated",
    "drafted_tokens": "Guesses at tokens that were put to a model",
    "accepted_tokens": "Guesses that were right",
    "preemptions": "Requests that gave up their KV cache, to be recomputed",
    "failovers": "Working placements that were lost with a worker",
    "dropped_messages": "Malformed messages",
}


async def ready(body: Json, context: RequestContext) -> Json:
    try:
        model = await context.client.model(None)
    except ModelNotFoundError as error:
        raise HttpError(503, str(error)) from None
    if reason := why_unavailable(model, await context.client.recent_status()):
        raise HttpError(503, reason)
    return {"status": "ready", "model": model.id}


async def status(body: Json, context: RequestContext) -> RawBody:
    return RawBody("application/json", msgspec.json.encode(await context.client.recent_status()))


async def metrics(body: Json, context: RequestContext) -> RawBody:
    return RawBody(CONTENT_TYPE_LATEST, generate_latest(_Collector(await context.client.recent_status())))


@dataclass(frozen=True)
class _Collector:
    """Prometheus metrics from a status. The broker does the counting, so every gateway reports the whole cluster."""

    status: Status

    def collect(self) -> Iterator[Metric]:
        totals = self.status.totals
        requests = self.status.requests
        yield _histogram("first_token_seconds", "From a tokenized prompt to its first token", totals.first_token)
        yield _histogram("inter_token_seconds", "Between two tokens of a request", totals.inter_token)
        for name, description in _COUNTERS.items():
            yield CounterMetricFamily(f"shardctl_{name}", description, getattr(totals, name))
        yield GaugeMetricFamily("shardctl_requests_running", "Requests that hold KV cache", requests.running)
        yield GaugeMetricFamily("shardctl_requests_queued", "Requests that wait", requests.queued)
        yield GaugeMetricFamily("shardctl_workers", "Workers that are present", len(self.status.workers))
        yield from self._model_metrics()
        yield from self._worker_metrics()

    def _model_metrics(self) -> Iterator[Metric]:
        is_ready = GaugeMetricFamily("shardctl_model_ready", "1 if the model can answer", labels=["model"])
        kv = GaugeMetricFamily("shardctl_kv_tokens", "The KV pool, by use", labels=["model", "use"])
        for model in self.status.models:
            is_ready.add_metric([model.id], 1 if model.state == "ready" else 0)
            replicas = len({shard.replica for shard in model.shards})
            capacity = (model.kv_tokens or 0) * replicas
            kv.add_metric([model.id, "running"], model.kv_tokens_running)
            kv.add_metric([model.id, "cached"], model.kv_tokens_cached)
            kv.add_metric([model.id, "free"], capacity - model.kv_tokens_running - model.kv_tokens_cached)
        yield from (is_ready, kv)

    def _worker_metrics(self) -> Iterator[Metric]:
        busy = CounterMetricFamily("shardctl_stage_busy_seconds", "Time spent on steps", labels=["worker"])
        memory = GaugeMetricFamily("shardctl_worker_memory_bytes", "Budgeted for shards", labels=["worker"])
        for worker in self.status.workers:
            busy.add_metric([worker.name], worker.busy_seconds)
            memory.add_metric([worker.name], worker.used_bytes)
        yield from (busy, memory)


def _histogram(name: str, description: str, histogram: Histogram) -> Metric:
    bounds = [*(str(float(seconds)) for seconds in BUCKET_SECONDS), "+Inf"]
    buckets = list(zip(bounds, itertools.accumulate(histogram.counts), strict=True))
    return HistogramMetricFamily(f"shardctl_{name}", description, buckets, histogram.seconds)
