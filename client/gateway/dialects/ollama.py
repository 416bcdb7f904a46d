"""Ollama's /api routes."""

import hashlib
import time
from collections.abc import AsyncIterator, Callable
from importlib.metadata import version as installed_version
from typing import Literal

from msgspec import Struct

from shardctl.client.gateway.completion import Completion, CompletionRequest, RequestContext, parse_arguments
from shardctl.client.gateway.dialects.openai import STARTED, logprob_entries, timestamp
from shardctl.client.gateway.handlers import NDJSON, Json, StreamedBody, ndjson_line, parse_fields, without_effect
from shardctl.client.keywords import GenerateKwargs, Prompt
from shardctl.client.replies import Reply
from shardctl.shared.errors import InvalidRequestError, ShardctlError
from shardctl.shared.protocol.status import ModelStatus

HARMLESS = without_effect("keep_alive") | {"images": [], "context": [], "suffix": "", "template": ""}
HARMLESS_OPTIONS = without_effect(
    *("num_ctx", "num_keep", "num_batch", "num_gpu", "main_gpu", "num_thread", "numa", "low_vram", "f16_kv"),
    *("use_mmap", "use_mlock", "mirostat_eta", "mirostat_tau", "repeat_last_n"),
) | {"mirostat": 0, "typical_p": 1, "tfs_z": 1, "penalize_newline": True}

_NEVER = "2999-01-01T00:00:00Z"

# Puts text, thinking and tool calls as one of the two routes does.
_Shape = Callable[[str, str, list[Json]], Json]


class _Options(Struct):
    num_predict: int = -1
    seed: int = -1
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    stop: list[str] | None = None
    repeat_penalty: float | None = None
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


class _Chat(_Request, kw_only=True):
    messages: list[Json] = []
    tools: list[Json] = []


class _Generate(_Request, kw_only=True):
    prompt: str = ""
    system: str = ""
    raw: bool = False


def error(failure: ShardctlError) -> Json:
    return {"error": str(failure)}


async def chat(body: Json, conversation: RequestContext) -> Json | StreamedBody:
    def shape(text: str, thinking: str, calls: list[Json]) -> Json:
        return {"message": {"role": "assistant", "content": text} | _present(thinking=thinking, tool_calls=calls)}

    request = parse_fields(_Chat, body, HARMLESS)
    if any(message.get("images") for message in request.messages):
        raise InvalidRequestError("A message has images. Only text is supported.")
    messages = [message | {"content": message.get("content") or ""} for message in request.messages]
    return await _answer(request, messages, request.tools, shape, conversation)


async def generate(body: Json, conversation: RequestContext) -> Json | StreamedBody:
    def shape(text: str, thinking: str, calls: list[Json]) -> Json:
        return {"response": text} | _present(thinking=thinking)

    request = parse_fields(_Generate, body, HARMLESS)
    messages = [{"role": "system", "content": request.system}] * bool(request.system)
    messages.append({"role": "user", "content": request.prompt})
    return await _answer(
        request, messages if request.prompt and not request.raw else request.prompt, [], shape, conversation
    )


async def tags(body: Json, conversation: RequestContext) -> Json:
    return {"models": list(map(_listed, (await conversation.cluster.recent_status()).models))}


async def running(body: Json, conversation: RequestContext) -> Json:
    ready = [model for model in (await conversation.cluster.recent_status()).models if model.state == "ready"]
    return {"models": [_listed(m) | {"expires_at": _NEVER, "size_vram": 0, "context_length": m.context} for m in ready]}


async def show(body: Json, conversation: RequestContext) -> Json:
    model = await conversation.cluster.model(str(body.get("model") or body.get("name") or ""))
    sizes = {f"{model.family}.context_length": model.context, f"{model.family}.block_count": model.layers}
    return {
        **dict.fromkeys(("modelfile", "parameters", "template"), ""),
        "details": _details(model),
        "model_info": {"general.architecture": model.family, "general.basename": model.id} | sizes,
        "capabilities": ["completion", "tools", *["thinking"] * model.can_think],
        "modified_at": timestamp(STARTED),
    }


async def version(body: Json, conversation: RequestContext) -> Json:
    return {"version": installed_version("shardctl")}


async def _answer(
    request: _Request, prompt: Prompt, tools: list[Json], shape: _Shape, conversation: RequestContext
) -> Json | StreamedBody:
    asked = time.perf_counter_ns()
    if not prompt:  # how clients have a model loaded
        model = await conversation.cluster.ready_model(request.model)
        return _head(request.model or model.id) | shape("", "", []) | {"done": True, "done_reason": "load"}
    ask = CompletionRequest([prompt], _keywords(request) | {"tools": tools}, spell=request.logprobs)
    parts = _parts(request, await conversation.ask(request.model, ask), shape, asked)
    if request.stream:
        return StreamedBody(
            NDJSON, (ndjson_line(part) async for part in parts), lambda failure: ndjson_line(error(failure))
        )
    (whole,) = [part async for part in parts]
    return whole


def _keywords(request: _Request) -> GenerateKwargs:
    options = parse_fields(_Options, request.options, HARMLESS_OPTIONS, "options.")
    if options.repeat_penalty not in (None, 1) and request.options.get("repeat_last_n") not in (None, -1):
        raise InvalidRequestError(
            "options.repeat_last_n is supported only as -1: the penalty covers the whole context."
        )
    return GenerateKwargs(
        max_tokens=None if options.num_predict < 0 else options.num_predict,
        seed=None if options.seed < 0 else options.seed,
        temperature=options.temperature,
        top_p=options.top_p,
        top_k=options.top_k,
        min_p=options.min_p,
        stop=options.stop,
        repetition_penalty=options.repeat_penalty,
        presence_penalty=options.presence_penalty,
        frequency_penalty=options.frequency_penalty,
        top_logprobs=request.top_logprobs,
        json_schema=request.format
        if isinstance(request.format, dict)
        else {"type": "object"}
        if request.format
        else None,
        thinking=None if request.think is None else bool(request.think),
    )


async def _parts(request: _Request, answer: Completion, shape: _Shape, asked: int) -> AsyncIterator[Json]:
    """Ollama gives a call whole, so calls come when the answer has ended."""
    name, first_token = request.model or answer.model, 0
    async for update in answer.updates():
        first_token = first_token or time.perf_counter_ns()
        calls = _calls(update.reply) if update.reply else []
        scores = _present(logprobs=logprob_entries(update.tokens)) if request.logprobs and request.stream else {}
        if request.stream and (update.text or update.thinking or calls or scores):
            yield _head(name) | shape(update.text, update.thinking, calls) | {"done": False} | scores
    reply, ended = answer.transcripts[0].reply(), time.perf_counter_ns()
    content = shape("", "", []) if request.stream else shape(reply.text, reply.thinking, _calls(reply))
    if request.logprobs and not request.stream:
        content["logprobs"] = logprob_entries(answer.transcripts[0].tokens)
    yield (
        _head(name)
        | content
        | {
            "done": True,
            "done_reason": reply.finish_reason,
            "total_duration": ended - asked,
            "load_duration": 0,
            "prompt_eval_count": reply.usage.prompt_tokens,
            "prompt_eval_duration": first_token - asked,
            "eval_count": reply.usage.completion_tokens,
            "eval_duration": ended - first_token,
        }
    )


def _calls(reply: Reply) -> list[Json]:
    complete = [(call, arguments) for call in reply.tool_calls if (arguments := parse_arguments(call)) is not None]
    return [{"id": call.id, "function": {"name": call.name, "arguments": arguments}} for call, arguments in complete]


def _head(model: str) -> Json:
    return {"model": model, "created_at": timestamp(time.time())}


def _present(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value}


def _listed(model: ModelStatus) -> Json:
    digest = hashlib.sha256(ascii((model.id, model.version, model.dtype)).encode()).hexdigest()
    facts = {"modified_at": timestamp(STARTED), "size": model.weight_bytes or 0, "digest": digest}
    return {"name": model.id, "model": model.id, "details": _details(model)} | facts


def _details(model: ModelStatus) -> Json:
    family = {"family": model.family or "", "families": [model.family or ""]}
    sizes = {"parameter_size": "", "quantization_level": (model.dtype or "").upper()}
    return {"parent_model": "", "format": "safetensors"} | family | sizes
