"""`gateway`: HTTP in front of a broker."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Annotated

import typer

from shardctl.cli.banner import print_gateway_banner
from shardctl.cli.options import BrokerOptions, HttpOptions, LogLevel, Supervised
from shardctl.cli.terminal import start_logging
from shardctl.client.blocking import Client
from shardctl.client.gateway.server import GatewayServer
from shardctl.client.gateway.settings import GatewaySettings
from shardctl.shared.errors import ShardctlError
from shardctl.shared.net.address import DEFAULT_PORT, HTTP_PORT_OFFSET, Address
from shardctl.supervision import StartupReport, on_termination, report_startup, supervised_startup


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
        port = DEFAULT_PORT + HTTP_PORT_OFFSET if http.http_port is None else http.http_port
        settings = GatewaySettings(
            listen=Address(http.http_host or "127.0.0.1", port),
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
    on_termination(server.stop)
    if supervised:
        report_startup(StartupReport(port=server.address.port))
    else:
        print_gateway_banner(server.address, http)
    with _learning_of_standby(settings):
        server.run()


@contextlib.contextmanager
def _learning_of_standby(settings: GatewaySettings) -> Iterator[None]:
    """Keep a client connected from the start, so that the first request finds a standby that has taken over."""
    if settings.needs_key and not settings.key:  # it can connect only with the key of a request
        yield
        return

    def connect() -> None:
        with contextlib.suppress(ShardctlError):
            client.status()

    with Client(settings.broker, settings.key, connect_timeout=None) as client:
        threading.Thread(target=connect, name="first contact", daemon=True).start()
        yield
