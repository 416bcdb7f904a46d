"""One seed with two brokers: requests and loads go on while brokers are lost and cut off, and then the verdict."""

from collections import Counter
from dataclasses import replace
from random import Random

from shardctl.client.core.requests import ControlRequest
from shardctl.shared.errors import ContextLengthError
from shardctl.shared.protocol.messages import Load
from shardctl.shared.protocol.options import ServeOptions
from tests.simulator.directed import generate
from tests.simulator.engine import MisuseError
from tests.simulator.model import smallest_state_budget
from tests.simulator.pair.cluster import PairCluster
from tests.simulator.run import SeedError, logging_to
from tests.simulator.scenario import random_setup, random_workload
from tests.simulator.verdict import check_answer

KINDS = ("kill", "power cut", "freeze", "cut between the brokers", "cut off", "split")
# Longer than all of a run's outages together, so that no request has an excuse to fail.
_PATIENCE_SECONDS = 120.0
_SETTLING_SECONDS = 12.0


@smallest_state_budget()
def run_pair_seed(seed, trace=None):
    """Return counts of what happened, or raise SeedError."""
    random = Random(seed)
    setup = random_setup(random)
    settings = replace(setup.settings, capacity_wait=_PATIENCE_SECONDS)
    setup = replace(setup, settings=settings, reconnect_timeout=_PATIENCE_SECONDS, step_seconds=0.02)
    cluster = PairCluster(setup, random.getrandbits(64), trace)
    try:
        with logging_to(cluster.clock):
            return _Run(cluster, random).play()
    except (Exception, MisuseError) as error:
        raise SeedError(f"seed {seed} --pair: {type(error).__name__}: {error}") from error


class _Run:
    def __init__(self, cluster, random):
        self._cluster = cluster
        self._random = random
        self._counts = Counter()
        self._unhealed = 0
        self._loads = []

    def play(self):
        cluster, random = self._cluster, self._random
        cluster.finish(*(cluster.start_client().status() for _ in range(3)))
        cluster.run_until(lambda: cluster.pipeline and cluster.pipeline.is_ready, what="the model")
        cluster.wait_for_standby()
        for _ in range(random.randint(1, 4)):
            self._ask()
            cluster.run_for(random.uniform(0, 0.4))
            self._strike()
            cluster.run_for(random.choice([0.5, 8, 14]) * random.random())
            self._load()
        cluster.run_until(lambda: not self._unhealed)
        if random.random() < 0.3:
            cluster.run_for(_SETTLING_SECONDS)
            self._ask()
            cluster.run_for(random.uniform(0, 0.4))
            cluster.clock.note("FAULT", "lost for good", cluster.broker.name)
            cluster.broker.kill(silently=random.random() < 0.5)
            self._counts["lost for good"] += 1
        cluster.finish(*cluster.generations, *self._loads)
        cluster.run_for(_SETTLING_SECONDS)
        cluster.finish(*(generate(client, 3) for client in cluster.clients), within=10)
        self._check_requests()
        self._check_brokers()
        return self._counts

    def _ask(self):
        cluster = self._cluster
        for ask in random_workload(self._random, cluster.setup.context)[:4]:
            cluster.clients[ask.client].ask(ask.prompt, **ask.options)

    def _load(self):
        """Each client loads a model of its own, so in a split the two lists come to differ."""
        for client in self._cluster.clients:
            name = f"m{len(self._loads)}"
            self._loads.append(client._begin(ControlRequest(Load(name, ServeOptions(name, on_demand=True)))))

    def _strike(self):
        cluster, random = self._cluster, self._random
        kind = random.choice(KINDS)
        victim = random.choice([cluster.broker, cluster.broker, *cluster.pair])
        if not victim.is_alive or victim.is_frozen:
            return
        cluster.clock.note("FAULT", kind, victim.name)
        self._counts[kind] += victim.is_serving and bool(victim.deployment and victim.deployment.requests)
        if kind in ("kill", "power cut"):
            victim.kill(silently=kind == "power cut")
            self._heal(cluster.restart, victim)
        elif kind == "freeze":
            victim.freeze()
            self._heal(victim.thaw)
        else:
            self._cut(kind, victim)

    def _cut(self, kind, victim):
        cluster = self._cluster
        peers = [*cluster.workers, *(client.name for client in cluster.clients)]
        near, far = {victim.name}, {broker.name for broker in cluster.pair} - {victim.name}
        for name in peers if kind != "cut between the brokers" else ():
            (near if kind == "split" and self._random.random() < 0.5 else far).add(name)
        cluster.network.cuts.append((near, far))
        self._heal(cluster.network.mend, (near, far))

    def _heal(self, action, *arguments):
        def heal():
            self._cluster.clock.note("HEAL", action.__name__)
            self._unhealed -= 1
            action(*arguments)

        self._unhealed += 1
        self._cluster.clock.after(self._random.uniform(*self._random.choice([(0, 1), (1, 6), (6, 16), (6, 16)])), heal)

    def _check_requests(self):
        """None is lost, and each has the tokens that the toy model gives without a cluster."""
        for generation in self._cluster.generations:
            if isinstance(generation.error, ContextLengthError):
                assert generation.expected is None, f"{generation.id} fits, but was refused"
            else:
                check_answer(generation)
        for load in self._loads:
            load.reply()
        self._counts["requests"] = len(self._cluster.generations)

    def _check_brokers(self):
        """One is active, in the highest term. It has every worker, and both have the list of that term."""
        cluster = self._cluster
        history, winner = cluster.history, cluster.broker
        assert [broker for broker in cluster.pair if broker.is_serving] == [winner], "not exactly one broker is active"
        term = max(history.terms)
        assert winner.election.pairing.term == term, f"{winner.name} is active, but not in the highest term"
        assert len(cluster.status().workers) == len(cluster.workers), "a worker has not found the active broker"
        listed = {model.id for model in cluster.status().models}
        for broker in cluster.pair:
            if broker.is_alive:
                assert {served.options.id for served in broker.stored[0].models} == listed, "the lists differ"
        _, began_at = history.terms[term]
        for name, (loaded_in, loaded_at) in history.loads.items():
            if loaded_in == term or name == "toy":
                assert name in listed, f"{name} is lost"
            elif loaded_at > began_at:
                assert name not in listed, f"{name} is listed, though it was loaded in a term that had been outranked"
                self._counts["loads that lost"] += 1
        self._counts["takeovers"] = term - 1
