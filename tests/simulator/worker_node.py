"""What worker/server.py and worker/step_loop.py do around the core."""

import math
from collections import deque
from functools import partial

from msgspec.structs import replace

from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.models.support import Support
from shardctl.shared.net.heartbeat import HEARTBEAT_SECONDS, HeartbeatTimer
from shardctl.shared.protocol.codec import decode_for_worker
from shardctl.shared.protocol.messages import Assign, Attach, Capabilities, Dismissed, Heartbeat, StageTask, StepDone
from shardctl.shared.protocol.progress import Progress
from shardctl.shared.protocol.speeds import Speeds
from shardctl.shared.protocol.training import Backward, Forward
from shardctl.worker.core.shard import LoadedShard
from shardctl.worker.core.slots import ShardSlots
from tests.simulator.clock import Process
from tests.simulator.engine import MisuseError, ToyShard
from tests.simulator.model import LAYERS
from tests.simulator.pictures import ToyTower
from tests.simulator.training import ToyTrainer

_POLL_SECONDS = 0.501
_HANDOVER_SECONDS = 8.0
_LOAD_SLICES = 3


class WorkerNode(Process):
    def __init__(self, cluster, name, instance, memory_bytes, slowness):
        super().__init__(cluster.clock, name)
        read, setup = ShardSpec(cluster.model, 0, LAYERS).streamed_bytes, cluster.setup
        pace = slowness * (setup.step_seconds + setup.token_seconds)
        speeds = Speeds(read / pace, read / 4 / (slowness * setup.token_seconds), 2 * setup.latency)
        limits = setup.limits[len(cluster.workers) % len(setup.limits)]
        support = Support(
            frozenset({"attention", "gated_delta", "mlp", "picture_rows", "pooling", "training"}),
            frozenset({"f32"}),
            limits,
        )
        self.capabilities = Capabilities(name, instance, "toy", "none", 1, support, 1, memory_bytes, speeds)
        self.slowness = slowness
        self.slots = ShardSlots(self._load, lambda: self.clock.now)
        self.load_seconds = cluster.setup.load_seconds
        self.data = None
        self.dismissal = None
        self.is_leaving = False
        # Faults are armed by setting these. Each is called as the engine begins such work.
        self.before_load = self.before_span = lambda: None
        self.extra_step_seconds = lambda: 0.0
        self.is_stuck = False
        # For tests to read.
        self.loaded = []
        self.trainers = []
        self.steps = []  # of (start, end, step)

        self._cluster = cluster
        self._network = cluster.network
        self._wanted = self._applied = Assign("", {})
        self._link = ""
        self._inbox = deque()
        self._thread = self._compute()
        self._is_idle = True
        self._connect()
        self.every(_POLL_SECONDS, self._poll)

    @property
    def shards(self):
        return [shard for shard in self.loaded if not shard.is_closed]

    def heartbeat(self):
        return Heartbeat(self.capabilities, self.slots.reports(), self.is_leaving)

    def kill(self):
        self.is_alive = False
        for wire in self._network.wires_of(self):
            wire.close()

    def terminate(self):
        """SIGTERM."""
        self.is_leaving = True
        self.after(_HANDOVER_SECONDS, self.kill)
        self.do(self._poll, 0)

    # The control thread

    def _connect(self):
        self.control = self._network.dial(self, self._obey, self._connect)
        self._pulse, self._has_joined = HeartbeatTimer(self.clock.now), False

    def _poll(self, interval=HEARTBEAT_SECONDS):
        if self.is_leaving and not self._has_joined:
            self.kill()
        elif self._pulse.is_lost(self.clock.now):
            self.control.close()
            self._connect()
        elif self.control.is_up and self._pulse.beat(self.clock.now, interval):
            self.control.send(self.heartbeat())

    def _obey(self, header, _):
        self._pulse.heard(self.clock.now)
        self._has_joined = True
        message = decode_for_worker(header)
        if isinstance(message, Dismissed):
            self.dismissal = message
            self.kill()
            return
        assert isinstance(message, Assign), f"{self.name} was sent {message}"
        if message != self._wanted:
            self._wanted = message
            self._wake()

    # The compute thread, as a generator that yields the seconds it is busy for, or None to wait.

    def _compute(self):
        while True:
            if self._applied is not self._wanted:
                self._apply()
            elif self._inbox and not self._missing():
                yield from self._run_step(*self._inbox.popleft())
            elif spec := self._missing():
                yield from self._load_slowly(spec)
                self._poll(0)
            else:
                yield None

    def _apply(self):
        if self._applied is not self._wanted:
            self._applied = self._wanted
            self._attach()
            self.slots.assign(self._applied)
            self._poll(0)

    def _wake(self):
        if self._is_idle:
            self._resume()

    def _resume(self):
        seconds = next(self._thread)
        self._is_idle = seconds is None
        if not self._is_idle and seconds < math.inf:
            self.after(seconds, self._resume)

    def _run_step(self, header, payload):
        step, start, setup = decode_for_worker(header), self.clock.now, self._cluster.setup
        layers = sum(spec.end - spec.start for epoch, spec in self._applied.shards.items() if epoch == step.epoch)
        if isinstance(step, StageTask):
            yield from self._run_task(step, payload, layers)
            return
        seconds = (setup.step_seconds + setup.token_seconds * sum(span.count for span in step.spans)) * layers / LAYERS
        if step.tile:
            seconds = 20 * setup.step_seconds
        is_draft = layers and self._applied.shards[step.epoch].model.drafts_for
        seconds *= step.rounds / (16 if is_draft else 1)
        extra = self.extra_step_seconds() if layers else 0.0
        self.is_stuck = extra > 0
        seconds *= self.slowness
        yield seconds + extra
        self.is_stuck = False
        if answer := self.slots.run(step, payload):
            self.steps.append((start, self.clock.now, step))
            done, hidden = answer  # a call takes no virtual time
            self.data.send(replace(done, seconds=seconds + extra) if isinstance(done, StepDone) else done, hidden)

    def _run_task(self, task, payload, layers):
        """A pass forward takes as long as a step, and one back twice that. A last stage does both at once."""
        passes = {Forward: 1, Backward: 2}.get(type(task.work), 0)
        if passes == 1 and layers and task.work.is_training and self._applied.shards[task.epoch].is_last:
            passes = 3
        yield passes * self._cluster.setup.step_seconds * layers / LAYERS + self.extra_step_seconds()
        if answer := self.slots.run_task(task, payload, pause=lambda: None):
            self.data.send(*answer)

    def _missing(self):
        return next((report.spec for report in self.slots.reports() if report.state == "loading"), None)

    def _load_slowly(self, spec):
        """A call cannot take virtual time, so the time is spent first, doing what a load's progress reports do."""
        for _ in range(_LOAD_SLICES):
            yield self.load_seconds / _LOAD_SLICES
            self._apply()
            if self._inbox:
                yield from self._run_step(*self._inbox.popleft())
            if self._missing() != spec:
                return
        self.slots.load_next(self.slots.check_wanted)

    def _load(self, slot, on_progress):
        spec = slot.spec
        on_progress(Progress("loading", 0, 1))
        self.before_load()
        needed = spec.memory_bytes + sum(shard.spec.memory_bytes for shard in self.shards)
        if needed > self.capabilities.memory_bytes:
            raise MisuseError(f"{self.name} is given more than its memory")
        self.loaded.append(ToyShard(spec, lambda: self.before_span()))
        tower = ToyTower(self._cluster.encoded_tiles) if spec.tower else None
        return LoadedShard(self.loaded[-1], tower, partial(self._start_trainer, spec))

    def _start_trainer(self, *arguments):
        self.trainers.append(ToyTrainer(*arguments))
        return self.trainers[-1]

    def _attach(self):
        if self._applied.link != self._link:
            if self.data:
                self.data.close()
            self._link = self._applied.link
            self._inbox.clear()
            self._dial_data()
            self.data.send(Attach(self._link))

    def _dial_data(self):
        """ZeroMQ dials again by itself, as a peer that the broker does not know."""
        self.data = self._network.dial(self, self._on_step, self._dial_data)

    def _on_step(self, header, payload):
        self._inbox.append((header, payload))
        self._wake()
