"""The gateway's connections to its broker."""

import asyncio
import math
import time

from shardctl.client.asynchronous import AsyncClient, wait_for
from shardctl.client.core.generation import Generation
from shardctl.client.gateway.errors import HttpError
from shardctl.client.gateway.settings import GatewaySettings
from shardctl.client.keywords import GenerateKwargs, Prompt
from shardctl.client.waiting import POLL_SECONDS, find_model, why_not_ready
from shardctl.shared.errors import AuthenticationError, BrokerError, OverloadedError, RequestTimeoutError
from shardctl.shared.net.keys import Key
from shardctl.shared.protocol.status import ModelStatus, Status

_FRESH_SECONDS = 0.2
_STATUS_SECONDS = 3.0
# Long enough for a failover to pass unnoticed.
_READY_SECONDS = 3.0
_KEYS_ON_TRIAL = 16


class GatewayClient(AsyncClient):
    """One client, with the access to events that dialects need."""

    def __init__(self, settings: GatewaySettings, key: str | None) -> None:
        super().__init__(settings.broker, key)
        self._settings = settings
        self._status: asyncio.Task[Status] | None = None
        self._asked = -math.inf

    async def recent_status(self) -> Status:
        """Requests that come together share one question."""
        if self._status is None or (self._status.done() and time.monotonic() - self._asked > _FRESH_SECONDS):
            self._status, self._asked = asyncio.create_task(self._ask_status()), time.monotonic()
        return await asyncio.shield(self._status)

    async def model(self, name: str | None) -> ModelStatus:
        """Ollama's clients add a tag to a name, and some tools must be given one but have none."""
        name = (name or "default").removesuffix(":latest")
        return find_model(await self.recent_status(), self._settings.default_model if name == "default" else name)

    async def ready_model(self, name: str | None) -> ModelStatus:
        deadline = time.monotonic() + _READY_SECONDS
        while reason := why_not_ready(model := await self.model(name)):
            if time.monotonic() > deadline or model.state == "failed":
                raise HttpError(503, reason)
            await asyncio.sleep(POLL_SECONDS)
        return model

    def begin(self, prompt: Prompt, keywords: GenerateKwargs, **switches: bool) -> tuple[str, Generation]:
        return self._start(prompt, keywords | {"timeout": self._settings.response_timeout}, **switches)

    def end(self, name: str, transcript: Generation) -> None:
        self._end(name, transcript)

    async def _ask_status(self) -> Status:
        try:
            return (await wait_for(self._call(timeout=_STATUS_SECONDS))).result()
        except RequestTimeoutError:
            raise BrokerError(f"The broker at {self._settings.broker} does not answer.") from None


class ClientPool:
    """The broker's own handshake judges a key. So a gateway needs to hold none, and a rotation takes effect at once."""

    def __init__(self, settings: GatewaySettings) -> None:
        self._settings = settings
        self._open = None if settings.needs_key else GatewayClient(settings, settings.key)
        self._by_key: dict[Key, GatewayClient] = {}
        self._on_trial: set[Key] = set()

    async def admit(self, presented: str | None) -> GatewayClient:
        if self._open:
            return self._open
        if not presented:
            raise AuthenticationError("This needs the client key as the API key. `shardctl keys` shows it.")
        key = Key.parse(presented)
        if key not in self._by_key:
            if len(self._on_trial) >= _KEYS_ON_TRIAL:
                raise OverloadedError("Too many unknown keys are being checked. Try again.")
            self._by_key[key] = GatewayClient(self._settings, presented)
            self._on_trial.add(key)
        cluster = self._by_key[key]
        try:
            await cluster.recent_status()
            self._on_trial.discard(key)
        except AuthenticationError:
            self._on_trial.add(key)
            raise AuthenticationError("The broker refuses this key. `shardctl keys` shows the right one.") from None
        finally:
            if key in self._on_trial:
                self._on_trial.remove(key)
                self._by_key.pop(key, None)  # it closes once nothing uses it
        return cluster
