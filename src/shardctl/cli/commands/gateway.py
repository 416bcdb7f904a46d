"""`gateway`, and the one that a broker keeps beside it."""

import contextlib
import dataclasses
import logging
import signal
import threading
import time
from typing import Annotated

import typer

from shardctl.cli.options import BrokerOptions, HttpOptions, LogLevel, Supervised
from shardctl.cli.terminal import say, start_logging
from shardctl.client.gateway.server import GatewayServer
from shardctl.client.gateway.settings import GatewaySettings
from shardctl.shared.errors import BrokerError, ShardctlError
from shardctl.shared.net.address import DEFAULT_PORT, Address
from shardctl.supervision import ChildProcess, StartupReport, report_startup, supervised_startup

log = logging.getLogger(__name__)

_RESTART_SECONDS = 1


def gateway(
    broker: BrokerOptions,
    http: HttpOptions,
    require_key: Annotated[bool, typer.Option("--require-key", help="Ask for the client key on loopback too.")] = False,
    log_level: LogLevel = "warning",
    supervised: Supervised = False,
) -> None:
    """Serve the HTTP APIs and the web page for a broker, here or elsewhere. Its streams outlive a broker's restart."""
    start_logging(log_level)
    with supervised_startup(supervised):
        settings = GatewaySettings(
            listen=Address(
                http.http_host or "127.0.0.1", DEFAULT_PORT + 2 if http.http_port is None else http.http_port
            ),
            broker=broker.address,
            key=broker.read_key(),
            require_key=require_key,
            allowed_origins=tuple(origin.lower().rstrip("/") for origin in http.allow_origin or ()),
            default_model=http.default_model,
            response_timeout=http.response_timeout,
            tls_cert=http.tls_cert,
            tls_key=http.tls_key,
        )
        server = GatewayServer(settings)
    if supervised:
        report_startup(StartupReport(port=server.address.port))
    else:
        announce_gateway(server.address, http)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        server.run()


def announce_gateway(address: Address, http: HttpOptions) -> None:
    say(f"  Web page, HTTP: {'https' if http.tls_cert else 'http'}://{address.for_remote_clients}")
    if not address.is_loopback and not http.tls_cert:
        say(
            "HTTP is not encrypted. Add --tls-cert and --tls-key, or keep it here with --http-host 127.0.0.1.", "yellow"
        )


class GatewaySupervisor:
    """A broker's own gateway. It ends with the broker, and is started again if it ends first."""

    def __init__(
        self, broker: Address, has_free_port: bool, http: HttpOptions, needs_key: bool, log_level: str
    ) -> None:
        host = http.http_host or broker.host
        port = http.http_port if http.http_port is not None else 0 if has_free_port else broker.port + 2
        own = {"broker": broker.for_local_clients, "require_key": needs_key, "log_level": log_level}
        self._options = dataclasses.asdict(http) | own | {"http_host": host, "http_port": port}
        self._child = ChildProcess("gateway", "gateway", self._options)
        self.address = Address(host, self._child.wait_for_greeting(BrokerError).port)
        self._options["http_port"] = self.address.port
        threading.Thread(target=self._keep_up, name="gateway", daemon=True).start()

    def _keep_up(self) -> None:
        while True:
            self._child.wait()
            log.warning("%s Starting another.", self._child.ending)
            self._child.kill()
            time.sleep(_RESTART_SECONDS)
            self._child = ChildProcess("gateway", "gateway", self._options)
            try:
                self._child.wait_for_greeting(BrokerError)
            except ShardctlError as error:
                log.warning("%s", error)
