"""Where a broker listens."""

import contextlib
import ipaddress
import re
import socket
from dataclasses import dataclass
from typing import Self

from shardctl.shared.errors import InvalidRequestError

DEFAULT_PORT = 7700
DEFAULT_ADDRESS = f"127.0.0.1:{DEFAULT_PORT}"
# A broker uses its port and the next, and its gateway by default the one after those.
HTTP_PORT_OFFSET = 2

_LOOPBACK_OF_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_ADDRESS = re.compile(r"(?:tcp://)?(?:\[(?P<ipv6>[0-9a-fA-F:.]+)\]|(?P<host>\w[\w.-]*))(?::(?P<port>\d{1,5}))?", re.A)


@dataclass(frozen=True)
class Address:
    """A host and a TCP port."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        match = _ADDRESS.fullmatch(text.strip())
        port = int(match["port"] or DEFAULT_PORT) if match else 0
        if not match or not 0 < port < 65535:
            raise InvalidRequestError(f"{text!r} is not a broker's address. Write it like {DEFAULT_ADDRESS}.")
        return cls(match["ipv6"] or match["host"], port)

    @property
    def stream(self) -> "Address":
        """The address of this broker's token stream, on the next port."""
        return Address(self.host, self.port + 1)

    @property
    def for_local_clients(self) -> "Address":
        """Where this machine reaches a listener at this address: loopback, if the host is a wildcard."""
        return Address(_LOOPBACK_OF_WILDCARD.get(self.host, self.host), self.port)

    @property
    def for_remote_clients(self) -> "Address":
        """Where others reach a listener at this address: this machine's name, if the host is a wildcard."""
        return Address(socket.gethostname(), self.port) if self.is_wildcard else self

    @property
    def is_wildcard(self) -> bool:
        return self.host in _LOOPBACK_OF_WILDCARD

    @property
    def is_ipv6(self) -> bool:
        return ":" in self.host

    @property
    def is_loopback(self) -> bool:
        try:
            found = socket.getaddrinfo(self.host, None)
        except (OSError, UnicodeError):
            return False
        return all(ipaddress.ip_address(entry[4][0]).is_loopback for entry in found)

    def own_host(self) -> str:
        """Return this machine's IP address on the route to this one, or "" if there is no route."""
        with contextlib.suppress(OSError, UnicodeError):
            family, kind, protocol, _, where = min(socket.getaddrinfo(self.host, self.port, type=socket.SOCK_DGRAM))
            with socket.socket(family, kind, protocol) as probe:
                probe.connect(where)  # for a datagram socket, this sends nothing
                return str(probe.getsockname()[0])
        return ""

    @property
    def endpoint(self) -> str:
        return f"tcp://{self}"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if self.is_ipv6 else f"{self.host}:{self.port}"
