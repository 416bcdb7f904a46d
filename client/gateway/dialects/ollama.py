"""Ollama's /api/chat and /api/generate."""

import time
from collections.abc import AsyncIterator, Callable
from typing import Annotated, Literal

from msgspec import Meta, Struct

from shardctl.client.gateway.completion import Completion, CompletionRequest, RequestContext, parse_arguments
from shardctl.client.gateway.dialects.fields import effort_kwargs, non_empty, parse_fields, sampling_keywords
from shardctl.client.gateway.dialects.openai import logprob_entries, timestamp
from shardctl.client.gateway.handlers import NDJSON, Json, StreamedBody, ndjson_line
from shardctl.client.keywords import GenerateKwargs, Prompt
from shardctl.client.replies import Reply
from shardctl.shared.durations import parse_keep_alive
from shardctl.shared.errors import InvalidRequestError, ShardctlError
from shardctl.shared.protocol.status import ModelStatus

# The release of Ollama whose API this is: the first with logprobs. Clients choose their features by it.
_API_VERSION = "0.12.11"

_UNSUPPORTED = dict.fromkeys(("context", "template"))
_UNSUPPORTED_OPTIONS = {"typical_p": 1}

_WHOLE_CONTEXT = 2**31 - 1  # as a penalty window

# Writes text, thinking and tool calls into the fields that one of the two routes has for them.
_ContentWriter = Callable[[str, str, list[Json]], Json]


class _Options(Struct):
    num_predict: int = -1
    seed: int = -1
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    stop: list[str] | None = None
    repeat_penalty: float | None = None
    repeat_last_n: Annotated[int, Meta(ge=-1, le=_WHOLE_CONTEXT)] = 64
    presence_penalty: float | None = None
    frequency_penalty: float | None = None


class _Request(Struct, kw_only=True):
    model: str | None = None
    stream: bool = True
    format: Literal["", "json"] | Json = ""
    options: Json = {}
    think: bool | str | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    keep_alive: float | str | None = None


class _ChatRequest(_Request, kw_only=True):
    messages: list[Json] = []
    tools: list[Json] = []
    truncate: bool = True


class _GenerateRequest(_Request, kw_only=True):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    raw: bool = False
    images: list[str] = []


def error(failure: ShardctlError) -> Json:
    return {"error": str(failure)}


def streamed(lines: AsyncIterator[Json], filler: Callable[[], Json] | None = None) -> StreamedBody:
    """`filler` makes a line that says nothing, for a long silence."""
    return StreamedBody(
        NDJSON,
        chunks=(ndjson_line(line) async for line in lines),
        error_chunk=lambda failure: ndjson_line(error(failure)),
        filler=(lambda: ndjson_line(filler())) if filler else None,
    )


def keep_alive_seconds(given: float | str | None, model: ModelStatus, context: RequestContext) -> float | None:
    """None leaves it to the model. It has no effect on one that is always placed."""
    if given is None:
        return None
    seconds = parse_keep_alive(given)
    if not model.on_demand:
        context.ignored_fields.append("keep_alive")
    return seconds


async def chat(body: Json, context: RequestContext) -> Json | StreamedBody:
    request = parse_fields(_ChatRequest, body, context, _UNSUPPORTED | {"images": None})
    request.messages = [_past_message(message) for message in request.messages]
    model = await context.client.ready_model(request.model)
    return await _respond(request, model, request.messages, {"tools": request.tools}, _chat_content, context)


async def generate(body: Json, context: RequestContext) -> Json | StreamedBody:
    request = parse_fields(_GenerateRequest, body, context, _UNSUPPORTED)
    is_empty = not (request.prompt or request.suffix or request.images)  # `ollama stop` sends this for any model
    model = await context.client.ready_model(request.model, None if is_empty and request.model else "generate")
    if request.suffix and request.system:
        context.ignored_fields.append("system")
    prompt = _prompt(request, model)
    return await _respond(request, model, prompt, {"suffix": request.suffix}, _generate_content, context)


async def version(body: Json, context: RequestContext) -> Json:
    return {"version": _API_VERSION}


def _chat_content(text: str, thinking: str, calls: list[Json]) -> Json:
    return {"message": {"role": "assistant", "content": text} | non_empty(thinking=thinking, tool_calls=calls)}


def _generate_content(text: str, thinking: str, calls: list[Json]) -> Json:
    return {"response": text} | non_empty(thinking=thinking)


def _past_message(message: Json) -> Json:
    content = message.get("content") or ""
    images = message.get("images")
    if not images:
        return message | {"content": content}
    if not isinstance(images, list):
        raise InvalidRequestError("The images of a message must be a list of strings in base64.")
    pictures = [{"type": "image", "source": {"data": image}} for image in images]
    texts = [content] if content else []
    # A tool's text says what its pictures are. A user's asks about them, and models are trained with it last.
    parts = texts + pictures if message.get("role") == "tool" else pictures + texts
    return message | {"content": parts, "images": None}


def _prompt(request: _GenerateRequest, model: ModelStatus) -> Prompt:
    if request.images:
        if request.raw or request.suffix:
            raise InvalidRequestError("images need the chat template, which raw and suffix turn off.")
    elif request.raw or request.suffix or not request.prompt:
        return request.prompt
    elif not model.has_chat_template:
        return f"{request.system}\n\n{request.prompt}" if request.system else request.prompt
    question = _past_message({"role": "user", "content": request.prompt, "images": request.images})
    if request.system:
        return [{"role": "system", "content": request.system}, question]
    return [question]


async def _respond(
    request: _Request,
    model: ModelStatus,
    prompt: Prompt,
    route_keywords: GenerateKwargs,
    write_content: _ContentWriter,
    context: RequestContext,
) -> Json | StreamedBody:
    started_ns = time.perf_counter_ns()
    keep_alive = keep_alive_seconds(request.keep_alive, model, context)

    def blank() -> Json:
        return _head(request.model or model.id) | write_content("", "", []) | {"done": False}

    if not prompt and not route_keywords.get("suffix"):  # how clients have a model loaded or unloaded
        await context.client.keep(model, keep_alive)
        return blank() | {"done": True, "done_reason": "unload" if keep_alive == 0 else "load"}
    keywords = _keywords(request, context) | route_keywords | {"keep_alive": keep_alive}
    translated = CompletionRequest(prompts=[prompt], keywords=keywords, spell=request.logprobs)
    if isinstance(request, _ChatRequest) and request.truncate:
        completion = await context.complete_truncating(request.model, translated, request.messages)
    else:
        completion = await context.complete(request.model, translated)
    chunks = _chunks(request, completion, write_content, started_ns)
    if request.stream:
        return streamed(chunks, filler=blank)
    (only_chunk,) = [chunk async for chunk in chunks]
    return only_chunk


def _keywords(request: _Request, context: RequestContext) -> GenerateKwargs:
    options = parse_fields(_Options, request.options, context, _UNSUPPORTED_OPTIONS, prefix="options.")
    return sampling_keywords(options.temperature, options.top_p, options.top_k) | GenerateKwargs(
        max_tokens=None if options.num_predict < 0 else options.num_predict,
        seed=None if options.seed < 0 else options.seed,
        min_p=options.min_p,
        repetition_penalty=options.repeat_penalty,
        presence_penalty=options.presence_penalty,
        frequency_penalty=options.frequency_penalty,
        penalty_window=_WHOLE_CONTEXT if options.repeat_last_n == -1 else options.repeat_last_n,
        stop=options.stop,
        top_logprobs=request.top_logprobs,
        json_schema=_json_schema(request),
        thinking=None if request.think is None else bool(request.think),
        chat_template_kwargs=effort_kwargs(request.think),
    )


def _json_schema(request: _Request) -> Json | None:
    if isinstance(request.format, dict):
        return request.format
    return {"type": "object"} if request.format == "json" else None


async def _chunks(
    request: _Request, completion: Completion, write_content: _ContentWriter, started_ns: int
) -> AsyncIterator[Json]:
    """Yield a chunk for each delta if the request streams, and in any case a last one, with the statistics."""
    model = request.model or completion.model
    first_token_ns = 0
    async for delta in completion.deltas():
        if not first_token_ns:
            first_token_ns = time.perf_counter_ns()
        if not request.stream:
            continue
        calls = _tool_calls(delta.reply) if delta.reply else []  # Ollama gives a call whole, so they come at the end
        logprobs = non_empty(logprobs=logprob_entries(delta.tokens)) if request.logprobs else {}
        if delta.text or delta.thinking or calls or logprobs:
            yield _head(model) | write_content(delta.text, delta.thinking, calls) | {"done": False} | logprobs
    generation = completion.generations[0]
    reply = generation.reply()
    ended_ns = time.perf_counter_ns()
    if request.stream:
        content = write_content("", "", [])
    else:
        content = write_content(reply.text, reply.thinking, _tool_calls(reply))
        if request.logprobs:
            content["logprobs"] = logprob_entries(generation.tokens)
    yield {
        **_head(model),
        **content,
        "done": True,
        "done_reason": reply.finish_reason,
        "total_duration": ended_ns - started_ns,
        "load_duration": 0,
        "prompt_eval_count": reply.usage.prompt_tokens,
        "prompt_eval_duration": first_token_ns - started_ns,
        "eval_count": reply.usage.completion_tokens,
        "eval_duration": ended_ns - first_token_ns,
    }


def _tool_calls(reply: Reply) -> list[Json]:
    """Return the calls whose arguments are complete."""
    calls: list[Json] = []
    for call in reply.tool_calls:
        arguments = parse_arguments(call)
        if arguments is not None:
            calls.append({"id": call.id, "function": {"name": call.name, "arguments": arguments}})
    return calls


def _head(model: str) -> Json:
    return {"model": model, "created_at": timestamp(time.time())}
