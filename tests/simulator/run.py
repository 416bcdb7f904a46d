"""One seed, from start to verdict."""

import logging
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from random import Random

from tests.simulator.cluster import Cluster
from tests.simulator.engine import MisuseError
from tests.simulator.faults import Faults
from tests.simulator.model import smallest_state_budget
from tests.simulator.scenario import (
    as_embedding,
    one_stream_at_a_time,
    random_setup,
    random_workload,
    with_bounded_state,
    with_draft_model,
    with_pictures,
)
from tests.simulator.verdict import Judge, check_nothing_is_left

_POLL_SECONDS = 0.1


class SeedError(Exception):
    pass


@smallest_state_budget()
def run_seed(seed, trace=None, has_bounded_state=False, has_draft_model=False, kind="text"):
    """Run a scenario without faults and then with them. Return counts of what happened, or raise SeedError."""
    random = Random(seed)
    setup = replace(random_setup(random), kind=kind)
    if has_bounded_state:
        setup = with_bounded_state(random, setup)
    if has_draft_model:
        setup = with_draft_model(random, setup)
    if has_draft_model and random.random() < 0.5:
        asks = one_stream_at_a_time(random, setup.context)
    else:
        asks = random_workload(random, setup.context, has_bounded_state)
    if "tower" in kind:
        asks = [with_pictures(random, ask) for ask in asks]
    if "embedding" in kind:
        asks = list(map(as_embedding, asks))
    try:
        calm, _ = _run(setup, asks, random, 0, trace)
        disturbed, counts = _run(setup, asks, random, random.randint(1, 4), trace)
        for index in calm.keys() & disturbed.keys():
            assert disturbed[index] == calm[index], f"the faults changed the answer to {asks[index]}"
    except (Exception, MisuseError) as error:
        flags = " --bounded-state" * has_bounded_state + " --draft-model" * has_draft_model
        if kind != "text":
            flags += f" --kind {kind!r}"
        raise SeedError(f"seed {seed}{flags}: {type(error).__name__}: {error}") from error
    return counts


def _run(setup, asks, random, fault_count, trace):
    if trace is not None:
        trace[:] = [str(setup), *map(str, asks)]
    cluster = Cluster(setup, random.getrandbits(64), trace)
    faults = Faults(cluster, random, fault_count)
    judge, users = Judge(cluster, faults), Users(cluster, asks)
    with logging_to(cluster.clock):
        cluster.run_until(lambda: users.are_done, within=600, what="every request to end")
        faults.stop()
        cluster.run_until(lambda: not faults.unhealed)
        check_nothing_is_left(cluster)
    errors = judge.check()

    answers = {
        index: replace(generation.reply(), usage=None)  # a cache hit may come or go
        for index, generation in users.generations.items()
        if generation.finished and generation.finished.reason != "cancelled"
    }
    counts = faults.hits + Counter(("failed", error.code) for error in errors)
    counts["requests"] = len(cluster.generations)
    counts["cache hits"] = sum(bool(g.finished and g.finished.cached_tokens) for g in cluster.generations)
    counts["encoded tiles"] = len(cluster.encoded_tiles)
    counts["preemptions"] = sum(broker.core.totals.preemptions for broker in cluster.brokers)
    counts["failovers"] = sum(broker.core.totals.failovers for broker in cluster.brokers)
    totals = [broker.core.totals for broker in cluster.brokers]
    counts["right drafts"] = sum(each.accepted_tokens for each in totals)
    counts["wrong drafts"] = sum(each.drafted_tokens - each.accepted_tokens for each in totals)
    counts["stale steps"] = sum(len(broker.watch.stale_steps) for broker in cluster.brokers)
    return answers, counts


class Users:
    """Makes each ask when its time has come."""

    def __init__(self, cluster, asks):
        self.generations = {}  # by index into `asks`
        self.are_done = False
        self._clock = cluster.clock
        self._asks = asks
        self._clients = [cluster.start_client() for _ in range(1 + max(ask.client for ask in asks))]
        self._open = list(range(len(asks)))
        self._poll()

    def _poll(self):
        self._open = [index for index in self._open if not self._is_settled(index)]
        self.are_done = not self._open
        if self._open:
            self._clock.after(_POLL_SECONDS, self._poll)

    def _is_settled(self, index):
        ask = self._asks[index]
        client = self._clients[ask.client]
        if index not in self.generations and client.is_alive and not client.is_frozen:
            first = self.generations.get(ask.follows)
            since = 0.0 if ask.follows is None else first and first.ended_at
            if since is not None and self._clock.now >= since + ask.after:
                self.generations[index] = client.ask(ask.prompt, **ask.options)
        return not client.is_alive or (index in self.generations and self.generations[index].is_over)


@contextmanager
def logging_to(clock):
    """The cores' logs go into the trace, or else nowhere."""
    logger, handler = logging.getLogger("shardctl"), logging.Handler()
    handler.emit = lambda record: clock.note("LOG", record.getMessage())
    level, propagate = logger.level, logger.propagate
    logger.setLevel(logging.CRITICAL if clock.trace is None else logging.INFO)
    logger.addHandler(handler)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
