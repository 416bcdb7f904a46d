"""The worker's process. Its control thread keeps in touch with the broker, however long a step takes on the other."""

import logging
import math
import os
import secrets
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

import zmq
from msgspec.structs import replace

from shardctl.shared.errors import AuthenticationError, InvalidRequestError, ProtocolError, WorkerError
from shardctl.shared.net.address import DEFAULT_ADDRESS, Address
from shardctl.shared.net.awake_clock import AwakeClock
from shardctl.shared.net.broker_choice import BrokerChoice, KnownBrokers
from shardctl.shared.net.heartbeat import HEARTBEAT_SECONDS, HeartbeatTimer
from shardctl.shared.net.keys import Key
from shardctl.shared.net.remembered_pairs import PairFile
from shardctl.shared.net.transport import BrokerLink, Dialer, MechanismMismatchError, Wakeup, receive, send
from shardctl.shared.protocol.codec import VersionError, decode_for_worker
from shardctl.shared.protocol.messages import (
    MAX_NAME_LENGTH,
    Assign,
    Capabilities,
    Dismissed,
    Heartbeat,
    Leadership,
    Pong,
    Refused,
    ShardReport,
)
from shardctl.shared.protocol.progress import OnProgress
from shardctl.worker.core.link_meter import LinkMeter
from shardctl.worker.core.shard import LoadedShard
from shardctl.worker.core.slots import ShardSlot
from shardctl.worker.engines.base import Engine, RemovableEngine
from shardctl.worker.loader import load_shard
from shardctl.worker.step_loop import StepLoop

log = logging.getLogger(__name__)

_PROGRESS_SECONDS = 0.1
_RETRY_SECONDS = 1.0
# Docker kills a container 10 s after it asks it to stop.
_HANDOVER_SECONDS = 8.0


@dataclass(frozen=True)
class WorkerSettings:
    """What the user has chosen for a worker."""

    name: str | None  # None stands for the host's name and the process id
    threads: int
    memory_bytes: int  # what the broker may fill with shards
    is_unencrypted_allowed: bool = False  # whether it may be a rank on an engine whose ranks talk in the clear
    is_overflow: bool = False  # see `Capabilities`


class WorkerServer:
    """A worker's connection to its broker, and the thread that computes its steps.

    It needs a process of its own: a step cannot be interrupted, so the compute thread ends with the process.
    """

    def __init__(self, broker: Address | None, key: Key | None, engine: Engine, settings: WorkerSettings) -> None:
        """Without `broker`, it looks for the one that the key belongs to."""
        name = default_name() if settings.name is None else settings.name
        if not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
            raise InvalidRequestError(f"A worker's name has 1 to {MAX_NAME_LENGTH} printable characters.")
        support = engine.support
        if engine.has_unencrypted_ranks and not settings.is_unencrypted_allowed:
            support = replace(support, slicing=None)
        self.capabilities = Capabilities(
            name=name,
            instance=secrets.token_hex(8),
            engine=engine.name,
            device=engine.device,
            threads=settings.threads,
            support=support,
            numerics=engine.numerics,
            memory_bytes=settings.memory_bytes,
            speeds=engine.measure(),
            is_overflow=settings.is_overflow,
        )
        self._engine = engine
        self._dialer = Dialer(broker or Address.parse(DEFAULT_ADDRESS), key)
        self._pair_file = PairFile(self._dialer.address, key)
        is_discovering = key is not None and broker is None  # which finds either broker of a pair
        known = KnownBrokers(self._dialer.address, recalled=() if is_discovering else self._pair_file.others)
        self._choice = BrokerChoice(known, has_key=key is not None)
        self._discovery_key = None if broker else key  # set if the broker is to be found on the network
        self._last_found: Address | None = None
        self._has_warned = False  # that the broker cannot be reached
        self._has_warned_of_keys = False
        self._has_ever_joined = False
        self._wakeup = Wakeup()
        self._step_loop = StepLoop(self._dialer, self._load, self._wakeup.set, self._check_device)
        self._exit_deadline = math.inf  # on the monotonic clock
        self._crash: WorkerError | None = None  # what ended the compute thread

    def run(self) -> None:
        """Serve until drained or stopped. A broker that is not there is waited for."""
        threading.Thread(target=self._run_step_loop, name="compute", daemon=True).start()
        where = "on this network" if self._discovery_key else f"at {self._dialer.address}"
        log.info("worker %r is looking for the broker %s", self.capabilities.name, where)
        while not self._must_exit:
            if self._find_broker():
                self._connect()
            elif self._is_draining:  # there is nobody to hand over to
                self.stop()
        if self._crash:
            raise self._crash

    def drain(self) -> None:
        """Hand the shards over, then stop. Like `stop`, safe from any thread and from a signal handler."""
        self._exit_deadline = min(self._exit_deadline, time.monotonic() + _HANDOVER_SECONDS)
        self._wakeup.set()

    def stop(self) -> None:
        self._exit_deadline = -math.inf
        self._wakeup.set()

    @property
    def _is_draining(self) -> bool:
        return self._exit_deadline < math.inf

    @property
    def _must_exit(self) -> bool:
        return time.monotonic() >= self._exit_deadline

    def _connect(self) -> None:
        choice = self._choice
        self._dialer.address = choice.address
        link = BrokerLink(self._dialer, notices_refusal=True)
        try:
            with closing(link):
                self._serve_connection(link)
        except AuthenticationError as error:
            # The key was right, so the broker is back with the wrong options, and will be started again.
            is_misconfigured = isinstance(error, MechanismMismatchError) and self._has_ever_joined
            # Or it is the other broker of a pair, which may not have been given a rotated key yet.
            is_partner = not link.is_up and choice.address != choice.known.given
            if not (is_misconfigured or is_partner):
                raise
            choice.miss()
            if not self._has_warned_of_keys:
                log.warning("%s Trying again.", error)
            self._has_warned_of_keys = True
            time.sleep(_RETRY_SECONDS)

    def _serve_connection(self, link: BrokerLink) -> None:
        """Measure the link, join, and then exchange heartbeats for assignments, until the connection is lost."""
        poller = zmq.Poller()
        for source in (link.socket, link.monitor.socket, self._wakeup.fileno()):
            poller.register(source, zmq.POLLIN)
        clock = AwakeClock()
        heartbeats = HeartbeatTimer(clock.read())
        choice = self._choice
        choice.begin(clock.read())
        meter = LinkMeter()
        has_joined = False
        while not self._must_exit:
            ready = dict(poller.poll(int(_PROGRESS_SECONDS * 1000)))
            has_news = self._wakeup.fileno() in ready
            if has_news:
                self._wakeup.clear()
            now = clock.read()
            for header, *_ in receive(link.socket):
                heartbeats.heard(now)
                self._handle_message(header, meter)
                if meter.is_done and choice.may_stay and not has_joined:
                    self._join(meter)
                    has_joined = True
                    has_news = True
            is_draining = self._is_draining and not self._crash  # the broker must take a crash for a fault
            if is_draining and not has_joined:
                self.stop()
            is_silent = heartbeats.is_lost(now)
            if is_silent:
                choice.miss()
            if is_silent or link.poll_disconnected() or choice.leaves(now, link.is_up, link.is_refused):
                self._on_connection_lost(link, has_joined)
                return
            shards = self._step_loop.slots.reports()
            if link.is_up and (ping := meter.ping(time.perf_counter())):
                send(link.socket, replace(ping, search=choice.search))
            if has_joined and heartbeats.beat(now, _heartbeat_interval(shards, has_news)):
                send(link.socket, Heartbeat(self.capabilities, shards, is_draining))

    def _join(self, meter: LinkMeter) -> None:
        """Complete the capabilities, which the first heartbeat then registers."""
        speeds = replace(self.capabilities.speeds, **meter.speeds())
        self.capabilities = replace(self.capabilities, speeds=speeds, host=self._dialer.address.own_host())
        log.info("joined the broker at %s", self._dialer.address)
        self._has_warned = True  # losing it has a message of its own
        self._has_warned_of_keys = False
        self._has_ever_joined = True

    def _on_connection_lost(self, link: BrokerLink, has_joined: bool) -> None:
        if has_joined:
            log.warning("lost the broker at %s; keeping the shards until one is there", self._dialer.address)
        elif not link.is_up:
            self._warn_once(f"no broker answers at {self._dialer.address}. Check --broker and --key")
        else:  # whatever closed the connection may do so again at once
            time.sleep(_PROGRESS_SECONDS)

    def _handle_message(self, header: bytes, meter: LinkMeter) -> None:
        try:
            message = decode_for_worker(header)
        except VersionError:
            raise
        except ProtocolError as error:
            log.warning("dropped a message: %s", error)
            return
        match message:
            case Pong():
                meter.answered(time.perf_counter())
            case Leadership():
                self._choice.hear(message)
                self._pair_file.save(self._choice.known)
            case Assign():
                self._step_loop.assign(message)
            case Refused(failure) | Dismissed(failure) if failure:
                raise failure.error()
            case Dismissed():
                log.info("drained")
                self.stop()

    def _load(self, slot: ShardSlot, on_progress: OnProgress) -> LoadedShard:
        threads = self.capabilities.threads
        return load_shard(self._engine, threads, self._dialer, lambda: self._step_loop.assignment, slot, on_progress)

    def _find_broker(self) -> bool:
        """Return whether there is an address to try. The network is searched only once those of a pair have failed."""
        choice = self._choice
        has_untried = choice.has_alternative and choice.misses <= len(choice.known.addresses)
        if self._discovery_key is None or has_untried:
            return True
        from shardctl.shared.net.discovery import find_broker

        found = find_broker(self._discovery_key, self._last_found)
        if not found:
            self._warn_once("no broker with this key was found on the network. Check --key, or add --broker HOST:PORT")
            return choice.has_alternative
        self._last_found = found
        choice.point_at(found)
        return True

    def _warn_once(self, message: str) -> None:
        if not self._has_warned:
            log.warning("%s. Still trying", message)
        self._has_warned = True

    def _run_step_loop(self) -> None:
        try:
            self._step_loop.run()
        except BaseException as error:
            log.debug("the compute thread ended", exc_info=True)
            self._crash = self._explain_crash(error)
            self.stop()

    def _explain_crash(self, error: BaseException) -> WorkerError:
        try:
            self._check_device()
        except WorkerError as loss:
            return loss
        return WorkerError(f"The {self._engine.name} engine crashed: {error!r}")

    def _check_device(self) -> None:
        if isinstance(self._engine, RemovableEngine):
            self._engine.check_device()


def default_name() -> str:
    return f"{socket.gethostname()[:64]}-{os.getpid()}"


def _heartbeat_interval(shards: Sequence[ShardReport], has_news: bool) -> float:
    if has_news:
        return 0
    if any(shard.state == "loading" for shard in shards):
        return _PROGRESS_SECONDS
    return HEARTBEAT_SECONDS
