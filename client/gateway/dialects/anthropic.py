"""Anthropic's /v1/messages."""

from collections.abc import AsyncIterator, Iterator
from typing import Literal

from msgspec import Struct, field

from shardctl.client.gateway.completion import (
    Completion,
    CompletionRequest,
    RequestContext,
    ends_in_tool_calls,
    parse_arguments,
)
from shardctl.client.gateway.dialects.content_blocks import ContentBlock, block_events
from shardctl.client.gateway.dialects.openai import ResponseFormat
from shardctl.client.gateway.errors import status_of
from shardctl.client.gateway.handlers import SSE, Json, StreamedBody, new_id, parse_fields, sse_event, without_effect
from shardctl.client.keywords import GenerateKwargs
from shardctl.client.replies import Reply
from shardctl.shared.errors import InvalidRequestError, ShardctlError

HARMLESS = without_effect("metadata", "service_tier", "cache_control", "context_management", "inference_geo", "speed")

_TYPES = {
    **{400: "invalid_request_error", 401: "authentication_error", 403: "permission_error", 404: "not_found_error"},
    **{413: "request_too_large", 429: "rate_limit_error", 503: "overloaded_error", 504: "timeout_error"},
}
_DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class _Turn(Struct):
    role: str
    content: str | list[Json]


class _Tool(Struct):
    name: str
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None


class _Choice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(Struct):
    type: str


class _Output(Struct):
    format: ResponseFormat | None = None


class _Request(Struct, kw_only=True):
    model: str | None = None
    messages: list[_Turn]
    system: str | list[Json] | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    stop_sequences: list[str] | None = None
    stream: bool = False
    tools: list[_Tool] = []
    tool_choice: _Choice = field(default_factory=_Choice)
    thinking: _Thinking | None = None
    output_config: _Output = field(default_factory=_Output)
    output_format: ResponseFormat | None = None


def error(failure: ShardctlError) -> Json:
    return {"type": "error", "error": {"type": _TYPES.get(status_of(failure), "api_error"), "message": str(failure)}}


async def messages(body: Json, conversation: RequestContext) -> Json | StreamedBody:
    request = parse_fields(_Request, body, HARMLESS)
    answer = await conversation.ask(request.model, _ask(request, request.max_tokens))
    head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": answer.model}
    if request.stream:
        return StreamedBody(SSE, _events(head, answer), lambda failure: sse_event(error(failure), is_named=True))
    content = [_content(block) async for what, block, _ in block_events(answer) if what == "closed"]
    reply = answer.transcripts[0].reply()
    return head | {"content": content, "usage": _usage(reply)} | _ending(reply)


async def count_tokens(body: Json, conversation: RequestContext) -> Json:
    request = parse_fields(_Request, body, HARMLESS)
    return {"input_tokens": len((await conversation.ask(request.model, _ask(request, 0))).prompt_ids())}


def _ask(request: _Request, max_tokens: int | None) -> CompletionRequest:
    turns: list[Json] = [{"role": "system", "content": request.system}] if request.system else []
    turns += [message for turn in request.messages for message in _messages(turn)]
    choice, format = request.tool_choice, request.output_config.format or request.output_format
    keywords = GenerateKwargs(
        max_tokens=max_tokens,
        temperature=request.temperature,
        top_p=request.top_p,
        top_k=request.top_k,
        seed=request.seed,
        stop=request.stop_sequences,
        json_schema=format.to_schema() if format else None,
        tools=list(map(_function, request.tools)),
        tool_choice={"name": choice.name}
        if choice.type == "tool"
        else {"any": "required"}.get(choice.type, choice.type),
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        thinking=request.thinking is not None and request.thinking.type != "disabled",
    )
    # A last turn of the assistant's is the start of the answer.
    is_begun = bool(turns) and turns[-1]["role"] == "assistant" and not turns[-1].get("tool_calls")
    return CompletionRequest([turns], keywords, continues=is_begun)


def _function(tool: _Tool) -> Json:
    if tool.type not in (None, "custom"):
        raise InvalidRequestError(f"Only tools with an input_schema are supported, not {tool.type!r:.80}.")
    return {"name": tool.name, "description": tool.description, "parameters": tool.input_schema, "strict": tool.strict}


def _messages(turn: _Turn) -> Iterator[Json]:
    blocks = [{"type": "text", "text": turn.content}] if isinstance(turn.content, str) else turn.content
    message: Json = {"role": turn.role, "content": [], "tool_calls": [], "reasoning_content": []}
    for block in blocks:
        match block.get("type"):
            case "tool_result":
                yield {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": block.get("content")}
            case "tool_use":
                message["tool_calls"].append(block | {"arguments": block.get("input")})
            case "thinking" | "redacted_thinking":
                message["reasoning_content"].append(block.get("thinking"))
            case _:
                message["content"].append(block)
    if message["content"] or message["tool_calls"] or not blocks:
        yield message


async def _events(head: Json, answer: Completion) -> AsyncIterator[bytes]:
    def named(kind: str, **fields: object) -> bytes:
        return sse_event({"type": kind, **fields}, is_named=True)

    usage = {"input_tokens": len(answer.prompt_ids()), "output_tokens": 0}
    yield named(
        "message_start", message=head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
    )
    async for what, block, delta in block_events(answer):
        if what == "opened":
            yield named("content_block_start", index=block.index, content_block=_content(block))
        elif what == "grew":
            kind, name = _DELTAS[block.kind]
            yield named("content_block_delta", index=block.index, delta={"type": kind, name: delta})
        else:
            yield named("content_block_stop", index=block.index)
    reply = answer.transcripts[0].reply()
    yield named("message_delta", delta=_ending(reply), usage=_usage(reply)) + named("message_stop")


def _content(block: ContentBlock) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": parse_arguments(block.call) or {}}
    if block.kind == "thinking":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


def _ending(reply: Reply) -> Json:
    reason = "max_tokens" if reply.finish_reason == "length" else "stop_sequence" if reply.matched_stop else "end_turn"
    return {"stop_reason": "tool_use" if ends_in_tool_calls(reply) else reason, "stop_sequence": reply.matched_stop}


def _usage(reply: Reply) -> Json:
    usage = reply.usage
    cache = {"cache_read_input_tokens": usage.cached_tokens, "cache_creation_input_tokens": 0}
    return {"input_tokens": usage.prompt_tokens - usage.cached_tokens, "output_tokens": usage.completion_tokens} | cache
