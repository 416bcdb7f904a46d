"""What must hold in the broker after every event. Engines and generations check their own."""

import math
from itertools import pairwise, takewhile

from shardctl.broker.core.placement.lifecycle import LOGGED_TRANSITIONS, TRANSITIONS, DeploymentState
from shardctl.shared.protocol.messages import Step
from shardctl.shared.protocol.steps import Fork


class BrokerWatch:
    def __init__(self, core, deployment, settings):
        self._core = core
        self._deployment = deployment
        self._settings = settings
        self._handles = {}  # those that have been used, for each pipeline
        self._epochs = set()
        self._last_transitions = {}  # the last that has been checked, for each deployment
        self._owed = {}  # for each deployment: its last transition to idle, and the requests of this turn
        self.first_ready = math.inf
        self.stale_steps = set()
        # By request id: the position that it had reached at each failover that found it in a step.
        self.interruptions = {}

    def check_requests(self):
        """Every live request has a submission, and is either running or waiting."""
        clients = self._core.clients
        live = self._deployment._router.routes
        submissions = [submission for client in clients for submission in client.submissions.values()]
        further = sum(submission.is_further_choice for submission in submissions)
        assert len(submissions) == clients._submission_count, "requests are miscounted"
        assert further == clients._further_choices == sum(c.further_choices for c in clients), "choices are miscounted"
        assert max(further, len(submissions) - further) <= self._settings.max_requests, "requests are over their limit"
        unfinished = {
            s.request for s in submissions if s.request and not s.stream.is_closed and s.deployment is self._deployment
        }
        assert unfinished == live.keys(), "the live requests are not those that clients wait for"
        contexts = [pipeline.model.context for pipeline in self._deployment.pipelines if pipeline.is_ready]
        router = self._deployment._router
        unrouted = [r for r, route in live.items() if not (route or r in router.held or r in router.preloads)]
        assert not any(r.fits(context) for r in unrouted for context in contexts), "a request has no replica"
        for pipeline in self._deployment.pipelines:
            self._check_pool(pipeline)

    def check_states(self):
        """Each model's state fits what it has, and its log is an unbroken chain of allowed transitions."""
        for deployment in (*self._core.models, *self._core.models.outgoing):
            assert deployment.state in _fitting_states(deployment), f"{deployment.name} is not {deployment.state}"
            problem = deployment.lifecycle.problem
            assert problem or deployment.state not in ("failed", "closed"), f"{deployment.name} does not say why"
            assert not (problem and deployment.pipelines), f"{deployment.name} is placed, but has {problem}"
            self._check_transitions(deployment)
            if deployment.options.on_demand or self._core.models.outgoing:
                self._check_turn(deployment)

    def _check_turn(self, deployment):
        """An on-demand model gives way only between requests, and a name has one model on the workers."""
        router, name = deployment._router, deployment.name
        is_current = deployment is self._core.models.current(name)
        assert is_current or not deployment.pipelines, f"{name} is placed twice"
        assert router.held | router.preloads <= router.routes.keys(), f"{name} holds a request that has ended"
        assert not any(router.routes[r] or r.has_begun for r in router.held), f"{name} holds a request that has begun"
        if deployment.state == "idle":
            assert not router.routes, f"{name} is idle, though requests wait for it"
        if deployment.state == "idle" and is_current:
            assert name not in self._core._cluster.turns._waiting, f"{name} is idle, but waits for a turn"
            placed = [pipeline.model_name for pipeline in self._core._cluster.pipelines.values()]
            assert name not in placed, f"{name} holds memory"
        last_seen, owed = self._owed.get(deployment, (None, set()))
        log = deployment.lifecycle.transitions
        gave_way = [entry for entry in log if entry.to_state == "idle" and entry.from_state in ("loading", "ready")]
        latest = gave_way[-1] if gave_way else last_seen
        if latest is not last_seen:
            assert not owed & router.routes.keys(), f"{name} became idle under a request"
        self._owed[deployment] = latest, router.routes.keys() - router.held

    def _check_transitions(self, deployment):
        log = deployment.lifecycle.transitions
        if not log:
            assert deployment.state in ("opening", "reopening"), "a transition was not logged"
            return
        assert log[-1].to_state == deployment.state, "a transition was not logged"
        if log[-1] is self._last_transitions.get(deployment):
            return
        self._last_transitions[deployment] = log[-1]
        assert len(log) <= LOGGED_TRANSITIONS, "the log is over its limit"
        for entry in log:
            assert entry.to_state in TRANSITIONS[entry.from_state] and entry.reason, f"{entry} is not allowed"
        for earlier, later in pairwise(log):
            assert earlier.to_state == later.from_state and earlier.time <= later.time, f"{later} follows {earlier}"

    def _check_pool(self, pipeline):
        pool = pipeline.pool
        own = {request for request, route in self._deployment._router.routes.items() if route is pipeline}
        placed = [*pool.running, *(request for queue in pool._waiting.values() for request in queue)]
        assert len(placed) == len(own) and own == set(placed) == pipeline.requests.keys(), (
            "the pool has lost or kept one"
        )
        # Steps that are on their way when a backlog fills still report their tokens.
        most = self._settings.max_backlog + (len(pipeline.stages) + 1) * pipeline.limits.sampled_rows
        for request, sequence in pool.running.items():
            furthest = request.max_length - 1 if request.may_run_ahead else request.known
            assert sequence.confirmed <= sequence.scheduled <= furthest, f"{request.stream.id}: {sequence}"
            assert request.drafts.accepted <= request.drafts.drafted, "drafts are miscounted"
            assert sequence.confirmed < request.reported, f"{request.stream.id} has passed a token without sampling"
            limit = most if request.options.echo else self._settings.max_backlog
            assert len(request.stream.backlog) <= limit, f"the backlog of {request.stream.id} is over its limit"

    def check_settled(self, outbox, now):
        pipelines = self._deployment.pipelines
        assert self._core.totals.dropped_messages == 0, "the broker dropped a message from a sound peer"
        for gone in self._handles.keys() - pipelines:
            self._on_pipeline_gone(gone)
        for pipeline in pipelines:
            if pipeline not in self._handles:
                self._on_new_pipeline(pipeline)
            if pipeline.is_ready:
                self.first_ready = min(self.first_ready, now)
        if not outbox.sends:
            return
        self._check_registry()
        names = [rank.worker.name for pipeline in pipelines for rank in pipeline.ranks]
        assert len(names) == len(set(names)), "a worker has two shards of one model"
        for pipeline in pipelines:
            self.stale_steps.update(step for stage in pipeline.stages for step in stage.queue if step.is_stale)
            in_flight = sum(len(stage.queue) for stage in pipeline.stages)
            assert in_flight <= len(pipeline.stages) + 1, f"{in_flight} steps are in flight"
            assert not any(stage.loss for stage in pipeline.stages), "a lost stage is still in the pipeline"
            for peer, step, _ in outbox.sends:
                if isinstance(step, Step) and step.epoch == pipeline.epoch and peer == pipeline.ranks[0].peer:
                    self._check_step(step, pipeline)

    def _check_registry(self):
        registry = self._core.registry
        workers = list(registry)
        assert len({worker.name for worker in workers}) == len(workers), "a worker is listed twice"
        peers = {peer: worker for worker in workers for peer in (worker.control, worker.data) if peer}
        assert peers == registry._by_peer, "the registry's connections are not its workers'"

    def _check_step(self, step, pipeline):
        pool, handles = pipeline.pool, self._handles[pipeline]
        created = [operation.handle for operation in step.operations if isinstance(operation, Fork)]
        for handle in created + [span.handle for span in step.spans if span.start == 0]:
            assert handle not in handles, f"handle {handle} is used again"
            handles.add(handle)
        assert sum(span.count for span in step.spans) <= pipeline.limits.step_tokens, "a step is over its budget"
        cached = pool.cache._entries
        assert pool.cache.tokens == sum(map(len, cached.values())), "the prefix cache is miscounted"
        assert pool.running_tokens + pool.cache.tokens <= self._deployment.model.kv_tokens, "the pool is overdrawn"
        assert len(pool.running) + len(cached) <= pipeline.limits.sequences, "the pool has too many sequences"
        if not pool.snapshots.cuts_anywhere:
            self._check_snapshots(pool, self._deployment.model.bounded_state)

    def _check_snapshots(self, pool, state):
        ledger, cached = pool.snapshots, pool.cache._entries
        distinct = {snapshot for held in ledger._held.values() for snapshot in held}
        assert ledger.bytes == sum(state.charge(snapshot.length) for snapshot in distinct), "snapshots are miscounted"
        running = sum(state.charge(sequence.length) for sequence in pool.running.values())
        assert running + ledger.bytes <= state.budget, "the budget of bounded state is overdrawn"
        live = cached.keys() | {sequence.handle for sequence in pool.running.values()}
        assert ledger._held.keys() <= live, "a sequence that is gone has snapshots"
        for handle, tokens in cached.items():
            assert ledger.lengths(handle)[-1:] == [len(tokens)], f"the cached {handle} does not end at a snapshot"

    def _on_pipeline_gone(self, pipeline):
        del self._handles[pipeline]
        steps = [stage.queue[0] for stage in pipeline.stages if stage.queue and stage.loss]
        for request in {request for step in steps for request in step.suspects}:
            self.interruptions.setdefault(request.stream.id, []).append(request.reported)

    def _on_new_pipeline(self, pipeline):
        assert pipeline.epoch not in self._epochs, f"epoch {pipeline.epoch} is used again"
        self._epochs.add(pipeline.epoch)
        self._handles[pipeline] = set()
        edges = [edge for rank in pipeline.ranks for edge in (rank.spec.start, rank.spec.end)]
        layers = self._deployment.model.architecture.layer_count
        assert [0, *edges[1::2]] == [*edges[::2], layers], f"the stages {edges} do not add up to the model"


def _fitting_states(deployment):
    if any(pipeline.is_ready for pipeline in deployment.pipelines):
        return {DeploymentState.READY if deployment.preparer else DeploymentState.AWAITING_TOKENIZER}
    if deployment.pipelines:
        return {DeploymentState.LOADING}
    if deployment.model is None or (deployment.options.on_demand and deployment.is_opening):
        return {DeploymentState.OPENING, DeploymentState.REOPENING, DeploymentState.CLOSED}
    unplaced = {DeploymentState.RECOVERING, DeploymentState.FAILED, DeploymentState.CLOSED}
    if deployment.options.on_demand:
        unplaced.add(DeploymentState.IDLE)
    states = [entry.to_state for entry in deployment.lifecycle.transitions]
    if "ready" in takewhile(lambda state: state != "idle", reversed(states)):
        return unplaced
    return unplaced | {DeploymentState.WAITING, DeploymentState.ADOPTING}
