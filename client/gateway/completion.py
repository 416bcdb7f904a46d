"""The one request that every dialect translates to, and its answer as it arrives."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

from shardctl.client.asynchronous import from_any_thread
from shardctl.client.core.generation import Generation
from shardctl.client.embedding import EmbeddingBatch, EmbeddingInput
from shardctl.client.gateway.client import GatewayClient
from shardctl.client.gateway.tool_results import with_readable_results
from shardctl.client.keywords import GenerateKwargs, Prompt
from shardctl.client.replies import Reply, ToolCall
from shardctl.client.truncation import Chat, drop_oldest_turns, prompt_limit
from shardctl.shared.byte_sizes import format_bytes
from shardctl.shared.errors import ContextLengthError, InvalidRequestError
from shardctl.shared.protocol.codec import MAX_PICTURE_BYTES
from shardctl.shared.protocol.messages import Token
from shardctl.shared.protocol.pictures import has_pictures, take_pictures
from shardctl.shared.protocol.status import ModelStatus

MAX_CHOICES = 128
MAX_TEXTS = 8192  # to embed or to rerank

# Each choice carries its own copy of the prompt, so only this much of one request waits for the broker at a time.
_MAX_STARTING_CHOICES = 16
_MAX_STARTING_BYTES = 256_000

# Only one thread, since the event loop takes turns with each for the interpreter's lock.
_BASE64_THREAD = ThreadPoolExecutor(max_workers=1, thread_name_prefix="base64")


@dataclass(frozen=True, kw_only=True)
class CompletionRequest:
    """What an HTTP request asks of a model, in no API's own terms."""

    prompts: Sequence[Prompt]
    keywords: GenerateKwargs
    choices: int = 1  # how many answers to sample for each prompt
    echo: bool = False  # report the prompt's tokens first
    spell: bool = False  # send each token's bytes, for logprobs
    continues: bool = False  # go on with the last message


@dataclass(frozen=True, kw_only=True)
class ChoiceDelta:
    """All that one choice has gained since its previous delta."""

    choice: int
    tokens: list[Token]
    thinking: str
    text: str
    tool_calls: list[ToolCall]
    reply: Reply | None  # the whole answer, in the choice's last delta


@dataclass
class Completion:
    """The answer to a `CompletionRequest`, while it arrives."""

    model: str
    generations: list[Generation]  # one for each choice, prompt by prompt
    changed: asyncio.Event  # set when any of them has something new
    created: int = field(default_factory=lambda: int(time.time()))

    async def deltas(self) -> AsyncIterator[ChoiceDelta]:
        """Yield deltas until every choice has ended. Tokens that arrive while one is being sent share the next."""
        tokens_seen = dict.fromkeys(range(len(self.generations)), 0)  # for each choice that has not ended
        self.changed.set()  # for what has arrived already
        while tokens_seen:
            await self.changed.wait()
            self.changed.clear()
            for choice, start in list(tokens_seen.items()):
                generation = self.generations[choice]
                events, is_last = generation.events_after(start)
                if not events:
                    continue
                new_tokens = len(events) - 1 if is_last else len(events)  # the closing event has no token
                tokens_seen[choice] += new_tokens
                yield ChoiceDelta(
                    choice=choice,
                    tokens=generation.tokens[start : start + new_tokens],
                    thinking="".join(event.thinking for event in events),
                    text="".join(event.text for event in events),
                    tool_calls=[call for event in events for call in event.tool_calls],
                    reply=events[-1].reply,
                )
                if is_last:
                    del tokens_seen[choice]
                elif generation.is_over:
                    self.changed.set()  # its end, or its error, is still to be read

    async def replies(self) -> list[Reply]:
        """Wait until every choice has ended."""
        while not all(generation.finished for generation in self.generations):
            await _next_change(self.generations, self.changed)
        return [generation.reply() for generation in self.generations]

    def tokens_so_far(self) -> int:
        return sum(len(generation.tokens) for generation in self.generations)

    def prompt_ids(self, choice: int = 0) -> tuple[int, ...]:
        started = self.generations[choice].started
        return started.prompt if started else ()


class RequestContext:
    """One HTTP request's use of the cluster. Closing it cancels whatever still runs."""

    def __init__(self, client: GatewayClient, user: str, operator: Callable[[], Awaitable[GatewayClient]]) -> None:
        self.client = client
        self.operator = operator  # gives the client for an operator's commands, or raises if the caller is none
        self._user = user
        self.ignored_fields: list[str] = []  # the paths of the fields that had no effect
        self.dropped_messages = 0  # how many of a chat's oldest did not fit the context
        self._generations: dict[str, Generation] = {}  # by request id

    async def complete(self, model: str | None, request: CompletionRequest) -> Completion:
        """Like `start`, with a model that generates, by its name."""
        if not 1 <= request.choices * len(request.prompts) <= MAX_CHOICES:
            raise InvalidRequestError(f"The number of prompts times n must be between 1 and {MAX_CHOICES}.")
        return await self.start(await self.client.ready_model(model), request)

    async def start(self, served: ModelStatus, request: CompletionRequest) -> Completion:
        """Start every choice, and return once the broker has taken them, so that a refusal can be an HTTP status."""
        seed = request.keywords.get("seed")
        group = secrets.token_hex(8) if request.choices * len(request.prompts) > 1 else None
        changed = asyncio.Event()
        for given in request.prompts:
            prompt, pictures = await _prompt_and_pictures(given, served.can_see)
            _check_picture_copies(pictures, request.choices)
            for choice in range(request.choices):
                while self._must_wait_to_start():
                    await _next_change(list(self._generations.values()), changed)
                keywords = request.keywords | {"model": served.id, "seed": None if seed is None else seed + choice}
                name, generation = self.client.start(
                    prompt,
                    keywords,
                    echo=request.echo,
                    spell=request.spell,
                    continues=request.continues,
                    user=self._user,
                    group=group,
                    pictures=pictures,
                )
                self._generations[name] = generation
                generation.on_start = generation.on_change = from_any_thread(changed.set)
        generations = list(self._generations.values())
        while not all(generation.started for generation in generations):
            await _next_change(generations, changed)
        return Completion(served.id, generations, changed)

    async def complete_truncating(self, model: str | None, request: CompletionRequest, chat: Chat) -> Completion:
        """Like `complete` for a request whose prompt is `chat`, but drop its oldest turns if it is past the context."""
        try:
            return await self.complete(model, request)
        except ContextLengthError:
            self.close()
        served = await self.client.ready_model(model)
        limit = prompt_limit(served.context or 0, request.keywords.get("max_tokens"))

        async def fits(shorter: Chat) -> bool:
            count_only = CompletionRequest(prompts=[shorter], keywords=request.keywords | {"max_tokens": 0})
            with closing(self.another()) as probe:
                try:
                    counted = await probe.complete(served.id, count_only)
                except ContextLengthError:
                    return False
                return len(counted.prompt_ids()) <= limit

        kept = await drop_oldest_turns(chat, fits)
        completion = await self.complete(served.id, replace(request, prompts=[kept]))
        self.dropped_messages = len(chat) - len(kept)
        return completion

    async def embed(self, model: str | None, request: EmbeddingInput) -> EmbeddingBatch:
        """Return once every text has its vector. Cancelling this cancels those that have none yet."""
        check_text_count(len(request.texts))
        served = await self.client.ready_model(model, request.task)
        return await self.client.run_batch(request, served, self._user)

    def another(self) -> "RequestContext":
        """A context of the same caller, for work that is to end sooner than this one's."""
        return RequestContext(self.client, self._user, self.operator)

    def close(self) -> None:
        for name, generation in self._generations.items():
            self.client.end(name, generation)
            if generation.error:  # its traceback leads back to it, and that cycle would keep the prompt in memory
                generation.error.__traceback__ = None
        self._generations.clear()

    def _must_wait_to_start(self) -> bool:
        sizes = [generation.unanswered_bytes for generation in self._generations.values() if not generation.started]
        return len(sizes) >= _MAX_STARTING_CHOICES or sum(sizes) >= _MAX_STARTING_BYTES


def check_text_count(count: int) -> None:
    if count > MAX_TEXTS:
        raise InvalidRequestError(
            f"The request has {count:,} texts, and the limit is {MAX_TEXTS:,}. Send them in parts."
        )


async def _prompt_and_pictures(prompt: Prompt, can_see: bool) -> tuple[Prompt, tuple[bytes, ...]]:
    """Take a chat's pictures out in a thread, so that other users' streams go on meanwhile."""
    if not (isinstance(prompt, list) and prompt and isinstance(prompt[0], dict)):
        return prompt, ()
    chat = with_readable_results(prompt, can_see)
    if not has_pictures(chat):
        return chat, ()
    return await asyncio.get_running_loop().run_in_executor(_BASE64_THREAD, take_pictures, chat)


def _check_picture_copies(pictures: Sequence[bytes], choices: int) -> None:
    """Each choice sends the broker its own copy of the pictures."""
    size = sum(map(len, pictures))
    if size <= MAX_PICTURE_BYTES < choices * size:
        raise InvalidRequestError(
            f"The pictures take {format_bytes(size)}, and n times that is over the limit of "
            f"{format_bytes(MAX_PICTURE_BYTES)}. Lower n."
        )


def ends_in_tool_calls(reply: Reply) -> bool:
    return bool(reply.tool_calls) and reply.finish_reason == "stop" and reply.matched_stop is None


def parse_arguments(call: ToolCall) -> dict[str, Any] | None:
    """Return a tool call's arguments as an object, or None if they were cut short."""
    try:
        return dict(json.loads(call.arguments))
    except (ValueError, RecursionError):
        return None


async def _next_change(generations: list[Generation], changed: asyncio.Event) -> None:
    for generation in generations:
        if generation.error:
            raise generation.error
    await changed.wait()
    changed.clear()
