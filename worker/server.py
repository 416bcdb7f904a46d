"""The worker's process. This thread keeps in touch with the broker, however long the other one computes."""

import logging
import math
import os
import secrets
import socket
import threading
import time
from contextlib import closing

import zmq

from shardctl.shared.address import Address
from shardctl.shared.codec import VersionError, decode_for_worker
from shardctl.shared.errors import InvalidRequestError, ProtocolError, WorkerError
from shardctl.shared.keys import Key
from shardctl.shared.messages import MAX_NAME_LENGTH, Assign, Capabilities, Dismissed, Heartbeat, Refused
from shardctl.shared.model import ShardSpec
from shardctl.shared.progress import OnProgress
from shardctl.shared.pulse import HEARTBEAT_SECONDS, Pulse
from shardctl.shared.transport import Dialer, Line, Wakeup, receive, send
from shardctl.worker import sampling
from shardctl.worker.compute import Compute
from shardctl.worker.core.shard import Shard
from shardctl.worker.engines.base import Engine
from shardctl.worker.weights.checkpoint import Checkpoint
from shardctl.worker.weights.relay import Relay

log = logging.getLogger(__name__)

_PROGRESS_SECONDS = 0.1
# Docker kills a container 10 s after it asks it to stop.
_HANDOVER_SECONDS = 8.0


class WorkerServer:
    """Needs a process of its own: a step cannot be interrupted, so the compute thread ends with the process."""

    def __init__(
        self, broker: Address, key: Key | None, engine: Engine, name: str | None, threads: int, memory_bytes: int
    ) -> None:
        name = f"{socket.gethostname()[:64]}-{os.getpid()}" if name is None else name
        if not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
            raise InvalidRequestError(f"A worker's name has 1 to {MAX_NAME_LENGTH} printable characters.")
        self.capabilities = Capabilities(
            name=name,
            instance=secrets.token_hex(8),
            engine=engine.name,
            device=engine.device,
            threads=threads,
            families=engine.families,
            dtypes=engine.dtypes,
            numerics=engine.numerics,
            memory_bytes=memory_bytes,
        )
        self._engine = engine
        self._dialer = Dialer(broker, key)
        self._wakeup = Wakeup()
        self._compute = Compute(self._dialer, self._load, sampling.sample, self._wakeup.set)
        self._leave_by = math.inf
        self._crash: BaseException | None = None

    def run(self) -> None:
        """Serve until drained or stopped. A broker that is not there is waited for."""
        threading.Thread(target=self._run_compute, name="compute", daemon=True).start()
        log.info("worker %r is looking for the broker at %s", self.capabilities.name, self._dialer.address)
        while not self._is_done:
            line = Line(self._dialer)
            try:
                self._converse(line)
            finally:
                line.close()
        if self._crash:
            raise WorkerError(f"The {self._engine.name} engine broke down: {self._crash!r}")

    def drain(self) -> None:
        """Hand the shards over, then stop. Like `stop`, safe from any thread and from a signal handler."""
        self._leave_by = min(self._leave_by, time.monotonic() + _HANDOVER_SECONDS)
        self._wakeup.set()

    def stop(self) -> None:
        self._leave_by = -math.inf
        self._wakeup.set()

    @property
    def _is_done(self) -> bool:
        return time.monotonic() >= self._leave_by

    def _converse(self, line: Line) -> None:
        """Return when this connection is of no more use."""
        poller = zmq.Poller()
        for source in (line.socket, line.monitor.socket, self._wakeup.fileno()):
            poller.register(source, zmq.POLLIN)
        pulse, has_joined = Pulse(time.monotonic()), False
        while not self._is_done:
            has_news = self._wakeup.fileno() in dict(poller.poll(int(_PROGRESS_SECONDS * 1000)))
            if has_news:
                self._wakeup.clear()
            now = time.monotonic()
            for header, *_ in receive(line.socket):
                pulse.heard(now)
                self._obey(header)
                if not has_joined:
                    has_joined = True
                    log.info("joined the broker at %s", self._dialer.address)
            is_draining = self._leave_by < math.inf
            if is_draining and not has_joined:
                self.stop()
            if line.was_cut() or pulse.is_lost(now):
                if has_joined:
                    log.warning("lost the broker at %s; keeping the shards until it is back", self._dialer.address)
                return
            shards = self._compute.holdings.reports()
            is_loading = any(shard.state == "loading" for shard in shards)
            interval = 0 if has_news else _PROGRESS_SECONDS if is_loading else HEARTBEAT_SECONDS
            if line.is_up and pulse.beat(now, interval):
                send(line.socket, Heartbeat(self.capabilities, shards, is_draining))

    def _obey(self, header: bytes) -> None:
        try:
            message = decode_for_worker(header)
        except VersionError:
            raise
        except ProtocolError as error:
            log.warning("dropped a message: %s", error)
            return
        match message:
            case Assign():
                self._compute.want(message)
            case Refused(failure) | Dismissed(failure) if failure:
                raise failure.error()
            case Dismissed():
                log.info("drained")
                self.stop()

    def _load(self, spec: ShardSpec, on_progress: OnProgress) -> Shard:
        relay = Relay(self._dialer, spec.model.source, lambda: self._compute.while_loading(spec))
        with closing(relay):
            shard = self._engine.load(spec, Checkpoint(spec.model.source, on_progress, relay), on_progress)
        sampling.warm_up()  # on every stage, so that taking over the last one is quick
        return shard

    def _run_compute(self) -> None:
        try:
            self._compute.run()
        except BaseException as error:
            log.debug("the compute thread ended", exc_info=True)
            self._crash = error
            self.stop()
