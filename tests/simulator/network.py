"""Connections to the broker, which behave as TCP does: late, but in order, or never."""

import itertools
from collections import deque

from shardctl.shared.protocol.codec import encode

_CLOSE = None
_REDIAL_SECONDS = 0.2


class Network:
    def __init__(self, clock, random, latency):
        self.clock = clock
        self.random = random
        self.broker = None  # whoever listens
        self.wires = {}  # the open ones, by peer
        self._latency = latency
        self._partitions = []
        self._peers = itertools.count()

    def delay(self):
        """Mostly about the latency, and now and then far more."""
        draw = self.random.random()
        return self._latency * (0.5 + draw if draw > 0.02 else 30)

    def dial(self, owner, on_message, on_cut):
        wire = Wire(self, b"%d" % next(self._peers), owner, on_message, on_cut)
        self.wires[wire.peer] = wire
        self.clock.after(self.delay(), wire.resume)
        return wire

    def listen(self, broker):
        self.broker = broker
        self._retry()

    def listener(self, wire):
        """The broker that would accept this connection now."""
        return None if self.is_cut_off(wire.owner.name) else self.broker

    def blocks(self, wire):
        return self.is_cut_off(wire.owner.name)

    def is_cut_off(self, name):
        return name in self._partitions

    def partition(self, name):
        self._partitions.append(name)

    def heal(self, name):
        self._partitions.remove(name)
        self._retry()

    def wires_of(self, process):
        return [wire for wire in self.wires.values() if process in (wire.owner, wire.broker)]

    def _retry(self):
        """Each connection has its own timer, so an old one may be heard from after the one that replaced it."""
        for wire in self.wires.values():
            self.clock.after(self.random.uniform(0, _REDIAL_SECONDS), wire.resume)


class Wire:
    """`send` and `close` are for its owner, `reply` and `hang_up` for the broker."""

    def __init__(self, network, peer, owner, on_message, on_cut):
        self.peer = peer
        self.owner = owner
        self.broker = None
        self.is_dead = False  # it carries nothing more, not even the news of that
        self._network = network
        self._on_message = on_message
        self._on_cut = on_cut
        self._is_closed = False
        self._up = _Lane(self, network, self._reach_broker)
        self._down = _Lane(self, network, lambda frames: owner.do(self._reach_owner, frames))

    @property
    def is_up(self):
        return self.broker is not None

    @property
    def is_blocked(self):
        return self.broker is None or self._network.blocks(self)

    def send(self, message, payload=None):
        self._network.clock.note(self.owner.name, "sends", message)
        self.send_frames(encode(message), payload)

    def send_frames(self, header, payload=None):
        self._up.put((header, payload))

    def reply(self, message, payload=None):
        self._network.clock.note("broker", "tells", self.owner.name, message)
        self._down.put((encode(message), payload))

    def close(self):
        self._is_closed = True
        self._up.put(_CLOSE)
        if not self.is_up or self.is_dead:
            self._network.wires.pop(self.peer, None)

    def hang_up(self):
        self._down.put(_CLOSE)

    def reset(self):
        """Both ends hear of it, and what was on its way is lost."""
        if self.is_up:
            self._up.drop()
            self._down.drop()
            self._up.put(_CLOSE)
            self._down.put(_CLOSE)

    def resume(self):
        if not self.is_up and not self._is_closed:
            self.broker = self._network.listener(self)
        self._up.flush()
        self._down.flush()

    def _reach_broker(self, frames):
        if frames is _CLOSE:
            self._network.wires.pop(self.peer, None)
            self.broker.do(self.broker.on_cut, self)
        else:
            self.broker.do(self.broker.on_message, self, *frames)

    def _reach_owner(self, frames):
        if self._is_closed:
            return
        if frames is _CLOSE:
            self.close()
            self._on_cut()
        else:
            self._on_message(*frames)


class _Lane:
    """One direction of a wire."""

    def __init__(self, wire, network, deliver):
        self._wire = wire
        self._network = network
        self._deliver = deliver
        self._queue = deque()  # of (when it is due, frames)
        self._last_due = 0.0
        self._has_ended = False

    def put(self, frames):
        if self._has_ended or self._wire.is_dead:
            return
        clock = self._network.clock
        self._has_ended = frames is _CLOSE
        self._last_due = max(self._last_due, clock.now + self._network.delay())
        self._queue.append((self._last_due, frames))
        clock.at(self._last_due, self.flush)

    def drop(self):
        self._queue = deque(item for item in self._queue if item[1] is _CLOSE)

    def flush(self):
        wire, now = self._wire, self._network.clock.now
        while self._queue and self._queue[0][0] <= now and not wire.is_dead and not wire.is_blocked:
            self._deliver(self._queue.popleft()[1])
