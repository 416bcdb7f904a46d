"""The one request that every dialect translates to, and its answer as it comes."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from shardctl.client.asynchronous import from_any_thread
from shardctl.client.core.generation import Generation
from shardctl.client.gateway.client_pool import GatewayClient
from shardctl.client.keywords import GenerateKwargs, Prompt
from shardctl.client.replies import Reply, ToolCall
from shardctl.shared.errors import InvalidRequestError
from shardctl.shared.protocol.messages import Token

MAX_CHOICES = 128


@dataclass(frozen=True)
class CompletionRequest:
    """`choices` answers are sampled for each prompt. `spell` brings the bytes of tokens, for logprobs."""

    prompts: Sequence[Prompt]
    keywords: GenerateKwargs
    choices: int = 1
    echo: bool = False
    spell: bool = False
    continues: bool = False


@dataclass(frozen=True)
class ChoiceDelta:
    """All that one choice has gained since its last update. Its last has the `reply`."""

    choice: int
    tokens: list[Token]
    thinking: str
    text: str
    calls: list[ToolCall]
    reply: Reply | None


@dataclass
class Completion:
    model: str
    transcripts: list[Generation]
    changed: asyncio.Event
    created: int = field(default_factory=lambda: int(time.time()))

    async def updates(self) -> AsyncIterator[ChoiceDelta]:
        """Tokens that arrive while the last are being sent come together."""
        seen = dict.fromkeys(range(len(self.transcripts)), 0)
        while seen:
            await self.changed.wait()
            self.changed.clear()
            for choice, start in list(seen.items()):
                transcript = self.transcripts[choice]
                events, is_last = transcript.events_after(start)
                if not events:
                    continue
                seen[choice] += len(events) - is_last
                tokens = transcript.tokens[start : seen[choice]]
                thinking, text = "".join(e.thinking for e in events), "".join(e.text for e in events)
                yield ChoiceDelta(
                    choice, tokens, thinking, text, [c for e in events for c in e.tool_calls], events[-1].reply
                )
                if is_last:
                    del seen[choice]
                elif transcript.is_over:
                    self.changed.set()

    async def replies(self) -> list[Reply]:
        while not all(transcript.finished for transcript in self.transcripts):
            await _next_change(self.transcripts, self.changed)
        return [transcript.reply() for transcript in self.transcripts]

    def tokens_so_far(self) -> int:
        return sum(len(transcript.tokens) for transcript in self.transcripts)

    def prompt_ids(self, choice: int = 0) -> tuple[int, ...]:
        started = self.transcripts[choice].started
        return started.prompt if started else ()


class RequestContext:
    """One HTTP request's use of the cluster. Closing it cancels whatever still runs."""

    def __init__(self, cluster: GatewayClient) -> None:
        self.cluster = cluster
        self._begun: list[tuple[str, Generation]] = []

    async def ask(self, model: str | None, ask: CompletionRequest) -> Completion:
        """Returns once the broker has taken every prompt, so that a refusal can still be an HTTP status."""
        if not 1 <= ask.choices * len(ask.prompts) <= MAX_CHOICES:
            raise InvalidRequestError(f"The prompts times n must be between 1 and {MAX_CHOICES}.")
        id, seed, changed = (await self.cluster.ready_model(model)).id, ask.keywords.get("seed"), asyncio.Event()
        for prompt in ask.prompts:
            for choice in range(ask.choices):
                keywords = ask.keywords | {"model": id, "seed": None if seed is None else seed + choice}
                name, begun = self.cluster.begin(
                    prompt, keywords, echo=ask.echo, spell=ask.spell, continues=ask.continues
                )
                self._begun.append((name, begun))
                begun.on_start = begun.on_change = from_any_thread(changed.set)
        transcripts = [transcript for _, transcript in self._begun]
        while not all(transcript.started for transcript in transcripts):
            await _next_change(transcripts, changed)
        changed.set()
        return Completion(id, transcripts, changed)

    def close(self) -> None:
        for begun in self._begun:
            self.cluster.end(*begun)


def ends_in_tool_calls(reply: Reply) -> bool:
    return bool(reply.tool_calls) and reply.finish_reason == "stop" and reply.matched_stop is None


def parse_arguments(call: ToolCall) -> dict[str, Any] | None:
    """None if they were cut short."""
    try:
        return dict(json.loads(call.arguments))
    except (ValueError, RecursionError):
        return None


async def _next_change(transcripts: list[Generation], changed: asyncio.Event) -> None:
    if error := next(filter(None, (transcript.error for transcript in transcripts)), None):
        raise error
    await changed.wait()
    changed.clear()
