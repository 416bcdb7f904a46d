"""Which replica a request goes to: the one that is expected to finish it first."""

from collections.abc import Iterable

from shardctl.broker.core.cluster import ClusterState
from shardctl.broker.core.planning import costs
from shardctl.broker.core.planning.shard_sizes import Workload
from shardctl.broker.core.serving.pipeline import Pipeline
from shardctl.broker.core.serving.request import Request
from shardctl.shared.errors import ShardctlError

_TYPICAL_ANSWER_TOKENS = 128
# When a context falls back, an answer under way is left so many more tokens if there is memory for them.
_ROOM_TO_FINISH = 4096
_PROMPT_CHUNK = Workload(rows=32, sampled=0, context=256)


class RequestRouter:
    """The live requests of one model, and the pipeline that each is on."""

    def __init__(self, cluster: ClusterState) -> None:
        self.routes: dict[Request, Pipeline | None] = {}  # oldest first; None while no pipeline can take it
        self.held: set[Request] = set()  # those of `routes` that wait for an on-demand model's next turn
        self.preloads: set[Request] = set()  # and those that only wait for it to be ready
        self._cluster = cluster

    @property
    def needed_tokens(self) -> int:
        """The context that the answers under way need to go on."""
        begun = (request for request in self.routes if request.has_begun)
        return max((min(request.max_length, len(request.tokens) + _ROOM_TO_FINISH) for request in begun), default=0)

    @property
    def has_unheld_requests(self) -> bool:
        return len(self.routes) > len(self.held)

    def too_long_for(self, context: int) -> list[Request]:
        return [request for request in self.routes if not request.fits(context)]

    def route(self, request: Request, pipelines: Iterable[Pipeline]) -> None:
        """Give a request to the best of the pipelines that are ready, and take it from the one that it was on."""
        if request in self.held or request in self.preloads:
            return
        if earlier := self.routes.get(request):
            earlier.remove(request)
        pipeline = _choose(pipelines, request)
        self.routes[request] = pipeline
        if pipeline:
            request.use_context(pipeline.model.context)
            pipeline.add(request)
            self._cluster.activate(pipeline)

    def hold(self, request: Request) -> None:
        self.routes[request] = None
        self.held.add(request)

    def stop_holding(self, pipelines: list[Pipeline]) -> None:
        if self.held:
            self.held.clear()
            self.reroute_waiting(pipelines)

    def add_preload(self, request: Request) -> None:
        self.routes[request] = None
        self.preloads.add(request)

    def finish_preloads(self) -> None:
        for request in sorted(self.preloads, key=lambda request: request.number):
            self.remove(request)
            request.finish_if_due()

    def reroute_waiting(self, pipelines: list[Pipeline]) -> None:
        """Choose again for each request that holds no KV cache."""
        for request, pipeline in list(self.routes.items()):
            if pipeline is None or request not in pipeline.pool.running:
                self.route(request, pipelines)

    def release(self, pipeline: Pipeline) -> None:
        """Leave the requests of a stopped pipeline waiting for another."""
        for request in pipeline.requests:
            self.routes[request] = None

    def remove(self, request: Request) -> None:
        self.held.discard(request)
        self.preloads.discard(request)
        if pipeline := self.routes.pop(request):
            pipeline.remove(request)

    def fail(self, request: Request, error: ShardctlError) -> None:
        """Does nothing if the request has ended."""
        if request in self.routes:
            self.remove(request)
            request.stream.fail(error)


def _choose(pipelines: Iterable[Pipeline], request: Request) -> Pipeline | None:
    candidates = []
    unused = []
    for pipeline in pipelines:
        if not pipeline.is_ready or not request.fits(pipeline.model.context):
            continue
        if pipeline.requests or len(pipeline.pool.cache):
            candidates.append(pipeline)
        else:
            unused.append(pipeline)
    if unused:  # with neither requests nor a cache, they differ only in speed
        candidates.append(min(unused, key=lambda pipeline: pipeline.planned_seconds))
    if len(candidates) == 1:
        return candidates[0]
    return min(candidates, key=lambda pipeline: _seconds_to_finish(pipeline, request), default=None)


def _seconds_to_finish(pipeline: Pipeline, request: Request) -> float:
    model = pipeline.model
    replica = pipeline.as_measured()
    pool = pipeline.pool
    others_tokens = sum(len(other.tokens) for other in pipeline.requests)

    cached = pool.cache.longest_match(request.cache_key(len(request.tokens))) if request.uses_prefix_cache else 0
    confirmed = sum(sequence.confirmed for sequence in pool.running.values())
    prefill_tokens = len(request.tokens) - cached + others_tokens - confirmed
    chunk_seconds = max(costs.stage_seconds(model, stage, _PROMPT_CHUNK) for stage in replica)
    prefill_seconds = prefill_tokens * chunk_seconds / _PROMPT_CHUNK.rows

    streams = len(pipeline.requests) + 1
    streams_in_a_step = max(min(streams, pipeline.limits.sequences) / len(replica), 1)
    step_seconds = costs.step_seconds(model, replica, Workload.of_streams(streams_in_a_step))
    # Requests that do not fit in the pool together take turns.
    turns = max(1, streams / pipeline.limits.sequences, (others_tokens + len(request.tokens)) / model.kv_tokens)
    answer_tokens = min(request.max_length - request.reported, _TYPICAL_ANSWER_TOKENS)
    return prefill_seconds + turns * step_seconds * answer_tokens
