"""The broker's process: one synchronous loop between the sockets and the core."""

import dataclasses
import logging
import secrets
import time
from pathlib import Path

import zmq

from shardctl.broker.auth.keyring import Keyring
from shardctl.broker.auth.zap import ZapAuthenticator
from shardctl.broker.core.broker import Broker
from shardctl.broker.core.interfaces import ModelResolver
from shardctl.broker.core.settings import Settings
from shardctl.broker.jobs import Jobs
from shardctl.broker.models.resolver import CheckpointResolver
from shardctl.broker.persistence.served_models import ServedModel, StateFile
from shardctl.broker.sockets import Publisher, Router, bind, room_for_clients
from shardctl.shared.checkpoint.repository import pin
from shardctl.shared.errors import BrokerError, ShardctlError
from shardctl.shared.models.spec import Source
from shardctl.shared.net.address import Address
from shardctl.shared.net.transport import Context, Wakeup
from shardctl.shared.protocol.options import ServeOptions

log = logging.getLogger(__name__)

# A tick takes time for each worker, so a large cluster has fewer.
_TICK_SECONDS, _TICK_SECONDS_A_WORKER = 0.1, 0.0005
# A longer gap means that this process was asleep, which must not count as its peers' silence.
_LONGEST_GAP_SECONDS = 1.0


class BrokerServer:
    """Listens as soon as it is made. Without `state_folder` it remembers nothing."""

    def __init__(
        self,
        address: Address,
        settings: Settings,
        *,
        keyring: Keyring | None = None,
        state_folder: Path | None = None,
        library: ModelResolver | None = None,
    ) -> None:
        if keyring is None and not address.is_loopback:
            raise BrokerError(f"A broker on {address.host} needs keys, since other machines can reach it.")
        settings = dataclasses.replace(settings, max_clients=room_for_clients(settings.max_clients))
        self._core = Broker(
            secrets.token_hex(6), secrets.token_bytes(32), library or CheckpointResolver(), settings, now=0.0
        )
        self._context: Context = zmq.Context()
        self._router = Router(self._context, self._core.disconnected)
        self._publisher = Publisher(self._context)
        self._zap = ZapAuthenticator(self._context, keyring) if keyring else None
        self._wakeup = Wakeup()
        self._jobs = Jobs(self._wakeup)
        self._is_stopping = False
        self._own: ServeOptions | None = None
        try:
            if self._zap:
                self._zap.guard(self._router.socket)
                self._zap.guard(self._publisher.socket)
            self.address = bind(self._router.socket, self._publisher.socket, address)
            self._state = StateFile(state_folder, self.address.port) if state_folder else None
        except BaseException:
            self._close()
            raise

    def run(self, order: ServeOptions | None, *, outlive_model: bool = False) -> None:
        """Serve `order`, or else last time's, and the models that were loaded since, until `stop`.

        If `order` cannot be opened that is raised, unless `outlive_model` leaves it for clients to be told of.
        """
        try:
            self._serve(order)
            self._loop(outlive_model)
        finally:
            self._close()

    def stop(self) -> None:
        """Safe from any thread and from a signal handler."""
        self._is_stopping = True
        self._wakeup.set()

    def _serve(self, order: ServeOptions | None) -> None:
        earlier = self._state.models if self._state else ()
        remembered = {served.options: served.pinned for served in earlier}
        self._own = order or next((served.options for served in earlier if not served.is_loaded), None)
        loaded = [s.options for s in earlier if s.is_loaded and not (self._own and s.options.name == self._own.name)]
        for wanted in filter(None, [self._own, *loaded]):
            model = remembered.get(wanted)
            if model and model.source.is_folder and not _is_at(model.source, wanted.name if wanted is order else None):
                model = None
            self._core.models.load(wanted, model)

    def _loop(self, outlive_model: bool) -> None:
        core, router, zap = self._core, self._router, self._zap
        poller = zmq.Poller()
        for source in (router.monitor.socket, router.socket, self._publisher.socket, self._wakeup.fileno()):
            poller.register(source, zmq.POLLIN)
        if zap:
            poller.register(zap.socket, zmq.POLLIN)
        clock, next_tick = time.monotonic(), 0.0
        while not self._is_stopping:
            ready = dict(poller.poll(int(_TICK_SECONDS * 1000)))
            before, clock = clock, time.monotonic()
            core.now += min(clock - before, _LONGEST_GAP_SECONDS)

            if router.monitor.socket in ready:
                router.notice_departures()
            if self._publisher.socket in ready:
                core.totals.dropped_messages += self._publisher.grant_subscriptions()
            if router.socket in ready:
                for peer, user_id, header, payloads in router.receive():
                    core.receive(peer, zap.role(user_id) if zap else "cluster", header, payloads)
            if self._wakeup.fileno() in ready:
                self._wakeup.clear()
                self._jobs.deliver()
            if zap and zap.socket in ready:
                zap.answer()
            if core.now >= next_tick:
                next_tick = core.now + max(_TICK_SECONDS, len(core.registry) * _TICK_SECONDS_A_WORKER)
                core.tick()
                self._keep_house(outlive_model)
            self._perform()

    def _perform(self) -> None:
        outbox = self._core.settle()
        for peer, message, payload in outbox.sends:
            self._router.send(peer, message, payload)
        for topic, message in outbox.publications:
            self._publisher.publish(topic, message)
        for job in outbox.jobs:
            self._jobs.start(job)

    def _keep_house(self, outlive_model: bool) -> None:
        deployments = list(self._core.models)
        for deployment in deployments:
            if deployment.open_failure and deployment.order is self._own and not outlive_model:
                raise deployment.open_failure.error()
        if self._zap:
            self._zap.refresh()
        if self._state and all(d.reader or d.open_failure for d in deployments):
            self._remember_models(self._state)

    def _remember_models(self, state: StateFile) -> None:
        """A model that could not be opened this time keeps its entry."""
        stored = {served.options: served.pinned for served in state.models}
        models = []
        for deployment in self._core.models:
            if pinned := deployment.pinned or stored.get(deployment.order):
                models.append(ServedModel(deployment.order, pinned, is_loaded=deployment.order is not self._own))
        try:
            state.save(tuple(models))
        except BrokerError as error:
            log.warning("the model will not be remembered: %s", error)

    def _close(self) -> None:
        self._jobs.close()
        self._router.monitor.close()
        self._context.destroy(linger=0)
        self._wakeup.close()


def _is_at(source: Source, name: str | None) -> bool:
    """Whether its files are as they were, and the name, if one was given anew, still means that folder."""
    try:
        return pin(name or source.location) == source
    except ShardctlError:
        return False
