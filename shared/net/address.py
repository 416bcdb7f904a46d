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

_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_ADDRESS = re.compile(r"(?:tcp://)?(?:\[(?P<ipv6>[0-9a-fA-F:.]+)\]|(?P<host>\w[\w.-]*))(?::(?P<port>\d{1,5}))?", re.A)


@dataclass(frozen=True)
class Address:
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
        """The token stream is on the next port."""
        return Address(self.host, self.port + 1)

    @property
    def for_local_clients(self) -> "Address":
        """For a listener on every interface."""
        return Address(_LOOPBACK_OF.get(self.host, self.host), self.port)

    @property
    def for_remote_clients(self) -> "Address":
        return Address(socket.gethostname(), self.port) if self.host in _LOOPBACK_OF else self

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
        """This machine's address on the way there. Connecting a datagram socket sends nothing."""
        with contextlib.suppress(OSError, UnicodeError):
            family, kind, protocol, _, where = min(socket.getaddrinfo(self.host, self.port, type=socket.SOCK_DGRAM))
            with socket.socket(family, kind, protocol) as probe:
                probe.connect(where)
                return str(probe.getsockname()[0])
        return ""

    @property
    def endpoint(self) -> str:
        return f"tcp://{self}"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if self.is_ipv6 else f"{self.host}:{self.port}"
