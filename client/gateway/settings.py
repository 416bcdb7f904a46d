"""A gateway's configuration."""

from dataclasses import dataclass
from pathlib import Path

from shardctl.shared.net.address import Address

MAX_BODY_BYTES = 16_000_000  # without its pictures
MAX_OPEN_BODY_BYTES = 256_000_000  # of all open requests together


@dataclass(frozen=True)
class GatewaySettings:
    """The options of `shardctl gateway`."""

    listen: Address
    broker: str
    key: str | None = None  # the gateway's own key to the broker; unused if `needs_key`
    require_key: bool = False  # ask for a key on loopback too
    allowed_origins: tuple[str, ...] = ()
    default_model: str | None = None
    response_timeout: float = 600.0  # seconds that an answer may take in all
    tls_cert: Path | None = None
    tls_key: Path | None = None

    @property
    def needs_key(self) -> bool:
        """Whether each request must bring a key, under which it then reaches the broker."""
        return self.require_key or not self.listen.is_loopback
