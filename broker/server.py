"""The broker's process: one synchronous loop between the sockets and the core."""

import contextlib
import dataclasses
import functools
import logging
import secrets
from pathlib import Path
from typing import Any

import zmq

from shardctl.broker.auth.keyring import Keyring
from shardctl.broker.auth.zap import ZapAuthenticator
from shardctl.broker.core.broker import Broker
from shardctl.broker.core.interfaces import ModelResolver
from shardctl.broker.core.settings import BrokerSettings
from shardctl.broker.core.standby.election import Pairing
from shardctl.broker.core.standby.model_list import ModelList
from shardctl.broker.core.standby.paired_broker import PairedBroker
from shardctl.broker.jobs import JobRunner
from shardctl.broker.models.remembered import VerifyingResolver, models_to_open
from shardctl.broker.partner_link import PartnerLink
from shardctl.broker.persistence.served_models import StateFile
from shardctl.broker.sockets import PublisherSocket, RouterSocket, bind, room_for_clients
from shardctl.shared.errors import BrokerError, InvalidRequestError
from shardctl.shared.heap import start_trimming
from shardctl.shared.net.address import Address
from shardctl.shared.net.awake_clock import AwakeClock
from shardctl.shared.net.transport import Context, Wakeup
from shardctl.shared.protocol.options import ServeOptions

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.1
# A tick takes time for each worker, so a large cluster has fewer.
_TICK_SECONDS_PER_WORKER = 0.0005


class BrokerServer:
    """The broker's I/O: its sockets, clock, threads and state file, around a `PairedBroker`.

    It listens as soon as it is made. Without `state_folder` it remembers nothing, and without `pairing` it has no
    partner until a standby comes.
    """

    def __init__(
        self,
        address: Address,
        settings: BrokerSettings,
        *,
        keyring: Keyring | None = None,
        state_folder: Path | None = None,
        resolver: ModelResolver | None = None,
        pairing: Pairing | None = None,
    ) -> None:
        if keyring is None and not address.is_loopback:
            raise BrokerError(f"A broker on {address.host} needs keys, since other machines can reach it.")
        self._settings = dataclasses.replace(settings, max_clients=room_for_clients(settings.max_clients))
        self._broker = PairedBroker(
            boot_id=secrets.token_hex(6),
            pairing=pairing or Pairing(),
            resolver=resolver or VerifyingResolver(),
            new_core=self._new_core,
            own_address=functools.lru_cache(maxsize=1)(self._own_address),
        )
        self._context: Context = zmq.Context()
        self._poller = zmq.Poller()
        self._router = RouterSocket(self._context, self._broker.disconnected)
        self._publisher = PublisherSocket(self._context)
        self._partner = PartnerLink(self._broker, keyring, self._poller)
        self._zap = ZapAuthenticator(self._context, keyring) if keyring else None
        self._wakeup = Wakeup()
        self._jobs = JobRunner(self._wakeup)
        self._is_stopping = False
        self._required: ServeOptions | None = None  # the model without which this broker exits
        try:
            if self._zap:
                self._zap.guard(self._router.socket)
                self._zap.guard(self._publisher.socket)
            self.address = bind(self._router.socket, self._publisher.socket, address)
            self._state = StateFile(state_folder, self.address.port) if state_folder else None
        except BaseException:
            self._close()
            raise

    def remember_require_key(self, require_key: bool) -> None:
        """Store what the next start on this port is to do, if it is not told."""
        if self._state:
            self._state.save_require_key(require_key)

    def run(self, options: ServeOptions | None, *, outlive_model: bool = False) -> None:
        """Serve until `stop`: the model in `options`, or else last time's, and those from `shardctl load`.

        If the first cannot be opened that is raised, unless `outlive_model` leaves it for clients to be told of.
        """
        start_trimming()
        try:
            remembered = self._state.served if self._state else ModelList()
            own_model = options or remembered.own_model
            # One of a pair may be about to take its partner's list, and has a partner that relies on it.
            self._required = None if outlive_model or self._broker.election.pairing.partner else own_model
            self._broker.start(remembered, models_to_open(remembered, options), own_model)
            self._loop()
        finally:
            self._close()

    def stop(self) -> None:
        """Safe from any thread and from a signal handler."""
        self._is_stopping = True
        self._wakeup.set()

    def _new_core(self, resolver: ModelResolver) -> Broker:
        secret = secrets.token_bytes(32)
        return Broker(boot_id=secrets.token_hex(6), secret=secret, resolver=resolver, settings=self._settings)

    def _own_address(self, partner: str) -> str:
        """Where the partner, and the peers that it tells, reach this broker."""
        with contextlib.suppress(InvalidRequestError):
            if self.address.is_wildcard and (host := Address.parse(partner).own_host()):
                return str(Address(host, self.address.port))
        return str(self.address.for_remote_clients)

    def _loop(self) -> None:
        poller = self._poller
        for source in (self._router.monitor.socket, self._router.socket, self._publisher.socket, self._wakeup.fileno()):
            poller.register(source, zmq.POLLIN)
        if self._zap:
            poller.register(self._zap.socket, zmq.POLLIN)
        next_tick = 0.0
        clock = AwakeClock()
        election = self._broker.election
        while not self._is_stopping:
            readable = dict(poller.poll(int(_TICK_SECONDS * 1000)))
            now = clock.read()
            self._broker.set_time(now)
            term = election.pairing.term

            is_tick_due = now >= next_tick
            if is_tick_due or self._partner.is_among(readable):
                self._partner.exchange(now)
            self._read(readable)
            if is_tick_due:
                next_tick = now + max(_TICK_SECONDS, len(self._broker.core.registry) * _TICK_SECONDS_PER_WORKER)
                self._tick()
            if is_tick_due or election.pairing.term != term:  # a term is stored before anyone is told of it
                self._remember()
            self._flush_outbox()

    def _read(self, readable: dict[Any, int]) -> None:
        broker = self._broker
        if self._router.monitor.socket in readable:
            self._router.read_disconnections()
        if self._publisher.socket in readable:
            broker.core.totals.count_dropped_messages(self._publisher.grant_subscriptions())
        if self._router.socket in readable:
            for peer, user_id, header, payloads in self._router.receive():
                role = self._zap.role(user_id) if self._zap else "cluster"
                broker.receive(peer, role, header, payloads)
        if self._wakeup.fileno() in readable:
            self._wakeup.clear()
            self._jobs.deliver_outcomes()
        if self._zap and self._zap.socket in readable:
            self._zap.answer()

    def _tick(self) -> None:
        for deployment in self._broker.core.models:
            if deployment.closed_by and deployment.options is self._required:
                raise deployment.closed_by.error()
        self._broker.tick()
        if self._zap:
            self._zap.refresh()

    def _flush_outbox(self) -> None:
        outbox = self._broker.settle()
        for peer, message, payload in outbox.sends:
            self._router.send(peer, message, payload)
        for topic, message in outbox.publications:
            self._publisher.publish(topic, message)
        for job in outbox.jobs:
            self._jobs.start(job)

    def _remember(self) -> None:
        pairing = self._broker.election.pairing
        try:
            if self._state:
                self._state.save(self._broker.served, pairing if pairing.partner else None)
        except BrokerError as error:
            log.warning("the model will not be remembered: %s", error)

    def _close(self) -> None:
        self._jobs.close()
        self._partner.close()
        self._router.monitor.close()
        self._context.destroy(linger=0)
        self._wakeup.close()
