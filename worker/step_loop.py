"""The thread that owns the engine and the data socket, so that a step needs no hand-over between threads."""

import time
from collections.abc import Callable

import zmq

from shardctl.shared.errors import ProtocolError
from shardctl.shared.net.transport import Dialer, Socket, Wakeup, receive, send
from shardctl.shared.protocol.codec import decode_for_worker
from shardctl.shared.protocol.messages import Assign, Attach, Step
from shardctl.shared.protocol.progress import OnProgress
from shardctl.worker.core.shard import Shard
from shardctl.worker.core.slots import ShardSlot, ShardSlots

_LONGEST_TURN_SECONDS = 1.0


class StepLoop:
    """`on_change` is called when the broker should hear of the slots without waiting for a heartbeat."""

    def __init__(
        self,
        dialer: Dialer,
        load: Callable[[ShardSlot, OnProgress], Shard],
        on_change: Callable[[], None],
    ) -> None:
        self.slots = ShardSlots(load, time.perf_counter)
        self._dialer = dialer
        self._on_change = on_change
        self._wanted = self._applied = Assign("", {})
        self._wakeup = Wakeup()
        self._poller = zmq.Poller()
        self._poller.register(self._wakeup.fileno(), zmq.POLLIN)
        self._link = ""
        self._loading_since = 0.0
        self._data: Socket | None = None

    def want(self, assignment: Assign) -> None:
        """For the control thread."""
        if assignment != self._wanted:
            self._wanted = assignment
            self._wakeup.set()

    @property
    def wanted(self) -> Assign:
        return self._wanted

    def run(self) -> None:
        while True:
            self._apply()
            if self.slots.load_next(self.while_loading):
                self._on_change()
                continue
            while self._applied is self._wanted:
                if self._data in dict(self._poller.poll()):
                    self._serve_step()
                else:
                    self._wakeup.clear()

    def while_loading(self, slot: ShardSlot) -> None:
        """Keep up with the broker, and raise if this shard is no longer wanted. Others get up to half of the time."""
        self._apply()
        self.slots.check_wanted(slot)
        now, patience = time.monotonic(), 0.0
        until = now + min(now - self._loading_since, _LONGEST_TURN_SECONDS)
        while patience >= 0 and self._data is not None and self._data.poll(int(1000 * patience)):
            self._serve_step()
            patience = until - time.monotonic()
        self._loading_since = time.monotonic()

    def _apply(self) -> None:
        if self._applied is not self._wanted:
            self._applied = self._wanted
            self._attach()
            self.slots.assign(self._applied)
            self._on_change()

    def _serve_step(self) -> None:
        if self._data is None:
            return
        for header, *payloads in receive(self._data, most=1):
            try:
                step = decode_for_worker(header)
            except ProtocolError:
                continue  # the control socket reports another version; a lost step is noticed by its deadline
            if isinstance(step, Step) and payloads and (answer := self.slots.run(step, payloads[0])):
                send(self._data, *answer)

    def _attach(self) -> None:
        """Open a new data socket whenever the broker names a new link."""
        link = self._applied.link
        if link == self._link:
            return
        if self._data is not None:
            self._poller.unregister(self._data)
            self._data.close()
        self._link, self._data = link, self._dialer.open(zmq.DEALER)
        self._data.connect(self._dialer.address.endpoint)
        self._poller.register(self._data, zmq.POLLIN)
        send(self._data, Attach(link))
