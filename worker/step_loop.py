"""The thread that owns the engine and the data socket, so that a step needs no hand-over between threads."""

import time
from collections import deque
from collections.abc import Callable

import zmq

from shardctl.shared.errors import ProtocolError
from shardctl.shared.net.transport import Dialer, Socket, Wakeup, receive, send
from shardctl.shared.protocol.codec import Frame, decode_for_worker
from shardctl.shared.protocol.messages import Assign, Attach, StageTask, Step, StepFailed
from shardctl.shared.protocol.progress import OnProgress
from shardctl.worker.core.shard import LoadedShard
from shardctl.worker.core.slots import ShardSlot, ShardSlots

_LONGEST_TURN_SECONDS = 1.0


class StepLoop:
    """The compute thread's loop: it applies the broker's assignments, loads shards, answers steps, and trains."""

    def __init__(
        self,
        dialer: Dialer,
        load: Callable[[ShardSlot, OnProgress], LoadedShard],
        on_change: Callable[[], None],
        check_device: Callable[[], None],
    ) -> None:
        self.slots = ShardSlots(load, time.perf_counter)
        self._dialer = dialer
        self._on_change = on_change  # tells the broker of the slots, without waiting for a heartbeat
        self._check_device = check_device  # raises if it is lost, which ends the loop
        self._assignment = Assign("", {})  # the latest, which the control thread sets
        self._applied = self._assignment
        self._wakeup = Wakeup()
        self._poller = zmq.Poller()
        self._poller.register(self._wakeup.fileno(), zmq.POLLIN)
        self._link = ""  # the name under which the data socket is attached
        self._data: Socket | None = None
        self._tasks: deque[tuple[StageTask, Frame]] = deque()  # of training; steps go ahead of them
        self._turn_ended_at = 0.0  # when a load or a task last got the thread back

    def assign(self, assignment: Assign) -> None:
        """Called by the control thread."""
        if assignment != self._assignment:
            self._assignment = assignment
            self._wakeup.set()

    @property
    def assignment(self) -> Assign:
        return self._assignment

    def run(self) -> None:
        while True:
            self._apply_assignment()
            if self.slots.load_next(self._while_loading):
                self._check_device()
                self._on_change()
                continue
            if self._tasks:
                self._run_task(*self._tasks.popleft())
                continue
            while self._applied is self._assignment and not self._tasks:
                if self._data in dict(self._poller.poll()):
                    self._serve_step()
                else:
                    self._wakeup.clear()

    def _while_loading(self, slot: ShardSlot) -> None:
        """Raise if this shard is no longer wanted."""
        self._apply_assignment()
        self.slots.check_wanted(slot)
        self._give_steps_a_turn()

    def _run_task(self, task: StageTask, payload: Frame) -> None:
        self._turn_ended_at = time.monotonic()
        reply = self.slots.run_task(task, payload, self._while_training)
        if reply and self._data is not None:
            send(self._data, reply.message, reply.payload)

    def _while_training(self) -> None:
        self._apply_assignment()
        self._give_steps_a_turn()

    def _give_steps_a_turn(self) -> None:
        """Give them as much time as the loading or the training has just had, if there are any."""
        now = time.monotonic()
        turn_ends = now + min(now - self._turn_ended_at, _LONGEST_TURN_SECONDS)
        timeout = 0.0  # the first step is not waited for
        while timeout >= 0 and self._data is not None and self._data.poll(int(1000 * timeout)):
            if self._serve_step() or timeout:
                timeout = turn_ends - time.monotonic()
        self._turn_ended_at = time.monotonic()

    def _apply_assignment(self) -> None:
        if self._applied is not self._assignment:
            self._applied = self._assignment
            self._attach()
            self.slots.assign(self._applied)
            self._on_change()

    def _serve_step(self) -> bool:
        """Take one message, and return whether it was a step. A task of training has to wait."""
        if self._data is None:
            return False
        for header, *payloads in receive(self._data, most=1):
            try:
                step = decode_for_worker(header)
            except ProtocolError:
                continue  # the control socket reports another version; a lost step is noticed by its deadline
            if isinstance(step, StageTask) and payloads:
                self._tasks.append((step, payloads[0]))
            elif isinstance(step, Step) and payloads:
                if reply := self.slots.run(step, payloads[0]):
                    if isinstance(reply.message, StepFailed):
                        self._check_device()
                    send(self._data, reply.message, reply.payload)
                return True
        return False

    def _attach(self) -> None:
        """Open a new data socket whenever the broker names a new link."""
        link = self._applied.link
        if link == self._link:
            return
        if self._data is not None:
            self._poller.unregister(self._data)
            self._data.close()
        self._link = link
        self._data = self._dialer.open(zmq.DEALER)
        self._data.connect(self._dialer.address.endpoint)
        self._poller.register(self._data, zmq.POLLIN)
        send(self._data, Attach(link))
