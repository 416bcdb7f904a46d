"""The gateway's process."""

import errno
import os
import socket
import ssl
import sys
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from shardctl.client.gateway.settings import GatewaySettings
from shardctl.shared.errors import AuthenticationError, BrokerError, InvalidRequestError
from shardctl.shared.heap import start_trimming
from shardctl.shared.net.address import Address
from shardctl.shared.net.keys import Key

if TYPE_CHECKING:
    import uvicorn

_SHUTDOWN_SECONDS = 1


class GatewayServer:
    """The gateway's HTTP server. It listens as soon as it is made, which is well before FastAPI is imported."""

    def __init__(self, settings: GatewaySettings) -> None:
        _check_settings(settings)
        self._settings = settings
        self._socket = _listen(settings.listen)
        self.address = Address(settings.listen.host, self._socket.getsockname()[1])
        self._server: uvicorn.Server | None = None

    def run(self) -> None:
        """Serve until SIGINT, SIGTERM or `stop`."""
        import uvicorn

        from shardctl.client.gateway.app import create_app

        start_trimming()
        config = uvicorn.Config(
            create_app(self._settings),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=75,  # longer than clients keep a connection, or they would reuse one as it closes
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
            ssl_certfile=self._settings.tls_cert,
            ssl_keyfile=self._settings.tls_key,
        )
        self._server = uvicorn.Server(config)
        self._server.run([self._socket])

    def stop(self) -> None:
        """For a signal handler. It raises nothing, since an import would turn that into an error of its own."""
        if self._server is None:
            os._exit(0)  # it has served nobody yet
        self._server.should_exit = True


def _check_settings(settings: GatewaySettings) -> None:
    if settings.key:
        Key.parse(settings.key)
    elif not Address.parse(settings.broker).is_loopback and not settings.needs_key:
        raise AuthenticationError(
            f"The broker at {settings.broker} needs a key. Pass --key, or --require-key to have each request bring one."
        )
    for origin in settings.allowed_origins:
        parts = urlsplit(origin)
        if origin != "*" and (not parts.scheme or not parts.netloc or parts.path):
            raise InvalidRequestError(f"{origin!r} is not an origin. Write it like https://chat.example.com:8080.")
    if settings.tls_key and not settings.tls_cert:
        raise InvalidRequestError("--tls-key needs --tls-cert.")
    if settings.tls_cert:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(settings.tls_cert, settings.tls_key, password="")
        except OSError as error:
            reason = (
                "they must match, and be PEM without a password" if isinstance(error, ssl.SSLError) else error.strerror
            )
            raise InvalidRequestError(
                f"The certificate {settings.tls_cert} and its key cannot be used: {reason}."
            ) from None


def _listen(address: Address) -> socket.socket:
    try:
        family, kind, protocol, _, where = min(socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM))
        listener = socket.socket(family, kind, protocol)  # asyncio turns Nagle's delay off only if it is told TCP
        if sys.platform != "win32":  # there, it would let two servers share the port
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(where)
        listener.listen(socket.SOMAXCONN)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise BrokerError(
                f"Port {address.port} on {address.host} is in use. Stop what uses it, or choose another --http-port."
            ) from None
        raise BrokerError(f"HTTP cannot be served on {address}: {getattr(error, 'strerror', error)}.") from None
    return listener
