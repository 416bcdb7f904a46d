"""What must hold at the end of a run."""

from itertools import pairwise

from shardctl.shared.errors import BrokerError, CapacityError, ContextLengthError, WorkerError
from shardctl.shared.net.heartbeat import SILENCE_SECONDS

_SAMPLE_SECONDS = 0.5
# An outage lasts longer for those who suffer it: the loss must be noticed, and a new connection made.
_RECOVERY_SECONDS = SILENCE_SECONDS + 2
# A client counts from when it last heard the broker, which is before the outage was first sampled.
_LAST_HEARD_SECONDS = 2.0


def check_answer(generation):
    """Its tokens were checked as they came."""
    expected, finished = generation.expected, generation.finished
    assert finished, f"{generation.id} did not finish: {generation.error!r}"
    reply = generation.reply()
    got = len(reply.tokens), reply.text, finished.reason, finished.stop, finished.vector
    wanted = len(expected.tokens), expected.text, expected.reason, expected.stop, expected.vector
    assert got == wanted, f"{generation.id} ended with {got} in place of {wanted}"
    assert 0 <= finished.cached_tokens <= len(reply.prompt_ids), f"{generation.id}: {finished}"
    if not (generation.options.prefix_cache and generation.options.kv_cache):
        assert finished.cached_tokens == 0, f"{generation.id} used the prefix cache"


def check_nothing_is_left(cluster):
    """Wait for the cluster to go idle. Then it must hold the prefix cache and nothing else."""

    def all_pipelines():
        draft = cluster.broker.deployment.draft
        return [*cluster.pipelines, draft.pipeline] if draft and draft.pipeline else cluster.pipelines

    def is_idle():
        is_busy = any(p.pool.operations or any(stage.queue for stage in p.stages) for p in all_pipelines())
        return not is_busy and not any(client.submissions for client in cluster.broker.core.clients)

    def stays_idle():
        pipelines, steps = cluster.pipelines, sum(len(worker.steps) for worker in cluster.workers.values())
        cluster.run_for(1.2)
        return (pipelines, steps) == (cluster.pipelines, sum(len(worker.steps) for worker in cluster.workers.values()))

    for _ in range(6):  # a late worker may still cause a new plan
        cluster.run_until(is_idle, within=600, what="the broker to go idle")
        if stays_idle() and is_idle():
            break
    else:
        raise AssertionError("the cluster does not stay idle")

    assert not cluster.broker.deployment.requests, "the broker still has requests"
    pools = {(rank.worker.name, p.model.drafts_for): p.pool for p in all_pipelines() for rank in p.ranks}
    for worker in cluster.workers.values():
        listed = cluster.broker.core.registry.named(worker.name)
        if worker.is_alive and not worker.is_stuck and listed and listed.data:
            for drafts_for in ("", "toy"):
                shards = [shard for shard in worker.shards if shard.spec.model.drafts_for == drafts_for]
                _check_holds_the_cache(worker.name, shards, pools.get((worker.name, drafts_for)))


def _check_holds_the_cache(name, shards, pool):
    held = {
        handle: (length, shard.snapshot_lengths(handle))
        for shard in shards
        for handle, length in shard.lengths().items()
    }
    cached = pool.cache._entries if pool else {}
    wanted = {handle: (len(tokens), pool.snapshots.lengths(handle)) for handle, tokens in cached.items()}
    assert held == wanted, f"{name} holds {held} in place of {wanted}"


class Judge:
    """Keeps its own record of what was broken when, by which to tell if a request had to fail."""

    def __init__(self, cluster, faults):
        self._cluster = cluster
        self._faults = faults
        self._samples = []  # of (time, how many workers are fit, the names of the clients that have no broker)
        self._sample()

    def check(self):
        """Return the errors that requests failed with."""
        cluster, errors = self._cluster, []
        for generation in cluster.generations:
            if isinstance(generation.error, ContextLengthError):
                assert generation.expected is None, f"{generation.id} fits, but was refused"
            elif generation.error:
                assert self._had_to_fail(generation), f"{generation.id} had no need to fail: {generation.error!r}"
                errors.append(generation.error)
            elif generation.finished and generation.finished.reason != "cancelled":
                check_answer(generation)
            else:
                assert generation.id in self._faults.cancelled or not generation.client.is_alive
                text = generation.reply().text
                assert not text or generation.expected.text.startswith(text), f"{generation.id} has the text {text!r}"
        failovers = sum(broker.core.totals.failovers for broker in cluster.brokers)
        assert failovers <= self._faults.injuries, f"{failovers} failovers for {self._faults.injuries} faults"
        return errors

    def _had_to_fail(self, generation):
        cluster, error, end = self._cluster, generation.error, generation.ended_at
        during = [sample for sample in self._samples if generation.asked_at <= sample[0] <= end]
        if isinstance(error, BrokerError) and "twice in a row" in str(error):
            return [broker.died_at <= end for broker in generation.brokers_met] == [True, True]
        if isinstance(error, BrokerError):
            # The timeout is the connection's, so an outage counts from before this request was made.
            since = min(generation.asked_at, end - cluster.setup.reconnect_timeout)
            away = [t for t, _, cut_off in self._samples if since <= t <= end and generation.client.name in cut_off]
            return _seconds_suffered(away, end) >= cluster.setup.reconnect_timeout - _LAST_HEARD_SECONDS
        if isinstance(error, WorkerError) and "in a row" in str(error):
            records = (broker.watch.interruptions.get(generation.id, ()) for broker in cluster.brokers)
            return any(first == second for positions in records for first, second in pairwise(positions))
        if isinstance(error, WorkerError) and "Loading" in str(error):
            if any(broker.watch.first_ready > end >= broker.booted for broker in cluster.brokers):
                return True  # for all that broker knew, the model could not be loaded at all
        elif not isinstance(error, CapacityError):
            return False
        wanted = max(cluster.setup.needed, cluster.settings.min_workers if "waiting for workers" in str(error) else 0)
        short = [time for time, fit, _ in during if fit < wanted]
        # A shortage begins between two samples.
        return _seconds_suffered(short, end) > cluster.settings.capacity_wait - _SAMPLE_SECONDS

    def _sample(self):
        cluster = self._cluster
        fit = sum(map(self._faults.is_fit, cluster.workers.values()))
        cut_off = [
            client.name
            for client in cluster.clients
            if not cluster.broker.is_alive or cluster.network.is_cut_off(client.name)
        ]
        self._samples.append((cluster.clock.now, fit, cut_off))
        cluster.clock.after(_SAMPLE_SECONDS, self._sample)


def _seconds_suffered(times, end):
    return sum(min(later - time, _RECOVERY_SECONDS) for time, later in pairwise([*times, end]))
