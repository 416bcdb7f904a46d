"""The client for asyncio."""

import asyncio
import contextlib
import os
from collections.abc import AsyncGenerator, Callable, Iterable
from functools import partial
from typing import Any, Self, Unpack

from shardctl.client.base import BaseClient, check_model_name, status_as_dict, tokenizer_of
from shardctl.client.core.requests import AnyRequest
from shardctl.client.embedding import EmbeddingBatch, EmbeddingInput, TextOrIds, parse_documents, parse_texts
from shardctl.client.keywords import GenerateKwargs, Prompt
from shardctl.client.loading import LOAD_FAILURES, Loading, LoadKwargs, ModelPath, served_name
from shardctl.client.replies import Event, Reply
from shardctl.client.waiting import POLL_SECONDS, ReadinessWait, is_draining, parse_timeout
from shardctl.shared.protocol.messages import Drain, GetRequests, GetTokenizer, Unload
from shardctl.shared.protocol.status import ModelStatus, RequestStatus, TokenizerInfo


class AsyncClient(BaseClient):
    """A client for asyncio, with the methods of `Client`. Cancelling a task cancels its request."""

    async def generate(self, prompt: Prompt, **keywords: Unpack[GenerateKwargs]) -> Reply:
        return await self._run(prompt, keywords)

    async def stream(self, prompt: Prompt, **keywords: Unpack[GenerateKwargs]) -> AsyncGenerator[Event, None]:
        name, generation = self._start(prompt, keywords)
        try:
            changed = asyncio.Event()
            generation.on_change = from_any_thread(changed.set)
            seen = 0
            while True:
                events, is_last = generation.events_after(seen)
                seen += len(events)
                for event in events:
                    yield event
                if is_last:
                    return
                if not events:
                    await changed.wait()
                    changed.clear()
        finally:
            self._end(name, generation)

    async def score(self, prompt: Prompt, *, model: str | None = None, timeout: float | None = None) -> list[float]:
        return (await self._run(prompt, {"model": model, "timeout": timeout, "max_tokens": 0}, echo=True)).logprobs

    async def embed(
        self,
        texts: TextOrIds | Iterable[TextOrIds],
        *,
        model: str | None = None,
        dimensions: int | None = None,
        truncate: bool = True,
        timeout: float | None = None,
    ) -> list[list[float]]:
        request = EmbeddingInput(
            texts=parse_texts(texts), dimensions=dimensions, truncate=truncate, timeout=parse_timeout(timeout)
        )
        return await self._embed(request, model)

    async def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        model: str | None = None,
        truncate: bool = True,
        timeout: float | None = None,
    ) -> list[float]:
        texts = parse_documents(query, documents)
        request = EmbeddingInput(texts=texts, query=query, truncate=truncate, timeout=parse_timeout(timeout))
        return [score for (score,) in await self._embed(request, model)]

    async def submit(self, prompt: Prompt, **keywords: Unpack[GenerateKwargs]) -> str:
        return self._submit(prompt, keywords)

    async def result(self, request_id: str) -> Reply:
        return self._result(request_id)

    async def cancel(self, request_id: str) -> None:
        self._cancel(request_id)

    async def status(self) -> dict[str, Any]:
        return status_as_dict((await wait_for(self._call())).result())

    async def load(self, model: ModelPath, *, wait: bool = True, **keywords: Unpack[LoadKwargs]) -> str:
        loading = Loading(model, keywords)
        was_served = loading.find((await wait_for(self._call())).result()) is not None
        status = (await wait_for(self._call(loading.command))).result()
        try:
            while wait and not loading.is_over(status):
                await asyncio.sleep(POLL_SECONDS)
                status = (await wait_for(self._call())).result()
        except LOAD_FAILURES:
            if not was_served and loading.find(status):
                await self.unload(loading.options.id)
            raise
        return loading.options.id

    async def unload(self, model: ModelPath) -> None:
        name = served_name((await wait_for(self._call())).result(), os.fspath(model))
        (await wait_for(self._call(partial(Unload, model=name)))).result()

    async def requests(self) -> list[RequestStatus]:
        return list((await wait_for(self._call(GetRequests))).reply().requests)

    async def cancel_request(self, id: int) -> None:
        (await wait_for(self._call_cancel_request(id))).result()

    async def detokenize(self, tokens: Iterable[int], *, model: str | None = None) -> str:
        return (await wait_for(self._call_detokenize(tokens, model))).reply().text

    async def tokenizer_info(self, *, model: str | None = None) -> TokenizerInfo:
        return tokenizer_of(await wait_for(self._call(partial(GetTokenizer, model=check_model_name(model)))))

    async def drain(self, worker: str) -> None:
        call = await wait_for(self._call(partial(Drain, worker=worker)))
        while is_draining(call.result(), worker):
            await asyncio.sleep(POLL_SECONDS)
            call = await wait_for(self._call())

    async def wait_ready(self, timeout: float | None = None, *, model: str | None = None) -> None:
        wait = ReadinessWait(model, timeout)
        while not wait.is_over(await wait_for(self._call(timeout=wait.call_timeout))):
            await asyncio.sleep(POLL_SECONDS)

    async def close(self) -> None:
        await asyncio.to_thread(self._connection.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _run(self, prompt: Prompt, keywords: GenerateKwargs, echo: bool = False) -> Reply:
        name, generation = self._start(prompt, keywords, echo=echo)
        try:
            return (await wait_for(generation)).reply()
        finally:
            self._end(name, generation)

    async def _embed(self, request: EmbeddingInput, model: str | None) -> list[list[float]]:
        wait = ReadinessWait(model, request.timeout, request.task)
        while not (served := wait.opened_model(await wait_for(self._call(timeout=wait.call_timeout)))):
            await asyncio.sleep(POLL_SECONDS)
        return (await self._run_batch(request, served)).vectors()

    async def _run_batch(self, request: EmbeddingInput, model: ModelStatus, user: str | None = None) -> EmbeddingBatch:
        with self._batch(request, model, user) as batch:
            changed = asyncio.Event()
            batch.on_change = from_any_thread(changed.set)
            while not batch.advance():
                await changed.wait()
                changed.clear()
        return batch


async def wait_for(request: AnyRequest) -> AnyRequest:
    """Wait until the request is over, and return it."""
    over = asyncio.Event()
    set_over = from_any_thread(over.set)

    def on_change() -> None:
        if request.is_over:
            set_over()

    request.on_change = on_change
    if not request.is_over:
        await over.wait()
    return request


def from_any_thread(callback: Callable[[], None]) -> Callable[[], None]:
    """Wrap a callback so that any thread can have it run on this event loop."""
    loop = asyncio.get_running_loop()

    def schedule() -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed, and nobody is waiting
            loop.call_soon_threadsafe(callback)

    return schedule
