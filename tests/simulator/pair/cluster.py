"""Two brokers with their workers and clients, and a record of who led when."""

from shardctl.broker.core.standby.election import Pairing
from shardctl.broker.core.standby.model_list import ModelList
from tests.simulator.broker_node import toy_options
from tests.simulator.cluster import Cluster
from tests.simulator.pair.nodes import (
    FIRST,
    SECOND,
    PairedBrokerNode,
    PairedClientNode,
    PairedWorkerNode,
    PairNetwork,
)


class History:
    """What the brokers have done while active. It checks that no term has two owners."""

    def __init__(self, clock):
        self.terms = {}  # by term: its broker's address, and when it began
        self.loads = {}  # by model: the term in which it was first listed, and when
        self._clock = clock

    def record(self, broker):
        served, pairing = broker.stored
        if not broker.election.is_active:
            return
        assert pairing.owns_term or not pairing.term, f"{broker.name} is active in another's term"
        owner, _ = self.terms.setdefault(pairing.term, (broker.name, self._clock.now))
        assert owner == broker.name, f"both brokers have been active in term {pairing.term}"
        for model in served.models:
            self.loads.setdefault(model.options.id, (pairing.term, self._clock.now))


class PairCluster(Cluster):
    Network, Worker, Client = PairNetwork, PairedWorkerNode, PairedClientNode

    @property
    def broker(self):
        """The active one with the highest term."""
        return max(self.pair, key=lambda broker: (broker.is_serving, broker.election.pairing.term))

    @property
    def pair(self):
        return list(self.network.brokers.values())

    @property
    def pipelines(self):
        return super().pipelines if self.broker.deployment else []

    def start_broker(self):
        self.history = History(self.clock)
        self.own_model = toy_options(self.setup)
        self._start(FIRST, (ModelList(), Pairing()))
        self._start(SECOND, (ModelList(), Pairing(partner=FIRST, standby_for=FIRST)))

    def restart(self, broker):
        self._start(broker.name, broker.stored)

    def status(self):
        return self.broker.core.core.status()

    def wait_for_standby(self):
        """And for every worker and client to have heard of it."""

        def is_ready():
            peers = [*self.workers.values(), *self.clients]
            standby = self.broker.core._describe_standby()
            return standby and standby.state == "ready" and all(len(p.choice.known.learnt) == 2 for p in peers)

        self.run_for(1)
        self.run_until(is_ready, what="the standby")

    def _start(self, address, stored):
        self.brokers.append(PairedBrokerNode(self, f"boot{len(self.brokers)}", stored, address))
