"""The worker's process. This thread keeps in touch with the broker, however long the other one computes."""

import logging
import math
import os
import secrets
import socket
import threading
import time
from dataclasses import dataclass

import zmq
from msgspec.structs import replace

from shardctl.shared.errors import InvalidRequestError, ProtocolError, WorkerError
from shardctl.shared.net.address import DEFAULT_ADDRESS, Address
from shardctl.shared.net.heartbeat import HEARTBEAT_SECONDS, HeartbeatTimer
from shardctl.shared.net.keys import Key
from shardctl.shared.net.transport import BrokerLink, Dialer, Wakeup, receive, send
from shardctl.shared.protocol.codec import VersionError, decode_for_worker
from shardctl.shared.protocol.messages import MAX_NAME_LENGTH, Assign, Capabilities, Dismissed, Heartbeat, Refused
from shardctl.shared.protocol.progress import OnProgress
from shardctl.worker.core.link_meter import LinkMeter
from shardctl.worker.core.shard import Shard
from shardctl.worker.core.slots import ShardSlot
from shardctl.worker.engines.base import Engine
from shardctl.worker.loader import load_shard
from shardctl.worker.step_loop import StepLoop

log = logging.getLogger(__name__)

_PROGRESS_SECONDS = 0.1
# Docker kills a container 10 s after it asks it to stop.
_HANDOVER_SECONDS = 8.0


@dataclass(frozen=True)
class Offer:
    name: str | None
    threads: int
    memory_bytes: int
    is_unencrypted_allowed: bool = False


class WorkerServer:
    """Needs a process of its own: a step cannot be interrupted, so the compute thread ends with the process."""

    def __init__(self, broker: Address | None, key: Key | None, engine: Engine, offer: Offer) -> None:
        """Without `broker`, it looks for the one that the key belongs to."""
        name = f"{socket.gethostname()[:64]}-{os.getpid()}" if offer.name is None else offer.name
        if not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
            raise InvalidRequestError(f"A worker's name has 1 to {MAX_NAME_LENGTH} printable characters.")
        support = engine.support
        if engine.has_unencrypted_ranks and not offer.is_unencrypted_allowed:
            support = replace(support, slicing=None)
        self.capabilities = Capabilities(
            name=name,
            instance=secrets.token_hex(8),
            engine=engine.name,
            device=engine.device,
            threads=offer.threads,
            support=support,
            numerics=engine.numerics,
            memory_bytes=offer.memory_bytes,
            speeds=engine.measure(),
        )
        self._engine = engine
        self._dialer = Dialer(broker or Address.parse(DEFAULT_ADDRESS), key)
        self._searching_key, self._has_complained = None if broker else key, False
        self._last_found: Address | None = None
        self._wakeup = Wakeup()
        self._compute = StepLoop(self._dialer, self._load, self._wakeup.set)
        self._leave_by = math.inf
        self._crash: BaseException | None = None

    def run(self) -> None:
        """Serve until drained or stopped. A broker that is not there is waited for."""
        threading.Thread(target=self._run_compute, name="compute", daemon=True).start()
        where = "on this network" if self._searching_key else f"at {self._dialer.address}"
        log.info("worker %r is looking for the broker %s", self.capabilities.name, where)
        while not self._is_done:
            if not self._find_broker():
                if self._leave_by < math.inf:  # there is nobody to hand over to
                    self.stop()
                continue
            line = BrokerLink(self._dialer)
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

    def _converse(self, line: BrokerLink) -> None:
        """Return when this connection is of no more use."""
        poller = zmq.Poller()
        for source in (line.socket, line.monitor.socket, self._wakeup.fileno()):
            poller.register(source, zmq.POLLIN)
        pulse, meter, has_joined = HeartbeatTimer(time.monotonic()), LinkMeter(), False
        while not self._is_done:
            has_news = self._wakeup.fileno() in dict(poller.poll(int(_PROGRESS_SECONDS * 1000)))
            if has_news:
                self._wakeup.clear()
            now = time.monotonic()
            for header, *_ in receive(line.socket):
                pulse.heard(now)
                self._obey(header)
                meter.answered(time.perf_counter())
                if meter.is_done and not has_joined:
                    has_joined = has_news = True
                    speeds = replace(self.capabilities.speeds, **meter.figures())
                    self.capabilities = replace(self.capabilities, speeds=speeds, host=self._dialer.address.own_host())
                    log.info("joined the broker at %s", self._dialer.address)
                    self._has_complained = True  # losing it has a message of its own
            is_draining = self._leave_by < math.inf
            if is_draining and not has_joined:
                self.stop()
            if line.poll_disconnected() or pulse.is_lost(now):
                if has_joined:
                    log.warning("lost the broker at %s; keeping the shards until it is back", self._dialer.address)
                elif not line.is_up:
                    self._complain(f"no broker answers at {self._dialer.address}. Check --broker and --key")
                else:  # whatever hung up may do so again at once
                    time.sleep(_PROGRESS_SECONDS)
                return
            shards = self._compute.slots.reports()
            is_loading = any(shard.state == "loading" for shard in shards)
            interval = 0 if has_news else _PROGRESS_SECONDS if is_loading else HEARTBEAT_SECONDS
            if line.is_up and (ping := meter.ping(time.perf_counter())):
                send(line.socket, ping)
            if has_joined and pulse.beat(now, interval):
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

    def _load(self, slot: ShardSlot, on_progress: OnProgress) -> Shard:
        return load_shard(self._engine, self._dialer, lambda: self._compute.wanted, slot, on_progress)

    def _find_broker(self) -> bool:
        if self._searching_key is None:
            return True
        from shardctl.shared.net.discovery import find_broker

        if found := find_broker(self._searching_key, self._last_found):
            self._dialer.address = self._last_found = found
        else:
            self._complain("no broker announces itself for this key. If the key is right, add --broker HOST:PORT")
        return bool(found)

    def _complain(self, message: str) -> None:
        if not self._has_complained:
            log.warning("%s. Still trying", message)
        self._has_complained = True

    def _run_compute(self) -> None:
        try:
            self._compute.run()
        except BaseException as error:
            log.debug("the compute thread ended", exc_info=True)
            self._crash = error
            self.stop()
