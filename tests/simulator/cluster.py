"""A broker, workers and clients on one virtual network."""

import itertools
from dataclasses import dataclass, field
from random import Random

from shardctl.broker.core.settings import Settings
from tests.simulator.broker_node import BrokerNode
from tests.simulator.client_node import ClientNode
from tests.simulator.clock import Clock
from tests.simulator.model import memory_to_share, toy_model
from tests.simulator.network import Network
from tests.simulator.worker_node import WorkerNode


@dataclass(frozen=True)
class Setup:
    workers: int = 2
    stages: int | None = 2
    # How many workers it takes to hold the model.
    needed: int = 1
    context: int = 1024
    kv_tokens: int = 4096
    settings: Settings = field(default_factory=Settings)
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


class Cluster:
    def __init__(self, setup, seed=0, trace=None):
        self.setup = setup
        self.settings = setup.settings
        self.model = toy_model(setup.context, setup.kv_tokens)
        self.random = Random(seed)
        self.clock = Clock(trace)
        self.network = Network(self.clock, self.random, setup.latency)
        self.on_broker_event = lambda: None
        self.transcripts = []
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
    def pipeline(self):
        return self.broker.deployment.pipeline if self.broker.is_alive else None

    @property
    def stages(self):
        """The workers in the pipeline, in its order."""
        return [self.workers[stage.worker.name] for stage in self.pipeline.stages] if self.pipeline else []

    def start_broker(self):
        remembered = self.model if any(broker.deployment.reader for broker in self.brokers) else None
        self.brokers.append(BrokerNode(self, f"boot{len(self.brokers)}", remembered))

    def start_worker(self, name=None):
        name = name or f"w{len(self.workers)}"
        memory_bytes = memory_to_share(self.model, self.setup.needed)
        worker = self.workers[name] = WorkerNode(self, name, f"i{next(self._instances)}", memory_bytes)
        return worker

    def start_client(self):
        self.clients.append(ClientNode(self, f"c{len(self.clients)}"))
        return self.clients[-1]

    def status(self):
        return self.broker.core.status()

    def run_for(self, seconds):
        self.clock.run(self.clock.now + seconds)

    def run_until(self, is_done, within=120.0, what="the condition"):
        assert self.clock.run(self.clock.now + within, is_done), f"waited {within:g} s for {what}"

    def finish(self, *exchanges, within=120.0):
        self.run_until(lambda: all(exchange.is_over for exchange in exchanges), within, "the answers")
