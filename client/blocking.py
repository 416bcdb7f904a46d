"""The client for ordinary, threaded code."""

import os
import threading
import time
from collections.abc import Generator, Iterable
from functools import partial
from typing import Any, Self, Unpack

from shardctl.client.base import BaseClient, check_model_name, status_as_dict, tokenizer_of
from shardctl.client.core.requests import AnyRequest
from shardctl.client.embedding import EmbeddingInput, TextOrIds, parse_documents, parse_texts
from shardctl.client.keywords import GenerateKwargs, Prompt
from shardctl.client.loading import LOAD_FAILURES, Loading, LoadKwargs, ModelPath, served_name
from shardctl.client.replies import Event, Reply
from shardctl.client.waiting import POLL_SECONDS, ReadinessWait, is_draining, parse_timeout
from shardctl.shared.protocol.messages import Drain, GetRequests, GetTokenizer, Unload
from shardctl.shared.protocol.status import RequestStatus, TokenizerInfo


class Client(BaseClient):
    """A blocking client of the broker at `address`. It is safe to share between threads."""

    def generate(self, prompt: Prompt, **keywords: Unpack[GenerateKwargs]) -> Reply:
        """Complete a string or a list of token ids as it is, or answer a list of chat messages."""
        return self._run(prompt, keywords)

    def stream(self, prompt: Prompt, **keywords: Unpack[GenerateKwargs]) -> Generator[Event, None, None]:
        """Yield an event for each token, and then a closing one. Leaving the loop cancels the request."""
        name, generation = self._start(prompt, keywords)
        try:
            changed = threading.Event()
            generation.on_change = changed.set
            seen = 0
            while True:
                events, is_last = generation.events_after(seen)
                seen += len(events)
                yield from events
                if is_last:
                    return
                if not events:
                    changed.wait()
                    changed.clear()
        finally:
            self._end(name, generation)

    def score(self, prompt: Prompt, *, model: str | None = None, timeout: float | None = None) -> list[float]:
        """Return the log-probability of each token after the first."""
        return self._run(prompt, {"model": model, "timeout": timeout, "max_tokens": 0}, echo=True).logprobs

    def embed(
        self,
        texts: TextOrIds | Iterable[TextOrIds],
        *,
        model: str | None = None,
        dimensions: int | None = None,
        truncate: bool = True,
        timeout: float | None = None,
    ) -> list[list[float]]:
        """Return a vector for each text. A string, or a list of token ids, is one text."""
        request = EmbeddingInput(
            texts=parse_texts(texts), dimensions=dimensions, truncate=truncate, timeout=parse_timeout(timeout)
        )
        return self._embed(request, model)

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        model: str | None = None,
        truncate: bool = True,
        timeout: float | None = None,
    ) -> list[float]:
        """Return a score for each document, in their order. The higher it is, the better it fits the query."""
        texts = parse_documents(query, documents)
        request = EmbeddingInput(texts=texts, query=query, truncate=truncate, timeout=parse_timeout(timeout))
        return [score for (score,) in self._embed(request, model)]

    def submit(self, prompt: Prompt, **keywords: Unpack[GenerateKwargs]) -> str:
        """Start a request, and return its id at once."""
        return self._submit(prompt, keywords)

    def result(self, request_id: str) -> Reply:
        """Return the reply so far; `finished` says whether that is all."""
        return self._result(request_id)

    def cancel(self, request_id: str) -> None:
        """Stop a request. What has arrived stays as its result."""
        self._cancel(request_id)

    def status(self) -> dict[str, Any]:
        """Return the cluster's workers, models and counters, as `shardctl status --json` prints them."""
        return status_as_dict(wait_for(self._call()).result())

    def load(self, model: ModelPath, *, wait: bool = True, **keywords: Unpack[LoadKwargs]) -> str:
        """Serve a model, or replace the one of that name, and return its id. Needs the cluster key."""
        loading = Loading(model, keywords)
        was_served = loading.find(wait_for(self._call()).result()) is not None
        status = wait_for(self._call(loading.command)).result()
        try:
            while wait and not loading.is_over(status):
                time.sleep(POLL_SECONDS)
                status = wait_for(self._call()).result()
        except LOAD_FAILURES:
            if not was_served and loading.find(status):
                self.unload(loading.options.id)
            raise
        return loading.options.id

    def unload(self, model: ModelPath) -> None:
        """Stop serving a model. Its requests fail. Needs the cluster key."""
        name = served_name(wait_for(self._call()).result(), os.fspath(model))
        wait_for(self._call(partial(Unload, model=name))).result()

    def requests(self) -> list[RequestStatus]:
        """Return the open requests of all clients, oldest first. Needs the cluster key."""
        return list(wait_for(self._call(GetRequests)).reply().requests)

    def cancel_request(self, id: int) -> None:
        """End one of `requests`. Its client gets a `RequestCancelledError`. Needs the cluster key."""
        wait_for(self._call_cancel_request(id)).result()

    def detokenize(self, tokens: Iterable[int], *, model: str | None = None) -> str:
        """Return the text of token ids, with special tokens spelt out."""
        return wait_for(self._call_detokenize(tokens, model)).reply().text

    def tokenizer_info(self, *, model: str | None = None) -> TokenizerInfo:
        """Return a model's special tokens and chat template."""
        return tokenizer_of(wait_for(self._call(partial(GetTokenizer, model=check_model_name(model)))))

    def drain(self, worker: str) -> None:
        """Have a worker hand its shards over and exit, and wait until it has. Needs the cluster key."""
        call = wait_for(self._call(partial(Drain, worker=worker)))
        while is_draining(call.result(), worker):
            time.sleep(POLL_SECONDS)
            call = wait_for(self._call())

    def wait_ready(self, timeout: float | None = None, *, model: str | None = None) -> None:
        """Wait until the model can answer, and raise if it never will. With a timeout, wait for the broker too."""
        wait = ReadinessWait(model, timeout)
        while not wait.is_over(wait_for(self._call(timeout=wait.call_timeout))):
            time.sleep(POLL_SECONDS)

    def close(self) -> None:
        """Cancel whatever is running, and disconnect."""
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, prompt: Prompt, keywords: GenerateKwargs, echo: bool = False) -> Reply:
        name, generation = self._start(prompt, keywords, echo=echo)
        try:
            return wait_for(generation).reply()
        finally:
            self._end(name, generation)

    def _embed(self, request: EmbeddingInput, model: str | None) -> list[list[float]]:
        wait = ReadinessWait(model, request.timeout, request.task)
        while not (served := wait.opened_model(wait_for(self._call(timeout=wait.call_timeout)))):
            time.sleep(POLL_SECONDS)
        with self._batch(request, served) as batch:
            changed = threading.Event()
            batch.on_change = changed.set
            while not batch.advance():
                changed.wait()
                changed.clear()
        return batch.vectors()


def wait_for(request: AnyRequest) -> AnyRequest:
    """Block until the request is over, and return it."""
    over = threading.Event()

    def on_change() -> None:
        if request.is_over:
            over.set()

    request.on_change = on_change
    if not request.is_over:
        over.wait()
    return request
