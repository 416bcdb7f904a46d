"""What OpenAI's routes have in common, and its list of models."""

import time
from collections.abc import AsyncIterator, Callable
from typing import Literal

from msgspec import Struct

from shardctl.client.gateway.completion import ChoiceDelta, Completion, RequestContext
from shardctl.client.gateway.errors import status_of
from shardctl.client.gateway.handlers import SSE, Json, StreamedBody, spelt, sse_event, without_effect
from shardctl.client.keywords import GenerateKwargs
from shardctl.shared.errors import ContextLengthError, InvalidRequestError, ModelNotFoundError, ShardctlError
from shardctl.shared.protocol.messages import Token
from shardctl.shared.protocol.status import ModelStatus

STARTED = int(time.time())
HARMLESS = without_effect(
    "user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "prompt_cache_retention"
)

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_CODES = {ContextLengthError: "context_length_exceeded", ModelNotFoundError: "model_not_found"}


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class CompletionFields(Struct, kw_only=True):
    """The fields of chat and text completions alike. From `top_k` on, they are as other local servers have them."""

    model: str | None = None
    max_tokens: int | None = None
    n: int = 1
    stream: bool = False
    stream_options: StreamOptions | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    ignore_eos: bool | None = None
    cache_prompt: bool | None = None

    def keywords(self) -> GenerateKwargs:
        if not all(token.isdecimal() and len(token) < 11 for token in self.logit_bias or ()):
            raise InvalidRequestError("The keys of logit_bias must be token ids.")
        return GenerateKwargs(
            max_tokens=self.max_tokens,
            temperature=0 if self.top_p == 0 else self.temperature,
            top_p=self.top_p or None,
            top_k=None if self.top_k == -1 else self.top_k,
            min_p=self.min_p,
            seed=self.seed,
            stop=self.stop or None,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias={int(token): bias for token, bias in (self.logit_bias or {}).items()},
            ignore_eos=self.ignore_eos,
            prefix_cache=self.cache_prompt,
        )


class ResponseFormat(Struct):
    """Chat nests the schema in `json_schema`, and Responses does not."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: Json | None = None
    schema: Json | None = None

    def to_schema(self) -> Json | None:
        schema: Json | None = self.schema if self.json_schema is None else self.json_schema.get("schema")
        if self.type == "json_schema" and schema is None:
            raise InvalidRequestError("A format of type json_schema needs a schema.")
        return None if self.type == "text" else {"type": "object"} if schema is None else schema


def error(failure: ShardctlError) -> Json:
    status = status_of(failure)
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    code = "invalid_api_key" if status == 401 else next((c for k, c in _CODES.items() if isinstance(failure, k)), None)
    return {"error": {"message": str(failure), "type": kind, "param": None, "code": code}}


def thinking(effort: str | None) -> bool | None:
    return None if effort is None else effort not in ("none", "minimal")


def logprob_entries(tokens: list[Token]) -> list[Json]:
    return [
        spelt(token.spellings[0], token.logprob)
        | {"top_logprobs": [spelt(s, logprob) for s, (_, logprob) in zip(token.spellings[1:], token.top, strict=True)]}
        for token in tokens
    ]


def usage(answer: Completion, choices: int, is_echoed: bool = False) -> Json:
    """A prompt counts once, however many choices it has."""
    sizes = [len(answer.prompt_ids(choice)) for choice in range(len(answer.transcripts))]
    prompt = sum(sizes[::choices])
    completion = max(answer.tokens_so_far() - is_echoed * (sum(sizes) - len(sizes)), 0)
    cached = sum(each.finished.cached_tokens for each in answer.transcripts[::choices] if each.finished)
    counts = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
    return counts | {"prompt_tokens_details": {"cached_tokens": cached}}


def stream(
    request: CompletionFields,
    answer: Completion,
    head: Json,
    choices: Callable[[ChoiceDelta], list[Json]],
    is_echoed: bool = False,
) -> StreamedBody:
    """A chunk for each of the `choices` that an update makes."""
    options = request.stream_options or StreamOptions()

    async def chunks() -> AsyncIterator[bytes]:
        async for update in answer.updates():
            counted = {"usage": usage(answer, request.n, is_echoed)} if options.continuous_usage_stats else {}
            yield b"".join(sse_event(head | {"choices": [choice]} | counted) for choice in choices(update))
        if options.include_usage:
            yield sse_event(head | {"choices": [], "usage": usage(answer, request.n, is_echoed)})
        yield b"data: [DONE]\n\n"

    return StreamedBody(SSE, chunks(), lambda failure: sse_event(error(failure)))


async def models(body: Json, conversation: RequestContext) -> Json:
    """With Anthropic's fields too, since its clients ask at the same path."""
    listed = [_described(each) for each in (await conversation.cluster.recent_status()).models]
    first, last = (listed[0]["id"], listed[-1]["id"]) if listed else (None, None)
    return {"object": "list", "data": listed, "has_more": False, "first_id": first, "last_id": last}


async def model(body: Json, conversation: RequestContext) -> Json:
    return _described(await conversation.cluster.model(body["model"]))


def timestamp(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def _described(served: ModelStatus) -> Json:
    own = {
        "id": served.id,
        "object": "model",
        "created": STARTED,
        "owned_by": "shardctl",
        "max_model_len": served.context,
    }
    return own | {"type": "model", "display_name": served.id, "created_at": timestamp(STARTED)}
