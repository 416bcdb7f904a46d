"""A gateway's connection to its broker under one key."""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from shardctl.client.asynchronous import AsyncClient, wait_for
from shardctl.client.core.generation import Generation
from shardctl.client.embedding import EmbeddingBatch, EmbeddingInput
from shardctl.client.gateway.errors import HttpError
from shardctl.client.gateway.response_store import ResponseStore
from shardctl.client.gateway.settings import GatewaySettings
from shardctl.client.keywords import GenerateKwargs, Prompt
from shardctl.client.waiting import POLL_SECONDS, check_task, find_model, is_opened, why_not_ready
from shardctl.shared.errors import AuthenticationError, BrokerError, ModelNotFoundError, RequestTimeoutError
from shardctl.shared.net.heartbeat import SILENCE_SECONDS
from shardctl.shared.protocol.messages import AdminCommand, Unload
from shardctl.shared.protocol.options import Options
from shardctl.shared.protocol.status import ModelStatus, Status, Task

_STATUS_MAX_AGE_SECONDS = 0.2
_STATUS_TIMEOUT_SECONDS = 3.0
# Long enough to give up a frozen broker, and to be answered by its standby.
_STATUS_TIMEOUT_OF_A_PAIR_SECONDS = 2 * SILENCE_SECONDS
# Long enough for a failover to pass unnoticed.
_READY_WAIT_SECONDS = 3.0


class GatewayClient(AsyncClient):
    """An `AsyncClient` that caches the cluster's status, and hands out the generations that dialects read."""

    def __init__(self, settings: GatewaySettings, key: str | None) -> None:
        super().__init__(settings.broker, key)
        self.settings = settings
        self._why_refused = _why_refused(settings, key)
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

    async def fresh_status(self) -> Status:
        """Return a status that shows all that has been done so far."""
        self._status = None
        return await self.recent_status()

    async def model(self, name: str | None, task: Task | None = None) -> ModelStatus:
        """Look a model up. One that seems to be missing may have been loaded since the recent status."""
        try:
            model = self._find(await self.recent_status(), name, task)
        except ModelNotFoundError:
            model = self._find(await self.fresh_status(), name, task)
        if task and is_opened(model):
            check_task(model, task)
        return model

    async def ready_model(self, name: str | None, task: Task | None = "generate") -> ModelStatus:
        """Return a model that takes requests. One that is on demand need not be placed, since a request does that."""
        await self.recent_status()  # this may wait for a standby to take over, so the deadline starts after it
        deadline = time.monotonic() + _READY_WAIT_SECONDS
        while True:
            model = await self.model(name, task)
            if model.on_demand and model.state == "opening":
                await self.opened_model(model.id)
                continue
            reason = why_unavailable(model, await self.recent_status())
            if reason is None:
                return model
            if time.monotonic() > deadline or model.state == "failed":
                raise HttpError(503, reason)
            await asyncio.sleep(POLL_SECONDS)

    async def opened_model(self, name: str | None) -> ModelStatus:
        """Return a model once its config has been read, or raise why that failed."""
        deadline = time.monotonic() + self.settings.response_timeout
        while (model := await self.model(name)).state == "opening":
            if time.monotonic() > deadline:
                raise RequestTimeoutError(f"{model.id} was not opened within {self.settings.response_timeout:g} s.")
            await asyncio.sleep(POLL_SECONDS)
        if model.problem and not is_opened(model):
            raise model.problem.error()
        return model

    async def keep(self, model: ModelStatus, keep_alive: float | None) -> None:
        """Have an on-demand model placed for so many seconds from now. With 0, it gives its memory back."""
        if not model.on_demand:
            return
        if keep_alive == 0:  # a request that computes nothing neither places the model nor waits for its turn
            await self._ask(Options(model=model.id, max_tokens=0, keep_alive=0), self.settings.response_timeout)
        else:
            await self.place(model, keep_alive, self.settings.response_timeout)

    async def place(self, model: ModelStatus, keep_alive: float | None, timeout: float) -> None:
        """Return once a model has answered the smallest request that it takes."""
        options = Options(
            model=model.id, max_tokens=1, prefix_cache=False, embed=model.task != "generate", keep_alive=keep_alive
        )
        await self._ask(options, timeout, query="a" if model.task == "rerank" else None)

    async def _ask(self, options: Options, timeout: float, query: str | None = None) -> None:
        generation = Generation(f"place#{next(self._request_numbers)}", "a", options, query=query)
        self._connection.submit(generation, timeout)
        try:
            await wait_for(generation)
        finally:
            self.end(generation.id, generation)
        if generation.error:
            raise generation.error

    async def command(self, message: Callable[[str], AdminCommand]) -> None:
        """Give an operator's command, and raise if the broker refuses it. `message` makes it from its id."""
        call = await wait_for(self._call(message, timeout=self.settings.response_timeout))
        self._status = None  # the next must show what it has done
        call.result()

    async def unload_named(self, name: str) -> str:
        """Unload a model, and return its id. Unlike in a request, "default" is just a name."""
        model = _find_named(await self.fresh_status(), name)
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

    def _find(self, status: Status, name: str | None, task: Task | None) -> ModelStatus:
        """The model of that name, or else the default if the name is absent or "default", as some tools need."""
        try:
            return _find_named(status, name) if name else self.default_model(status, task)
        except ModelNotFoundError:
            if name not in ("default", "default:latest"):
                raise
            return self.default_model(status, task)

    async def _fetch_status(self) -> Status:
        timeout = _STATUS_TIMEOUT_OF_A_PAIR_SECONDS if self._connection.knows_a_pair else _STATUS_TIMEOUT_SECONDS
        try:
            return (await wait_for(self._call(timeout=timeout))).result()
        except RequestTimeoutError:
            raise BrokerError(f"The broker at {self.settings.broker} does not answer.") from None
        except AuthenticationError:
            raise AuthenticationError(self._why_refused) from None


def _find_named(status: Status, name: str) -> ModelStatus:
    """Ollama's clients add ":latest" to a name, though it may also be a part of the model's own."""
    with suppress(ModelNotFoundError):
        return find_model(status, name)
    return find_model(status, name.removesuffix(":latest"))


def why_unavailable(model: ModelStatus, status: Status) -> str | None:
    """None if a request would be answered, be it after a wait for an on-demand model to be placed."""
    if not model.on_demand or model.state in ("opening", "failed"):
        return why_not_ready(model)
    return None if status.workers else f"{model.id} is waiting for workers, and none has joined."


def _why_refused(settings: GatewaySettings, key: str | None) -> str:
    """What to say if the broker does not admit a connection with that key, which may not be the caller's."""
    if key is None:
        return (
            "The broker needs a key, and this gateway was started without one, so it passes none on. Start it again "
            "with --key, or with --require-key to have each request bring its own."
        )
    if key == settings.key and not settings.needs_key:
        return "The broker refuses the key with which this gateway was started. Start it again with the right --key."
    return "The broker refuses this key, or was started without keys. `shardctl keys` shows the right one."
