"""The gateway's connections to its broker."""

from contextlib import suppress

from starlette.datastructures import Headers

from shardctl.client.gateway.client import GatewayClient
from shardctl.client.gateway.errors import HttpError
from shardctl.client.gateway.origin_check import is_from_another_origin, is_from_this_machine
from shardctl.client.gateway.settings import GatewaySettings
from shardctl.shared.errors import AuthenticationError, OverloadedError
from shardctl.shared.net.keys import Key

_MAX_UNVERIFIED_KEYS = 16


class ClientPool:
    """The gateway's clients: one for each API key, or a single one if the gateway asks for no key.

    The broker's own handshake checks a key. So a gateway needs to hold none, and a rotation takes effect at once.
    """

    def __init__(self, settings: GatewaySettings) -> None:
        self._settings = settings
        self._shared = None if settings.needs_key else GatewayClient(settings, settings.key)
        self._by_key: dict[Key, GatewayClient] = {}
        self._unverified: set[Key] = set()

    async def authenticate(self, headers: Headers) -> GatewayClient:
        """Return the client for a request's API key, or raise if the broker refuses that key."""
        if self._shared:
            return self._shared
        if presented := _api_key(headers):
            return await self._client_of(presented)
        raise AuthenticationError("This needs the client key as the API key. `shardctl keys` shows it.")

    async def operator(self, headers: Headers) -> GatewayClient:
        """Return the client for an operator's commands, or raise. It is never one with the gateway's own key."""
        if is_from_another_origin(headers):
            raise HttpError(403, "Only an operator may do this, and a web page of another origin is never one.")
        if self._shared and not self._settings.key:
            if not is_from_this_machine(headers):
                raise HttpError(403, "Only an operator may do this. Without keys, that is a caller on localhost.")
            return self._shared
        presented = _api_key(headers)
        if not (presented and _is_cluster_key(presented)):
            raise HttpError(403, "Only an operator may do this. Give the cluster key as the API key.")
        return await self._client_of(presented)

    async def _client_of(self, presented: str) -> GatewayClient:
        key = Key.parse(presented)
        if key not in self._by_key:
            if len(self._unverified) >= _MAX_UNVERIFIED_KEYS:
                raise OverloadedError("Too many unknown keys are being checked. Try again.")
            self._by_key[key] = GatewayClient(self._settings, presented)
            self._unverified.add(key)
        client = self._by_key[key]
        try:
            await client.recent_status()
            self._unverified.discard(key)
        except AuthenticationError:
            self._unverified.add(key)
            raise
        finally:
            if key in self._unverified:
                self._unverified.remove(key)
                self._by_key.pop(key, None)  # it closes once nothing uses it
        return client


def _api_key(headers: Headers) -> str | None:
    """Return the key that a request brings, in Anthropic's header or as a bearer token."""
    if key := headers.get("x-api-key"):
        return key
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return token if scheme.lower() == "bearer" else None


def _is_cluster_key(presented: str) -> bool:
    """By its spelling. The broker checks the role of each command's key itself."""
    with suppress(AuthenticationError):
        return Key.parse(presented).role == "cluster"
    return False
