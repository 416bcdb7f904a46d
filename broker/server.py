"""The broker's process: one synchronous loop between the sockets and the core."""

import dataclasses
import logging
import secrets
from pathlib import Path
from typing import Any

import zmq
from msgspec.structs import replace

from shardctl.broker.auth.keyring import Keyring
from shardctl.broker.auth.zap import ZapAuthenticator
from shardctl.broker.core.broker import Broker
from shardctl.broker.core.interfaces import ModelResolver
from shardctl.broker.core.settings import BrokerSettings
from shardctl.broker.jobs import JobRunner
from shardctl.broker.models.resolver import CheckpointResolver
from shardctl.broker.persistence.served_models import ServedModel, StateFile
from shardctl.broker.sockets import PublisherSocket, RouterSocket, bind, room_for_clients
from shardctl.shared.checkpoint.pair import without_mmproj
from shardctl.shared.checkpoint.sources import pin
from shardctl.shared.errors import BrokerError, ShardctlError
from shardctl.shared.heap import start_trimming
from shardctl.shared.models.spec import Source
from shardctl.shared.net.address import Address
from shardctl.shared.net.awake_clock import AwakeClock
from shardctl.shared.net.transport import Context, Wakeup
from shardctl.shared.protocol.options import ServeOptions

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.1
# A tick takes time for each worker, so a large cluster has fewer.
_TICK_SECONDS_PER_WORKER = 0.0005


class BrokerServer:
    """The broker's I/O: its sockets, clock, threads and state file, around a `Broker`.

    It listens as soon as it is made. Without `state_folder` it remembers nothing.
    """

    def __init__(
        self,
        address: Address,
        settings: BrokerSettings,
        *,
        keyring: Keyring | None = None,
        state_folder: Path | None = None,
        resolver: ModelResolver | None = None,
    ) -> None:
        if keyring is None and not address.is_loopback:
            raise BrokerError(f"A broker on {address.host} needs keys, since other machines can reach it.")
        self._core = Broker(
            boot_id=secrets.token_hex(6),
            secret=secrets.token_bytes(32),
            resolver=resolver or CheckpointResolver(),
            settings=dataclasses.replace(settings, max_clients=room_for_clients(settings.max_clients)),
        )
        self._context: Context = zmq.Context()
        self._router = RouterSocket(self._context, self._core.disconnected)
        self._publisher = PublisherSocket(self._context)
        self._zap = ZapAuthenticator(self._context, keyring) if keyring else None
        self._wakeup = Wakeup()
        self._jobs = JobRunner(self._wakeup)
        self._is_stopping = False
        self._own_model: ServeOptions | None = None  # from --model, given now or at an earlier start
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
            self._load_models(options)
            self._loop(outlive_model)
        finally:
            self._close()

    def stop(self) -> None:
        """Safe from any thread and from a signal handler."""
        self._is_stopping = True
        self._wakeup.set()

    def _load_models(self, given: ServeOptions | None) -> None:
        earlier = self._state.models if self._state else ()
        other_names = self._state.other_names if self._state else {}
        own = given or next((served.options for served in earlier if not served.is_loaded), None)
        self._own_model = own
        wanted = [served.options for served in earlier if served.is_loaded]
        if own:
            wanted = [own, *(options for options in wanted if options.id != own.id)]

        remembered = {served.options: served.pinned for served in earlier}
        for options in wanted:
            pinned = remembered.get(options)
            if pinned and pinned.source.is_folder:
                # A relative path that was typed again may mean another folder now.
                folder = options.name if options is given else pinned.source.location
                if not _is_unchanged(folder, pinned.source):
                    pinned = None
            if pinned and pinned.adapter and pinned.adapter.is_folder:
                pinned = replace(pinned, adapter=None)  # pinning it again gives the same, unless it has changed
            self._core.models.load(options, pinned)
            for other_name, name in other_names.items():
                if name == options.id:
                    self._core.models.add_name(name, other_name)

    def _loop(self, outlive_model: bool) -> None:
        poller = zmq.Poller()
        for source in (self._router.monitor.socket, self._router.socket, self._publisher.socket, self._wakeup.fileno()):
            poller.register(source, zmq.POLLIN)
        if self._zap:
            poller.register(self._zap.socket, zmq.POLLIN)
        next_tick = 0.0
        clock = AwakeClock()
        while not self._is_stopping:
            readable = dict(poller.poll(int(_TICK_SECONDS * 1000)))
            now = clock.read()
            self._core.set_time(now)

            self._read(readable)
            if now >= next_tick:
                next_tick = now + max(_TICK_SECONDS, len(self._core.registry) * _TICK_SECONDS_PER_WORKER)
                self._tick(outlive_model)
            self._flush_outbox()

    def _read(self, readable: dict[Any, int]) -> None:
        core = self._core
        if self._router.monitor.socket in readable:
            self._router.read_disconnections()
        if self._publisher.socket in readable:
            core.totals.count_dropped_messages(self._publisher.grant_subscriptions())
        if self._router.socket in readable:
            for peer, user_id, header, payloads in self._router.receive():
                role = self._zap.role(user_id) if self._zap else "cluster"
                core.receive(peer, role, header, payloads)
        if self._wakeup.fileno() in readable:
            self._wakeup.clear()
            self._jobs.deliver_outcomes()
        if self._zap and self._zap.socket in readable:
            self._zap.answer()

    def _tick(self, outlive_model: bool) -> None:
        self._core.tick()
        for deployment in self._core.models:
            if deployment.closed_by and deployment.options is self._own_model and not outlive_model:
                raise deployment.closed_by.error()
        if self._zap:
            self._zap.refresh()
        if self._state and not any(deployment.is_opening for deployment in self._core.models):
            self._remember_models(self._state)

    def _flush_outbox(self) -> None:
        outbox = self._core.settle()
        for peer, message, payload in outbox.sends:
            self._router.send(peer, message, payload)
        for topic, message in outbox.publications:
            self._publisher.publish(topic, message)
        for job in outbox.jobs:
            self._jobs.start(job)

    def _remember_models(self, state: StateFile) -> None:
        """A model that could not be opened this time keeps its entry."""
        stored = {served.options: served.pinned for served in state.models}
        models = []
        for deployment in self._core.models:
            options = deployment.options
            if pinned := deployment.pinned or stored.get(options):
                models.append(ServedModel(options, pinned, is_loaded=options is not self._own_model))
        other_names = {other: deployment.name for deployment in self._core.models for other in deployment.other_names}
        try:
            state.save(tuple(models), other_names)
        except BrokerError as error:
            log.warning("the model will not be remembered: %s", error)

    def _close(self) -> None:
        self._jobs.close()
        self._router.monitor.close()
        self._context.destroy(linger=0)
        self._wakeup.close()


def _is_unchanged(folder: str, source: Source) -> bool:
    """Whether the folder still holds the files that were pinned."""
    try:
        return pin(folder) == without_mmproj(source)
    except ShardctlError:
        return False
