"""Answers one line, and tells its own faults from the cluster's."""

import asyncio
import hashlib
from contextlib import closing
from dataclasses import replace
from typing import NoReturn

from shardctl.cli.batch.bodies import request_of
from shardctl.cli.batch.cluster import BatchClient
from shardctl.cli.batch.display import BatchDisplay
from shardctl.cli.batch.prompts import PromptLine
from shardctl.cli.options import AnswerOptions
from shardctl.client.core.generation import Generation
from shardctl.client.gateway.completion import Completion, CompletionRequest, RequestContext, ends_in_tool_calls
from shardctl.client.gateway.dialects.fields import non_empty
from shardctl.client.gateway.dialects.openai import logprob_entries
from shardctl.client.gateway.handlers import Json
from shardctl.client.keywords import GenerateKwargs
from shardctl.shared.errors import ContextLengthError, InvalidRequestError, OverloadedError, RequestCancelledError

_RETRY_SECONDS = 1.0
_SEED_BYTES = 6  # so that every reader of JSON keeps a seed exact


def line_seed(seed: int, number: int) -> int:
    """Unlike their sum, a hash gives two batches with neighbouring seeds nothing in common."""
    return int.from_bytes(hashlib.sha256(f"{seed} {number}".encode()).digest()[:_SEED_BYTES])


class _LineContext(RequestContext):
    """One line's use of the cluster. It fills in what the line leaves open, and keeps the completion."""

    completion: Completion

    def __init__(self, client: BatchClient, defaults: GenerateKwargs) -> None:
        super().__init__(client, user="batch", operator=_no_operator)
        self._defaults = defaults

    async def complete(self, model: str | None, request: CompletionRequest) -> Completion:
        if len(request.prompts) > 1:
            raise InvalidRequestError("A line may have only one prompt.")
        own = {name: value for name, value in request.keywords.items() if value is not None}
        keywords: GenerateKwargs = self._defaults | own  # type: ignore[assignment]
        self.completion = await super().complete(model, replace(request, keywords=keywords))
        return self.completion


async def _no_operator() -> NoReturn:
    raise InvalidRequestError("A batch gives no operator's commands.")


class LineAnswerer:
    """Makes the result of each line. Nothing in it depends on when, or beside what, the line was answered."""

    def __init__(self, client: BatchClient, options: AnswerOptions, display: BatchDisplay) -> None:
        self._client = client
        self._options = options
        self._display = display

    async def result_of(self, line: PromptLine) -> Json:
        """Return the answer, or the `error` of a line that is bad or was cancelled. Raise if the cluster fails."""
        while True:
            try:
                return await self._answer(line)
            except OverloadedError as error:
                self._display.note(f"Waiting: {error}")
                await asyncio.sleep(_RETRY_SECONDS)
            except (InvalidRequestError, RequestCancelledError) as error:
                if isinstance(error, ContextLengthError):
                    await self._client.check_contexts()
                return {"error": str(error)}

    async def _answer(self, line: PromptLine) -> Json:
        handler, body = request_of(line, self._options)
        defaults = self._options.keywords()
        if self._options.seed is not None:
            defaults["seed"] = line_seed(self._options.seed, line.number)
        with closing(_LineContext(self._client, defaults)) as context:
            await handler(body, context)
        for name in context.ignored_fields:
            self._display.note(f"The field {name!r:.80} has no effect.")
        generations = context.completion.generations
        self._client.check_version(generations[0])
        choices = [self._choice(generation) for generation in generations]
        usage = {
            "prompt_tokens": len(context.completion.prompt_ids()),
            "completion_tokens": context.completion.tokens_so_far(),
        }
        extras = non_empty(other_choices=choices[1:], dropped_messages=context.dropped_messages)
        return choices[0] | extras | {"usage": usage, "model": context.completion.model}

    def _choice(self, generation: Generation) -> Json:
        reply = generation.reply()
        calls = [{"name": call.name, "arguments": call.arguments} for call in reply.tool_calls]  # their ids are random
        choice = {"text": reply.text} | non_empty(thinking=reply.thinking, tool_calls=calls)
        choice["finish_reason"] = "tool_calls" if ends_in_tool_calls(reply) else reply.finish_reason
        if generation.options.seed is not None:
            choice["seed"] = generation.options.seed
        if generation.options.spell:
            choice["logprobs"] = logprob_entries(generation.tokens)
        if self._options.json:
            choice |= {"tokens": reply.tokens, "token_logprobs": reply.logprobs}
        return choice
