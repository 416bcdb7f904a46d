"""What OpenAI's routes have in common, and its list of models."""

import time
from collections.abc import AsyncIterator, Callable
from typing import Literal

from msgspec import Struct

from shardctl.client.gateway.completion import ChoiceDelta, Completion, RequestContext
from shardctl.client.gateway.dialects.fields import first_given, sampling_keywords
from shardctl.client.gateway.errors import status_of
from shardctl.client.gateway.handlers import SSE, Json, StreamedBody, sse_event
from shardctl.client.keywords import GenerateKwargs
from shardctl.shared.errors import ContextLengthError, InvalidRequestError, ModelNotFoundError, ShardctlError
from shardctl.shared.protocol.messages import Token
from shardctl.shared.protocol.status import ModelStatus

STARTED_AT = int(time.time())  # stands in for the date of every model
UNSUPPORTED = {"best_of": 1, "use_beam_search": False, "stop_token_ids": None, "allowed_token_ids": None}

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ERROR_CODES = {ContextLengthError: "context_length_exceeded", ModelNotFoundError: "model_not_found"}


class StreamOptions(Struct):
    """A request's `stream_options`."""

    include_usage: bool | None = None  # in a last chunk
    continuous_usage_stats: bool | None = None  # in every chunk


class CompletionFields(Struct, kw_only=True):
    """The request fields that chat and text completions share."""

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
    # The rest are not OpenAI's, and are named as other local servers name them.
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    ignore_eos: bool | None = None
    cache_prompt: bool | None = None
    n_predict: int | None = None  # another name for max_tokens
    repeat_penalty: float | None = None  # another name for repetition_penalty
    speculate: bool | None = None  # ours

    def token_limit(self, default: int | None = None) -> int | None:
        """Return the limit under whichever name it was given. Other local servers take -1 for none."""
        limit = first_given(self.max_tokens, self.n_predict, default)
        return None if limit == -1 else limit

    def keywords(self) -> GenerateKwargs:
        if not all(token.isdecimal() and len(token) < 11 for token in self.logit_bias or ()):
            raise InvalidRequestError("The keys of logit_bias must be token ids.")
        return sampling_keywords(self.temperature, self.top_p, self.top_k) | GenerateKwargs(
            max_tokens=self.token_limit(),
            min_p=self.min_p,
            seed=self.seed,
            stop=self.stop or None,
            repetition_penalty=first_given(self.repetition_penalty, self.repeat_penalty),
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias={int(token): bias for token, bias in (self.logit_bias or {}).items()},
            ignore_eos=self.ignore_eos,
            prefix_cache=self.cache_prompt,
            speculate=self.speculate,
        )


class ResponseFormat(Struct):
    """The format that a request asks for: text, any JSON object, or JSON to a schema."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: Json | None = None  # Chat Completions nests the schema in here
    schema: Json | None = None  # and Responses has it here

    def to_schema(self) -> Json | None:
        if self.type == "text":
            return None
        schema: Json | None = self.schema if self.json_schema is None else self.json_schema.get("schema")
        if schema is not None:
            return schema
        if self.type == "json_schema":
            raise InvalidRequestError("A format of type json_schema needs a schema.")
        return {"type": "object"}


def error(failure: ShardctlError) -> Json:
    status = status_of(failure)
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": {"message": str(failure), "type": kind, "param": None, "code": _error_code(failure)}}


def _error_code(failure: ShardctlError) -> str | None:
    if status_of(failure) == 401:
        return "invalid_api_key"
    for kind, code in _ERROR_CODES.items():
        if isinstance(failure, kind):
            return code
    return None


def thinking(effort: str | None) -> bool | None:
    """Translate a reasoning effort into whether to think at all."""
    if effort is None:
        return None
    return effort not in ("none", "minimal")


def logprob_entries(tokens: list[Token]) -> list[Json]:
    """Return the tokens' log-probabilities as OpenAI and Ollama give them."""
    entries = []
    for token in tokens:
        spelling, *top_spellings = token.spellings
        top = [_logprob_entry(each, logprob) for each, (_, logprob) in zip(top_spellings, token.top, strict=True)]
        entries.append(_logprob_entry(spelling, token.logprob) | {"top_logprobs": top})
    return entries


def _logprob_entry(spelling: bytes, logprob: float) -> Json:
    return {
        "token": spelling.decode(errors="replace"),
        "logprob": max(logprob, -9999.0),  # JSON has no infinity
        "bytes": list(spelling),
    }


def usage(completion: Completion, choices: int, is_echoed: bool = False) -> Json:
    """Count the tokens so far. A prompt counts once, however many choices it has."""
    prompt_sizes = [len(completion.prompt_ids(choice)) for choice in range(len(completion.generations))]
    prompt_tokens = sum(prompt_sizes[::choices])
    generated = completion.tokens_so_far()
    if is_echoed:
        echoed = sum(size - 1 for size in prompt_sizes)  # a prompt's first token is not reported
        generated = max(generated - echoed, 0)
    cached = sum(each.finished.cached_tokens for each in completion.generations[::choices] if each.finished)
    finished = [each.finished for each in completion.generations if each.finished]
    accepted = sum(each.accepted_tokens for each in finished)
    rejected = sum(each.drafted_tokens for each in finished) - accepted
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": generated,
        "total_tokens": prompt_tokens + generated,
        "prompt_tokens_details": {"cached_tokens": cached},
        "completion_tokens_details": {"accepted_prediction_tokens": accepted, "rejected_prediction_tokens": rejected},
    }


def stream(
    request: CompletionFields,
    completion: Completion,
    head: Json,
    write_choices: Callable[[ChoiceDelta], list[Json]],
    is_echoed: bool = False,
) -> StreamedBody:
    """Stream a completion, with a chunk for each entry that `write_choices` makes of a delta."""
    options = request.stream_options or StreamOptions()

    async def chunks() -> AsyncIterator[bytes]:
        async for delta in completion.deltas():
            counts = {"usage": usage(completion, request.n, is_echoed)} if options.continuous_usage_stats else {}
            yield b"".join(sse_event(head | {"choices": [choice]} | counts) for choice in write_choices(delta))
        if options.include_usage:
            yield sse_event(head | {"choices": [], "usage": usage(completion, request.n, is_echoed)})
        yield b"data: [DONE]\n\n"

    return StreamedBody(SSE, chunks(), lambda failure: sse_event(error(failure)))


async def models(body: Json, context: RequestContext) -> Json:
    """List the models, with Anthropic's fields too, since its clients ask at the same path."""
    status = await context.client.recent_status()
    entries = []
    for served in status.models:
        if served.state != "failed":
            entries += [_model_entry(served) | {"id": name} for name in (served.id, *_further_names(served))]
    return {
        "object": "list",
        "data": entries,
        "has_more": False,
        "first_id": entries[0]["id"] if entries else None,
        "last_id": entries[-1]["id"] if entries else None,
    }


async def model(body: Json, context: RequestContext) -> Json:
    return _model_entry(await context.client.model(body["model"]))


def timestamp(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def _further_names(served: ModelStatus) -> list[str]:
    """Those from `load --name`, and not the ways in which its path was typed."""
    return [name for name in served.other_names if served.options and name in served.options.names]


def _model_entry(served: ModelStatus) -> Json:
    return {
        "id": served.id,
        "object": "model",
        "created": STARTED_AT,
        "owned_by": "shardctl",
        "max_model_len": served.context,
        "task": served.task,
        "can_see": served.can_see,
        # Anthropic's fields
        "type": "model",
        "display_name": served.id,
        "lifecycle": "active",
        "max_input_tokens": served.context,
        "created_at": timestamp(STARTED_AT),
    }
