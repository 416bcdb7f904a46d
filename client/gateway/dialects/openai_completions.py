"""OpenAI's /v1/completions."""

import codecs
from typing import Any

from shardctl.client.core.generation import Generation
from shardctl.client.gateway.completion import ChoiceDelta, CompletionRequest, RequestContext
from shardctl.client.gateway.dialects import openai
from shardctl.client.gateway.handlers import Json, StreamedBody, new_id, parse_fields
from shardctl.client.keywords import GenerateKwargs, Prompt
from shardctl.shared.errors import InvalidRequestError

HARMLESS = openai.HARMLESS | {"best_of": 1, "suffix": ""}

_DEFAULT_MAX_TOKENS = 16


class _Request(openai.CompletionFields, kw_only=True):
    prompt: str | list[Any]
    echo: bool = False
    logprobs: int | None = None
    response_format: openai.ResponseFormat | None = None


async def complete(body: Json, conversation: RequestContext) -> Json | StreamedBody:
    request = parse_fields(_Request, body, HARMLESS)
    keywords = request.keywords() | GenerateKwargs(
        max_tokens=_DEFAULT_MAX_TOKENS if request.max_tokens is None else request.max_tokens,
        top_logprobs=request.logprobs,
        json_schema=request.response_format.to_schema() if request.response_format else None,
    )
    wants_logprobs = request.logprobs is not None
    ask = CompletionRequest(
        _prompts(request.prompt), keywords, request.n, request.echo, spell=request.echo or wants_logprobs
    )
    answer = await conversation.ask(request.model, ask)
    head = {"id": new_id("cmpl-"), "object": "text_completion", "created": answer.created, "model": answer.model}
    writers = [_Choice(transcript, request.echo, wants_logprobs) for transcript in answer.transcripts]
    if request.stream:
        return openai.stream(request, answer, head, lambda update: [writers[update.choice].next(update)], request.echo)
    await answer.replies()
    answer.changed.set()
    choices = [writers[update.choice].next(update) async for update in answer.updates()]
    return head | {"choices": choices, "usage": openai.usage(answer, request.n, request.echo)}


def _prompts(given: str | list[Any]) -> list[Prompt]:
    prompts: list[Any] = [given] if isinstance(given, str) or _is_ids(given) else given
    if not all(isinstance(prompt, str) or _is_ids(prompt) for prompt in prompts):
        raise InvalidRequestError("prompt must be a string, a list of token ids, or a list of either.")
    return prompts


def _is_ids(given: object) -> bool:
    return isinstance(given, list) and all(type(token) is int for token in given)


class _Choice:
    """An echo's tokens come without text, and its first not at all, so the prompt is put together from spellings."""

    def __init__(self, transcript: Generation, is_echoed: bool, wants_logprobs: bool) -> None:
        assert transcript.started
        self._opening = [transcript.started.spelling] * is_echoed
        self._echoes_left = len(transcript.started.prompt) * is_echoed
        self._wants_logprobs = wants_logprobs
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._offset = 0

    def next(self, update: ChoiceDelta) -> Json:
        opening, self._opening = self._opening, []
        spellings = [*opening, *(token.spellings[0] for token in update.tokens if token.spellings)]
        texts = list(map(self._utf8.decode, spellings))
        echoed = texts[: self._echoes_left]
        self._echoes_left -= len(echoed)
        logprobs = self._logprobs(update, texts, len(opening)) if self._wants_logprobs else None
        reason = update.reply.finish_reason if update.reply else None
        text = "".join(echoed) + update.text
        return {"index": update.choice, "text": text, "logprobs": logprobs, "finish_reason": reason}

    def _logprobs(self, update: ChoiceDelta, texts: list[str], unscored: int) -> Json:
        entries, offsets = openai.logprob_entries(update.tokens), []
        for text in texts:
            offsets.append(self._offset)
            self._offset += len(text)
        return {
            "tokens": texts,
            "token_logprobs": [None] * unscored + [entry["logprob"] for entry in entries],
            "top_logprobs": [None] * unscored + list(map(_by_token, entries)),
            "text_offset": offsets,
        }


def _by_token(entry: Json) -> dict[str, float]:
    """Best first, and then the token itself. Of two that are spelt alike, the better stays."""
    ranked: dict[str, float] = {}
    for each in (*entry["top_logprobs"], entry):
        ranked.setdefault(bytes(each["bytes"]).decode(errors="backslashreplace"), each["logprob"])
    return ranked
