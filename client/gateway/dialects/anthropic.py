"""Anthropic's /v1/messages."""

import re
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
from shardctl.client.gateway.dialects.fields import effort_kwargs, new_id, parse_fields, sampling_keywords
from shardctl.client.gateway.dialects.openai import ResponseFormat
from shardctl.client.gateway.errors import status_of
from shardctl.client.gateway.handlers import SSE, Json, StreamedBody, sse_event
from shardctl.client.keywords import GenerateKwargs
from shardctl.client.replies import Reply
from shardctl.shared.errors import ContextLengthError, InvalidRequestError, ShardctlError

_UNSUPPORTED = {"mcp_servers": None}

# Claude Code begins the system prompt with a line that differs in every request, which would defeat the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")

_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_DELTA_TYPE_AND_FIELD = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class _Message(Struct):
    role: str
    content: str | list[Json]


class _Tool(Struct):
    name: str
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(Struct):
    type: str


class _OutputConfig(Struct):
    effort: str | None = None
    format: ResponseFormat | None = None


class _Request(Struct, kw_only=True):
    model: str | None = None
    messages: list[_Message]
    system: str | list[Json] | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    stop_sequences: list[str] | None = None
    stream: bool = False
    tools: list[_Tool] = []
    tool_choice: _ToolChoice = field(default_factory=_ToolChoice)
    thinking: _Thinking | None = None
    output_config: _OutputConfig = field(default_factory=_OutputConfig)
    output_format: ResponseFormat | None = None


def error(failure: ShardctlError) -> Json:
    kind = _ERROR_TYPES.get(status_of(failure), "api_error")
    message = str(failure)
    if isinstance(failure, ContextLengthError):
        message = f"prompt is too long: {message}"  # agents compact their history when they read these words
    return {"type": "error", "error": {"type": kind, "message": message}}


async def messages(body: Json, context: RequestContext) -> Json | StreamedBody:
    request = parse_fields(_Request, body, context, _UNSUPPORTED)
    completion = await context.complete(request.model, _translate(request, request.max_tokens))
    head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": completion.model}
    if request.stream:
        return StreamedBody(SSE, _events(head, completion), lambda failure: sse_event(error(failure), is_named=True))
    content = [_content(event.block) async for event in block_events(completion) if event.change == "closed"]
    reply = completion.generations[0].reply()
    return head | {"content": content, "usage": _usage(reply)} | _stop_fields(reply)


async def count_tokens(body: Json, context: RequestContext) -> Json:
    request = parse_fields(_Request, body, context, _UNSUPPORTED)
    completion = await context.complete(request.model, _translate(request, max_tokens=0))
    return {"input_tokens": len(completion.prompt_ids())}


def _translate(request: _Request, max_tokens: int | None) -> CompletionRequest:
    chat: list[Json] = []
    if system := _without_billing_line(request.system or ""):
        chat.append({"role": "system", "content": system})
    for turn in request.messages:
        chat += _chat_messages(turn)
    output_format = request.output_config.format or request.output_format
    keywords = sampling_keywords(request.temperature, request.top_p, request.top_k) | GenerateKwargs(
        max_tokens=max_tokens,
        seed=request.seed,
        stop=request.stop_sequences,
        json_schema=output_format.to_schema() if output_format else None,
        tools=[_function(tool) for tool in request.tools],
        tool_choice=_tool_choice(request.tool_choice),
        parallel_tool_calls=not request.tool_choice.disable_parallel_tool_use,
        thinking=request.thinking is not None and request.thinking.type != "disabled",
        chat_template_kwargs=effort_kwargs(request.output_config.effort),
    )
    # A last turn of the assistant's is the start of the answer.
    is_prefilled = bool(chat) and chat[-1]["role"] == "assistant" and not chat[-1].get("tool_calls")
    return CompletionRequest(prompts=[chat], keywords=keywords, continues=is_prefilled)


def _without_billing_line(system: str | list[Json]) -> str | list[Json]:
    if isinstance(system, str):
        return _BILLING_LINE.sub("", system)
    blocks = []
    for block in system:
        text = block.get("text")
        if not (isinstance(text, str) and _BILLING_LINE.match(text)):
            blocks.append(block)
        elif rest := _BILLING_LINE.sub("", text):
            blocks.append(block | {"text": rest})
    return blocks


def _tool_choice(choice: _ToolChoice) -> str | Json:
    if choice.type == "tool":
        return {"name": choice.name}
    return "required" if choice.type == "any" else choice.type


def _function(tool: _Tool) -> Json:
    if tool.type not in (None, "custom"):
        raise InvalidRequestError(f"Only tools with an input_schema are supported, not {tool.type!r:.80}.")
    return {"name": tool.name, "description": tool.description, "parameters": tool.input_schema, "strict": tool.strict}


def _chat_messages(turn: _Message) -> Iterator[Json]:
    """Yield a message for each tool result in a turn, and then one for the rest of it."""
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


async def _events(head: Json, completion: Completion) -> AsyncIterator[bytes]:
    def event(kind: str, **fields: object) -> bytes:
        return sse_event({"type": kind, **fields}, is_named=True)

    usage = {"input_tokens": len(completion.prompt_ids()), "output_tokens": 0}
    empty_message: Json = head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
    yield event("message_start", message=empty_message)
    async for change, block, added in block_events(completion):
        if change == "opened":
            yield event("content_block_start", index=block.index, content_block=_content(block))
        elif change == "grew":
            kind, name = _DELTA_TYPE_AND_FIELD[block.kind]
            yield event("content_block_delta", index=block.index, delta={"type": kind, name: added})
        else:
            yield event("content_block_stop", index=block.index)
    reply = completion.generations[0].reply()
    yield event("message_delta", delta=_stop_fields(reply), usage=_usage(reply)) + event("message_stop")


def _content(block: ContentBlock) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": parse_arguments(block.call) or {}}
    if block.kind == "thinking":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


def _stop_fields(reply: Reply) -> Json:
    if ends_in_tool_calls(reply):
        reason = "tool_use"
    elif reply.finish_reason == "length":
        reason = "max_tokens"
    elif reply.matched_stop:
        reason = "stop_sequence"
    else:
        reason = "end_turn"
    return {"stop_reason": reason, "stop_sequence": reply.matched_stop}


def _usage(reply: Reply) -> Json:
    usage = reply.usage
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "output_tokens": usage.completion_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
    }
