"""The gateway's connections to its broker."""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from starlette.datastructures import Headers

from shardctl.client.asynchronous import AsyncClient, wait_for
from shardctl.client.core.generation import Generation
from shardctl.client.core.requests import ControlRequest
from shardctl.client.embedding import EmbeddingBatch, EmbeddingInput
from shardctl.client.gateway.errors import HttpError
from shardctl.client.gateway.origin_check import is_from_another_origin, is_from_this_machine
from shardctl.client.gateway.response_store import ResponseStore
from shardctl.client.gateway.settings import GatewaySettings
from shardctl.client.keywords import GenerateKwargs, Prompt
from shardctl.client.waiting import POLL_SECONDS, check_task, find_model, is_opened, why_not_ready
from shardctl.shared.errors import AuthenticationError, BrokerError, OverloadedError, RequestTimeoutError
from shardctl.shared.net.keys import Key
from shardctl.shared.protocol.messages import AdminCommand, Unload
from shardctl.shared.protocol.status import ModelStatus, Status, Task

_STATUS_MAX_AGE_SECONDS = 0.2
_STATUS_TIMEOUT_SECONDS = 3.0
# Long enough for a failover to pass unnoticed.
_READY_WAIT_SECONDS = 3.0
_MAX_UNVERIFIED_KEYS = 16
_KEY_IS_REFUSED = "The broker refuses this key, or was started without keys. `shardctl keys` shows the right one."


class GatewayClient(AsyncClient):
    """An `AsyncClient` that caches the cluster's status, and hands out the generations that dialects read."""

    def __init__(self, settings: GatewaySettings, key: str | None) -> None:
        super().__init__(settings.broker, key)
        self.settings = settings
        self._status: asyncio.Task[Status] | None = None
        self._status_requested_at = -math.inf
        self.responses = ResponseStore()  # here, so that each key has its own

    async def recent_status(self) -> Status:
        """Return the cluster's status. Requests that come together share one query."""
        is_stale = time.monotonic() - self._status_requested_at > _STATUS_MAX_AGE_SECONDS
        if self._status is None or (self._status.done() and is_stale):
            self._status = asyncio.create_task(self._fetch_status())
            self._status_requested_at = time.monotonic()
        return await asyncio.shield(self._status)

    def forget_status(self) -> None:
        """Have the next status show what has just been done."""
        self._status = None

    async def model(self, name: str | None, task: Task | None = None) -> ModelStatus:
        """Look a model up. "default" is for tools that insist on a name, and Ollama's clients add ":latest"."""
        name = (name or "default").removesuffix(":latest")
        status = await self.recent_status()
        model = self.default_model(status, task) if name == "default" else find_model(status, name)
        if task and is_opened(model):
            check_task(model, task)
        return model

    async def ready_model(self, name: str | None, task: Task = "generate") -> ModelStatus:
        deadline = time.monotonic() + _READY_WAIT_SECONDS
        while reason := why_not_ready(model := await self.model(name, task)):
            if time.monotonic() > deadline or model.state == "failed":
                raise HttpError(503, reason)
            await asyncio.sleep(POLL_SECONDS)
        return model

    async def command(self, message: Callable[[str], AdminCommand]) -> ControlRequest:
        """Give an operator's command, and return its answer. `message` makes it from its id."""
        call = await wait_for(self._call(message, timeout=self.settings.response_timeout))
        self.forget_status()
        call.result()  # raises if the broker refused
        return call

    async def unload_named(self, name: str) -> str:
        """Unload a model, and return its id. Unlike in a request, "default" is just a name."""
        self.forget_status()
        model = find_model(await self.recent_status(), name.removesuffix(":latest"))
        await self.command(partial(Unload, model=model.id))
        return model.id

    def start(
        self,
        prompt: Prompt,
        keywords: GenerateKwargs,
        *,
        echo: bool,
        spell: bool,
        continues: bool,
        user: str,
        group: str | None,
        pictures: tuple[bytes, ...],
    ) -> tuple[str, Generation]:
        keywords = keywords | {"timeout": self.settings.response_timeout}
        return self._start(
            prompt, keywords, echo=echo, spell=spell, continues=continues, user=user, group=group, pictures=pictures
        )

    def end(self, name: str, generation: Generation) -> None:
        self._end(name, generation)

    async def run_batch(self, request: EmbeddingInput, model: ModelStatus, user: str) -> EmbeddingBatch:
        return await self._run_batch(replace(request, timeout=self.settings.response_timeout), model, user)

    def default_model(self, status: Status, task: Task | None) -> ModelStatus:
        """The operator's choice, unless that is known to be for another task."""
        if self.settings.default_model:
            chosen = find_model(status, self.settings.default_model)
            if task in (None, chosen.task) or not is_opened(chosen):
                return chosen
        return find_model(status, None, task or "generate")

    async def _fetch_status(self) -> Status:
        try:
            return (await wait_for(self._call(timeout=_STATUS_TIMEOUT_SECONDS))).result()
        except RequestTimeoutError:
            raise BrokerError(f"The broker at {self.settings.broker} does not answer.") from None
        except AuthenticationError:
            raise AuthenticationError(_why_refused(self.settings)) from None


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
            raise AuthenticationError(_KEY_IS_REFUSED) from None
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


def _why_refused(settings: GatewaySettings) -> str:
    """A gateway that asks for no key passes none on, so its caller's is not what is wrong."""
    if settings.needs_key:
        return _KEY_IS_REFUSED
    if settings.key:
        return "The broker refuses the key with which this gateway was started. Start it again with the right --key."
    return (
        "The broker needs a key, and this gateway was started without one, so it passes none on. Start it again with "
        "--key, or with --require-key to have each request bring its own."
    )
