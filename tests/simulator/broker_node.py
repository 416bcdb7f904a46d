"""What broker/server.py does around the core."""

import dataclasses
import math
from functools import partial

from msgspec.structs import replace

from shardctl.broker.core.broker import Broker
from shardctl.broker.text.prompts import PromptReader
from shardctl.shared.errors import ModelError, ShardctlError
from shardctl.shared.models.blocks import Mlp
from shardctl.shared.models.spec import Source
from shardctl.shared.protocol.codec import decode_body, encode_body
from shardctl.shared.protocol.options import ServeOptions
from tests.models import with_layers
from tests.simulator.clock import Process
from tests.simulator.invariants import BrokerWatch
from tests.simulator.model import LAYERS, Vocabulary, seed_for
from tests.simulator.pictures import Picture, rope_positions

TICK_SECONDS = 0.25  # longer than the real one, since ticks would be most of a run's cost
SUBSCRIBE = b"subscribe"


class ToyResolver:
    def __init__(self, model, draft=None):
        self._model = model
        self._draft = draft

    def describe_draft(self, options, target, is_trusted=False):
        return self._draft

    def describe(self, options, pinned=None):
        """Models give the same answers whatever their name, but some names make them differ otherwise."""
        if options.name == "absent":
            raise ModelError("There is no such model.")
        model = self._model
        if options.name in ("toy", "alias of toy"):
            return model
        layer = model.architecture.layers[0]
        width = int(layer.feed_forward.width * {"small": 1 / 8, "huge": 8}.get(options.name, 1))
        model = with_layers(model, [replace(layer, feed_forward=Mlp(width))] * LAYERS)
        return replace(model, source=Source(options.name, "v1"))

    def open_tokenizer(self, model):
        return PinnedReader(model, Vocabulary())


class PinnedReader(PromptReader):
    def prepare(self, body, options):
        """It reads toy pictures itself, and lets a text to embed be as long as a prompt that is only scored."""
        if options.seed is None:
            options = replace(options, seed=seed_for(body))
        sent = decode_body(body)
        model = self._model
        reader = PromptReader(replace(model, architecture=replace(model.architecture, pooling=None)), self._vocabulary)
        if options.embed:
            options = replace(options, embed=False, echo=True, max_tokens=0)
        prepared = reader.prepare(encode_body(replace(sent, pictures=())), options)
        pictures = [Picture(*file) for file in sent.pictures]
        moves_rope = pictures and not model.tower.is_bidirectional
        return dataclasses.replace(
            prepared,
            model=model,
            tiles=tuple(picture.tile for picture in pictures),
            rope_positions=rope_positions(len(prepared.prompt), pictures).tobytes() if moves_rope else b"",
        )


def toy_options(setup):
    return ServeOptions("toy", stages=setup.stages, replicas=setup.replicas, optimize=setup.optimize, draft=setup.draft)


class BrokerNode(Process):
    def __init__(self, cluster, boot_id, remembered, name="broker"):
        super().__init__(cluster.clock, name)
        self._cluster = cluster
        self._random = cluster.random
        self.booted = self.clock.now
        self.died_at = math.inf
        self._peers = {}
        self._subscribers = {}
        self._is_due = False
        self._boot(boot_id, remembered)

    def _boot(self, boot_id, remembered):
        cluster = self._cluster
        resolver = ToyResolver(cluster.model, cluster.draft)
        self.core = Broker(boot_id=boot_id, secret=b"secret", resolver=resolver, settings=cluster.settings)
        self.core.models.load(toy_options(cluster.setup), remembered)
        self.deployment = self.core.models.find("toy")
        self.watch = BrokerWatch(self.core, self.deployment, cluster.settings)
        cluster.network.listen(self)
        self.every(TICK_SECONDS, partial(self._handle, self.core.tick))

    def extra_job_seconds(self, job):
        """For tests to replace."""
        return 0.0

    def kill(self, silently=False):
        """A machine that loses its power closes no connection."""
        self.is_alive, self._cluster.network.broker = False, None
        self.died_at = self.clock.now
        for wire in self._cluster.network.wires_of(self):
            wire.is_dead |= silently
            wire.hang_up()

    def on_message(self, wire, header, payload):
        if header == SUBSCRIBE:
            self._subscribers[payload] = wire
        else:
            self._peers[wire.peer] = wire
            self._handle(self.core.receive, wire.peer, "cluster", header, [] if payload is None else [payload])

    def on_cut(self, wire):
        if self._peers.pop(wire.peer, None):
            self._handle(self.core.disconnected, wire.peer)

    def _read_clock(self):
        return self.clock.now - self.booted

    def _is_watched(self):
        return self._cluster.setup.is_watched

    def _handle(self, event, *arguments):
        self.core.set_time(self._read_clock())
        event(*arguments)
        if self._is_watched():
            self.watch.check_requests()
            self.watch.check_states()
        if self._is_due:
            return
        if self._random.random() < self._cluster.setup.bunching:  # the real loop reads all that waits, then acts
            self._is_due = True
            self.after(self._cluster.network.delay(), self._perform)
        else:
            self._perform()

    def _perform(self):
        self._is_due = False
        outbox = self.core.settle()
        if self._is_watched():
            self.watch.check_settled(outbox, self.clock.now)
            self.watch.check_states()
        for peer, message, payload in outbox.sends:
            if peer in self._peers:
                self._peers[peer].reply(message, payload)
            else:
                self.core.disconnected(peer)
        for topic, message in outbox.publications:
            if topic in self._subscribers and self._random.random() >= self._cluster.setup.stream_loss:
                self._subscribers[topic].reply(message)
            else:
                self.clock.note("broker", "PUB drops", message)
        for job in outbox.jobs:
            is_slow = self._random.random() < self._cluster.setup.slow_jobs
            seconds = self._random.uniform(0, 1.5 if is_slow else 0.005) + self.extra_job_seconds(job)
            self.after(seconds, self._handle, _finish, job)
        self._cluster.on_broker_event()


def _finish(job):
    try:
        result = job.work()
    except ShardctlError as error:
        job.failed(error)
    else:
        job.done(result)
