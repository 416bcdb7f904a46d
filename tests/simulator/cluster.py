"""A broker, workers and clients on one virtual network."""

import itertools
from dataclasses import dataclass, field
from random import Random

from shardctl.broker.core.interfaces import PinnedModel
from shardctl.broker.core.settings import BrokerSettings
from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.models.support import Limits
from tests.simulator.broker_node import BrokerNode
from tests.simulator.client_node import ClientNode
from tests.simulator.clock import Clock
from tests.simulator.model import LAYERS, memory_to_share, toy_draft, toy_model
from tests.simulator.network import Network
from tests.simulator.worker_node import WorkerNode


@dataclass(frozen=True)
class Setup:
    workers: int = 2
    stages: int | None = 2
    replicas: int | None = 1
    optimize: str = "latency"
    # How many workers it takes to hold the model.
    needed: int = 1
    spare_bytes: int = 0  # that each has beyond that
    context: int = 1024
    kv_tokens: int = 4096
    # Those of the layers, in turn: "full", "sliding" or "recurrent".
    mixers: tuple = ("full",)
    kind: str = "text"  # one of the toy model's `KINDS`
    # "auto", "off", or "draft" for a model that is mostly right. It has its own mixers.
    draft: str = "auto"
    draft_mixers: tuple = ("full",)
    settings: BrokerSettings = field(default_factory=BrokerSettings)
    # Those of the workers' engines, in turn.
    limits: tuple = (Limits(),)
    reconnect_timeout: float = 60.0

    latency: float = 0.0002
    load_seconds: float = 0.2
    # A pass through all the layers takes the first, and the second for each token.
    step_seconds: float = 0.02
    token_seconds: float = 0.001
    # Chances: that PUB drops a message, that a job is slow, that the broker reads on before it acts.
    stream_loss: float = 0.0
    slow_jobs: float = 0.0
    bunching: float = 0.0
    # The checks after each event take time for each worker.
    is_watched: bool = True


class Cluster:
    Network, Worker, Client = Network, WorkerNode, ClientNode

    def __init__(self, setup, seed=0, trace=None):
        self.setup = setup
        self.settings = setup.settings
        self.model = toy_model(setup.context, setup.kv_tokens, setup.mixers, setup.kind)
        self.draft = toy_draft(self.model, setup.draft_mixers)
        self.random = Random(seed)
        self.clock = Clock(trace)
        self.network = self.Network(self.clock, self.random, setup.latency)
        self.on_broker_event = lambda: None
        self.generations = []
        self.encoded_tiles = []
        self.brokers = []
        self.clients = []
        self.workers = {}  # the latest process of each name
        self._instances = itertools.count()
        self.start_broker()
        for _ in range(setup.workers):
            self.start_worker()

    @property
    def broker(self):
        return self.brokers[-1]

    @property
    def pipelines(self):
        return self.broker.deployment.pipelines[:] if self.broker.is_alive else []

    @property
    def pipeline(self):
        return next(iter(self.pipelines), None)

    @property
    def running(self):
        return [request for pipeline in self.pipelines for request in pipeline.pool.running]

    @property
    def stages(self):
        """The workers in the pipelines, in their order."""
        return [self.workers[rank.worker.name] for pipeline in self.pipelines for rank in pipeline.ranks]

    def start_broker(self):
        remembered = PinnedModel.of(self.model) if any(broker.deployment.preparer for broker in self.brokers) else None
        self.brokers.append(BrokerNode(self, f"boot{len(self.brokers)}", remembered))

    def start_worker(self, name=None, memory_bytes=None, slowness=1.0):
        name = name or f"w{len(self.workers)}"
        memory_bytes = memory_bytes or memory_to_share(self.model, self.setup.needed) + self.setup.spare_bytes
        if self.setup.draft == "draft" and name != "w1":  # some have room for it
            memory_bytes += ShardSpec(self.draft, 0, LAYERS).memory_bytes
        worker = self.workers[name] = self.Worker(self, name, f"i{next(self._instances)}", memory_bytes, slowness)
        return worker

    def start_client(self):
        self.clients.append(self.Client(self, f"c{len(self.clients)}"))
        return self.clients[-1]

    def status(self):
        return self.broker.core.status()

    def run_for(self, seconds):
        self.clock.run(self.clock.now + seconds)

    def run_until(self, is_done, within=120.0, what="the condition"):
        assert self.clock.run(self.clock.now + within, is_done), f"waited {within:g} s for {what}"

    def finish(self, *exchanges, within=120.0):
        self.run_until(lambda: all(exchange.is_over for exchange in exchanges), within, "the answers")
