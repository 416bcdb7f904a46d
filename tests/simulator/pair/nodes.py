"""What broker/partner_link.py, worker/server.py and client/connection.py do to find and follow the active broker."""

import itertools
from functools import partial

from shardctl.broker.core.broker import Broker
from shardctl.broker.core.standby.paired_broker import PairedBroker
from shardctl.shared.net.address import Address
from shardctl.shared.net.broker_choice import BrokerChoice, KnownBrokers
from shardctl.shared.net.heartbeat import HEARTBEAT_SECONDS, HeartbeatTimer
from shardctl.shared.protocol.codec import decode_for_client, decode_for_partner, decode_for_worker
from shardctl.shared.protocol.messages import Leadership, Ping, Pong, Welcome
from tests.simulator.broker_node import TICK_SECONDS, BrokerNode, ToyResolver
from tests.simulator.client_node import ClientNode
from tests.simulator.invariants import BrokerWatch
from tests.simulator.network import Network
from tests.simulator.worker_node import WorkerNode

FIRST, SECOND = "10.0.0.1:7700", "10.0.0.2:7700"
_SEARCH_POLL_SECONDS = 0.101


class PairNetwork(Network):
    """A connection goes to the `target` that its owner had when it dialled. A process is named by its address."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.brokers = {}  # the latest process at each address
        self.cuts = []  # each is two sets of names that cannot reach each other

    def dial(self, owner, on_message, on_cut):
        wire = super().dial(owner, on_message, on_cut)
        wire.target = owner.target
        return wire

    def listen(self, broker):
        self.brokers[broker.name] = broker
        self._retry()

    def listener(self, wire):
        broker = self.brokers.get(wire.target)
        return broker if broker and broker.is_alive and not broker.is_frozen and not self.blocks(wire) else None

    def refuses(self, wire):
        """Only a machine that runs can say that its port is closed."""
        broker = self.brokers.get(wire.target)
        return not (self.blocks(wire) or (broker and (broker.is_alive or broker.has_lost_power)))

    def blocks(self, wire):
        ends = {wire.owner.name, wire.target}
        return any(ends & one and ends & other for one, other in self.cuts)

    def mend(self, cut):
        self.cuts.remove(cut)
        self._retry()


class PairedBrokerNode(BrokerNode):
    """Its `core` is a `PairedBroker`, and `stored` is its state file: a `ModelList` and a `Pairing`."""

    def _boot(self, boot_id, remembered):
        cluster = self._cluster
        served, pairing = self.stored = remembered
        own_model = cluster.own_model if self.name == FIRST and not served.models else served.own_model
        core_ids = (f"{boot_id}c{number}" for number in itertools.count())
        self.core = PairedBroker(
            boot_id=boot_id,
            pairing=pairing,
            resolver=ToyResolver(cluster.model),
            new_core=lambda resolver: Broker(
                boot_id=next(core_ids), secret=b"secret", resolver=resolver, settings=cluster.settings
            ),
            own_address=lambda _: self.name,
        )
        self.core.start(served, served.to_open or [(own_model, None)] * bool(own_model), own_model)
        self.election = self.core.election
        self.has_lost_power = False
        self.deployment = None
        self._link = None
        self._awake_seconds, self._read_at = 0.0, self.clock.now
        cluster.network.listen(self)
        self.every(TICK_SECONDS, partial(self._handle, self._tick))

    @property
    def target(self):
        return self.election.pairing.partner

    @property
    def is_serving(self):
        return self.is_alive and self.election.is_active

    def kill(self, silently=False):
        self.is_alive, self.has_lost_power = False, silently
        for wire in self._cluster.network.wires_of(self):
            wire.is_dead |= silently
            if wire.owner is self:
                wire.close()
            else:
                wire.hang_up()

    def thaw(self):
        super().thaw()
        self._cluster.network._retry()

    def _read_clock(self):
        """As an `AwakeClock` does."""
        self._awake_seconds += min(self.clock.now - self._read_at, 1.0)
        self._read_at = self.clock.now
        return self._awake_seconds

    def _is_watched(self):
        deployment = self.core.core.models.get("toy")
        if deployment is not self.deployment:
            self.deployment = deployment
            self.watch = BrokerWatch(self.core.core, deployment, self._cluster.settings)
        return deployment is not None

    def _perform(self):
        self.stored = self.core.served, self.election.pairing
        self._cluster.history.record(self)
        super()._perform()

    def _tick(self):
        now, link = self._awake_seconds, self._link
        if link and self._timer.is_lost(now):
            link.close()
            self._link = None
        elif link and link.is_up and (report := self.core.take_report()):
            link.send(report)
        elif link and not link.is_up and self._cluster.network.refuses(link):
            self.election.find_port_closed(now)
        elif not link and self.target:
            self._link = self._cluster.network.dial(self, self._on_answer, self._on_link_cut)
            self._timer = HeartbeatTimer(now)
        self.core.tick()

    def _on_answer(self, header, _):
        self._handle(self.core.receive_answer, decode_for_partner(header))
        self._timer.heard(self._awake_seconds)

    def _on_link_cut(self):
        self._link = None
        self.election.lose_partner()


class _Searching:
    """It is given the address of either broker, and must learn the other's."""

    def __init__(self, cluster, *arguments):
        given = Address.parse(cluster.random.choice([FIRST, FIRST, SECOND]))
        self.choice = BrokerChoice(KnownBrokers(given), has_key=True)
        super().__init__(cluster, *arguments)
        self.every(_SEARCH_POLL_SECONDS, self._search)

    @property
    def target(self):
        return str(self.choice.address)

    def _leaves(self, wire):
        return self.choice.leaves(self.clock.now, wire.is_up, self._cluster.network.refuses(wire))


class PairedWorkerNode(_Searching, WorkerNode):
    def _connect(self):
        self.choice.begin(self.clock.now)
        self._has_pinged = self._is_admitted = False
        super()._connect()

    def _search(self):
        is_silent = self._pulse.is_lost(self.clock.now)
        if is_silent:
            self.choice.miss()
        if is_silent or self._leaves(self.control):
            self.control.close()
            self._connect()
        elif self.control.is_up and not self._has_pinged:
            self._has_pinged = True
            self.control.send(Ping(search=self.choice.search))

    def _poll(self, interval=HEARTBEAT_SECONDS):
        if self._is_admitted and self._pulse.beat(self.clock.now, interval):
            self.control.send(self.heartbeat())

    def _obey(self, header, payload):
        message = decode_for_worker(header)
        self._pulse.heard(self.clock.now)
        if isinstance(message, Leadership):
            self.choice.hear(message)
        elif isinstance(message, Pong):
            self._is_admitted = self.choice.may_stay
            self._poll(0)
        else:
            super()._obey(header, payload)


class PairedClientNode(_Searching, ClientNode):
    def _connect(self):
        self.choice.begin(self.clock.now)
        super()._connect()
        self.session.start_connection(self._topic, self.clock.now, self.target, self.choice.search)
        for generation in self._cluster.generations:  # takeovers do not count as the deaths of a request's brokers
            generation.brokers_met.clear()

    def _search(self):
        if self.line and self._leaves(self.line):
            self._hang_up()

    def _read(self, header, payload):
        message = decode_for_client(header)
        if isinstance(message, Leadership):
            self.choice.hear(message)
        if self.choice.may_stay or not isinstance(message, Welcome):
            super()._read(header, payload)

    def _turn(self):
        if self.line and self.session.is_broker_silent(self.clock.now):
            self.choice.miss()
        super()._turn()
