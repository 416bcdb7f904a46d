"""The keys that admit a peer. Each holds the broker's public key too, so nobody else can pose as the broker."""

import base64
import binascii
import re
import zlib
from dataclasses import dataclass, field
from typing import Literal, Self

from shardctl.shared.errors import AuthenticationError

Role = Literal["cluster", "client"]
ROLES: tuple[Role, ...] = ("cluster", "client")

_KEY = re.compile(r"shardctl-(cluster|client)-1([a-z2-7]{109})")


@dataclass(frozen=True)
class Key:
    """A peer's credential for one broker. Only `reveal` shows it, so that it cannot slip into a log."""

    role: Role
    broker_public: bytes = field(repr=False)  # Curve25519, 32 bytes
    secret: bytes = field(repr=False)  # the peer's own; Curve25519, 32 bytes

    def reveal(self) -> str:
        payload = self.broker_public + self.secret
        encoded = base64.b32encode(payload + _checksum(payload)).decode().rstrip("=").lower()
        return f"shardctl-{self.role}-1{encoded}"

    @classmethod
    def parse(cls, text: str) -> Self:
        match = _KEY.fullmatch(text.strip())
        try:
            raw = base64.b32decode(match[2].upper() + "===") if match else b""
        except binascii.Error:
            raw = b""
        if not match or raw[64:] != _checksum(raw[:64]):
            raise AuthenticationError(
                "The key is mistyped or cut off. `shardctl keys` on the broker's machine shows the right one."
            )
        role: Role = "cluster" if match[1] == "cluster" else "client"
        return cls(role=role, broker_public=raw[:32], secret=raw[32:64])


def _checksum(payload: bytes) -> bytes:
    return zlib.crc32(payload).to_bytes(4, "big")
