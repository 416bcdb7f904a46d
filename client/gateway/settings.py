"""What an operator decides about a gateway."""

from dataclasses import dataclass
from pathlib import Path

from shardctl.shared.net.address import Address

MAX_BODY_BYTES = 16_000_000


@dataclass(frozen=True)
class GatewaySettings:
    """With `require_key`, each request reaches the broker under the key that it brings, and `key` is not used."""

    listen: Address
    broker: str
    key: str | None = None
    require_key: bool = False
    allowed_origins: tuple[str, ...] = ()
    default_model: str | None = None
    response_timeout: float = 600.0
    tls_cert: Path | None = None
    tls_key: Path | None = None

    @property
    def needs_key(self) -> bool:
        return self.require_key or not self.listen.is_loopback
