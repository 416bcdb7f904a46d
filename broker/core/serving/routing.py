"""Which replica a request goes to: the one that is expected to finish it first."""

from collections.abc import Iterable

from shardctl.broker.core.planning import costs
from shardctl.broker.core.planning.costs import Workload
from shardctl.broker.core.serving.pipeline import Pipeline
from shardctl.broker.core.serving.request import Request
from shardctl.shared.models.spec import MAX_SEQUENCES

_TYPICAL_ANSWER_TOKENS = 128
_PROMPT_CHUNK = Workload(rows=32, sampled=0, context=256)


def choose(pipelines: Iterable[Pipeline], request: Request) -> Pipeline | None:
    """Of replicas that have neither requests nor a cache, only the fastest need be weighed."""
    used, fresh = list[Pipeline](), list[Pipeline]()
    for pipeline in pipelines:
        if pipeline.is_ready:
            (used if pipeline.requests or len(pipeline.pool.cache) else fresh).append(pipeline)
    candidates = used + sorted(fresh, key=lambda pipeline: pipeline.planned_seconds)[:1]
    if len(candidates) == 1:
        return candidates[0]
    return min(candidates, key=lambda pipeline: _seconds(pipeline, request), default=None)


def _seconds(pipeline: Pipeline, request: Request) -> float:
    model, replica, pool = pipeline.model, pipeline.as_measured(), pipeline.pool
    cached = pool.cache.longest_match(request.tokens) if request.options.prefix_cache else 0
    in_pool = sum(len(other.tokens) for other in pipeline.requests)
    unread = len(request.tokens) - cached + in_pool - sum(sequence.confirmed for sequence in pool.running.values())
    chunk = max(costs.stage_seconds(model, stage, _PROMPT_CHUNK) for stage in replica)
    streams = len(pipeline.requests) + 1
    step = costs.step_seconds(model, replica, Workload.of_streams(max(min(streams, MAX_SEQUENCES) / len(replica), 1)))
    turns = max(1, streams / MAX_SEQUENCES, (in_pool + len(request.tokens)) / model.kv_tokens)
    return unread * chunk / _PROMPT_CHUNK.rows + turns * step * min(
        request.end - request.reported, _TYPICAL_ANSWER_TOKENS
    )
