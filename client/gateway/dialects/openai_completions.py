"""OpenAI's /v1/completions."""

import codecs
from typing import Any

from shardctl.client.core.generation import Generation
from shardctl.client.gateway.completion import ChoiceDelta, CompletionRequest, RequestContext
from shardctl.client.gateway.dialects import openai
from shardctl.client.gateway.dialects.fields import new_id, parse_fields
from shardctl.client.gateway.handlers import Json, StreamedBody
from shardctl.client.keywords import GenerateKwargs, Prompt
from shardctl.shared.errors import InvalidRequestError

_DEFAULT_MAX_TOKENS = 16


class _Request(openai.CompletionFields, kw_only=True):
    prompt: str | list[Any]
    suffix: str = ""
    echo: bool = False
    logprobs: int | None = None
    response_format: openai.ResponseFormat | None = None


async def complete(body: Json, context: RequestContext) -> Json | StreamedBody:
    request = parse_fields(_Request, body, context, openai.UNSUPPORTED)
    if request.suffix and request.echo:
        raise InvalidRequestError("suffix and echo cannot be used together.")
    keywords = request.keywords() | GenerateKwargs(
        max_tokens=request.token_limit(_DEFAULT_MAX_TOKENS),
        top_logprobs=request.logprobs,
        suffix=request.suffix,
        json_schema=request.response_format.to_schema() if request.response_format else None,
    )
    wants_logprobs = request.logprobs is not None
    translated = CompletionRequest(
        prompts=_prompts(request.prompt),
        keywords=keywords,
        choices=request.n,
        echo=request.echo,
        spell=request.echo or wants_logprobs,
    )
    completion = await context.complete(request.model, translated)
    head = {
        "id": new_id("cmpl-"),
        "object": "text_completion",
        "created": completion.created,
        "model": completion.model,
    }
    writers = [_ChoiceWriter(generation, request.echo, wants_logprobs) for generation in completion.generations]

    def write(delta: ChoiceDelta) -> Json:
        return writers[delta.choice].write(delta)

    if request.stream:
        return openai.stream(request, completion, head, lambda delta: [write(delta)], request.echo)
    await completion.replies()  # after which each choice comes as a single delta
    choices = [write(delta) async for delta in completion.deltas()]
    return head | {"choices": choices, "usage": openai.usage(completion, request.n, request.echo)}


def _prompts(given: str | list[Any]) -> list[Prompt]:
    prompts: list[Any] = [given] if isinstance(given, str) or _is_token_ids(given) else given
    if not all(isinstance(prompt, str) or _is_token_ids(prompt) for prompt in prompts):
        raise InvalidRequestError("prompt must be a string, a list of token ids, or a list of either.")
    return prompts


def _is_token_ids(given: object) -> bool:
    return isinstance(given, list) and all(type(token) is int for token in given)


class _ChoiceWriter:
    """Writes one choice, delta by delta.

    An echoed prompt is rebuilt from its tokens' bytes. The broker sends those tokens without text, and for the first,
    which has no log-probability, it sends only the bytes, in `Started`.
    """

    def __init__(self, generation: Generation, is_echoed: bool, wants_logprobs: bool) -> None:
        assert generation.started
        self._unscored = [generation.started.spelling] if is_echoed else []  # the first token, until it is written
        self._echoes_left = len(generation.started.prompt) if is_echoed else 0
        self._wants_logprobs = wants_logprobs
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._offset = 0  # of the next token in the text

    def write(self, delta: ChoiceDelta) -> Json:
        unscored, self._unscored = self._unscored, []
        spellings = unscored + [token.spellings[0] for token in delta.tokens if token.spellings]
        texts = [self._utf8.decode(spelling) for spelling in spellings]
        echoed = texts[: self._echoes_left]
        self._echoes_left -= len(echoed)
        return {
            "index": delta.choice,
            "text": "".join(echoed) + delta.text,
            "logprobs": self._logprobs(delta, texts, len(unscored)) if self._wants_logprobs else None,
            "finish_reason": delta.reply.finish_reason if delta.reply else None,
        }

    def _logprobs(self, delta: ChoiceDelta, texts: list[str], unscored_count: int) -> Json:
        offsets = []
        for text in texts:
            offsets.append(self._offset)
            self._offset += len(text)
        entries = openai.logprob_entries(delta.tokens)
        return {
            "tokens": texts,
            "token_logprobs": [None] * unscored_count + [entry["logprob"] for entry in entries],
            "top_logprobs": [None] * unscored_count + [_top_logprobs(entry) for entry in entries],
            "text_offset": offsets,
        }


def _top_logprobs(entry: Json) -> dict[str, float]:
    """Map texts to log-probabilities: best first, then the chosen token. Of two with one text, the better stays."""
    ranked: dict[str, float] = {}
    for each in (*entry["top_logprobs"], entry):
        ranked.setdefault(bytes(each["bytes"]).decode(errors="backslashreplace"), each["logprob"])
    return ranked
