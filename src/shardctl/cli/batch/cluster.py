"""A batch's connection to the cluster."""

import asyncio
import math
from typing import Any

from shardctl.client.asynchronous import wait_for
from shardctl.client.core.generation import Generation
from shardctl.client.gateway.client import GatewayClient
from shardctl.client.gateway.settings import GatewaySettings
from shardctl.client.keywords import GenerateKwargs, Prompt
from shardctl.client.waiting import POLL_SECONDS, check_task, find_model, is_opened
from shardctl.shared.errors import CapacityError, InvalidRequestError, ModelError, ModelNotFoundError
from shardctl.shared.net.address import Address
from shardctl.shared.protocol.status import ModelStatus, Status, Task

_NOWHERE = Address("127.0.0.1", 0)  # a batch serves no HTTP


class BatchClient(GatewayClient):
    """A gateway's client that has no time limits, and keeps to the models that were served when it began."""

    def __init__(self, broker: str, key: str | None, default_model: str | None) -> None:
        super().__init__(GatewaySettings(_NOWHERE, broker, default_model=default_model, response_timeout=math.inf), key)
        self._default_name = default_model
        self._first_status: Status | None = None
        self._versions: dict[str, str] = {}  # by model id

    async def begin(self) -> tuple[str, str]:
        """Return the id and the version of the model for lines that name none. It may be idle, or still loading."""
        model = find_model(await self.recent_status(), self._default_name)
        if model.problem and not is_opened(model):
            raise model.problem.error()
        check_task(model, "generate")
        # Unlike the status, an answer has a version that covers the dtype and the adapter. This one is only tokenized.
        name, probe = self._start("Hi", {"model": model.id, "max_tokens": 0})
        (await wait_for(probe)).reply()
        self.end(name, probe)
        self.check_version(probe)
        return model.id, self._versions[model.id]

    async def recent_status(self) -> Status:
        while self._first_status is None:
            status = await self._current_status()
            if any(model.state == "opening" for model in status.models):
                await asyncio.sleep(POLL_SECONDS)
            else:
                self._first_status = status
        return self._first_status

    async def ready_model(self, name: str | None, task: Task | None = "generate") -> ModelStatus:
        """Return the model in whatever state, since the broker holds a request until it is ready."""
        try:
            return await self.model(name, task)
        except ModelNotFoundError:
            raise InvalidRequestError(f"The broker does not serve {name!r:.200}.") from None

    def start(self, prompt: Prompt, keywords: GenerateKwargs, **settings: Any) -> tuple[str, Generation]:
        # As one group, the whole batch gets only a few rows of each step while someone else waits for an answer.
        settings["group"] = "batch"
        return super().start(prompt, keywords, **settings)

    def check_version(self, generation: Generation) -> None:
        """Raise if its model is not the one that first answered under that name."""
        started = generation.started
        assert started
        if self._versions.setdefault(started.model, started.version) != started.version:
            raise ModelError(f"{started.model} has been replaced by another version.")

    async def check_contexts(self) -> None:
        """Raise if a context has fallen back, so that no line is blamed for the loss of a worker."""
        contexts = {model.id: model.context for model in (await self.recent_status()).models}
        for model in (await self._current_status()).models:
            if model.context and model.context < (contexts.get(model.id) or 0):
                raise CapacityError(f"The context of {model.id} has fallen back to {model.context:,} tokens.")

    async def _current_status(self) -> Status:
        return (await wait_for(self._call())).result()
