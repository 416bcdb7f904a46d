"""OpenAI's /v1/responses."""

import itertools
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Literal

from msgspec import Struct, field

from shardctl.client.gateway.completion import Completion, CompletionRequest, RequestContext
from shardctl.client.gateway.dialects import openai
from shardctl.client.gateway.dialects.content_blocks import BlockEvent, ContentBlock, block_events
from shardctl.client.gateway.dialects.fields import effort_kwargs, new_id, parse_fields, sampling_keywords
from shardctl.client.gateway.dialects.responses_tools import Toolset, function_name, past_call
from shardctl.client.gateway.dialects.text_tokens import TextTokens
from shardctl.client.gateway.handlers import SSE, Json, StreamedBody, sse_event
from shardctl.client.gateway.response_store import ResponseStore
from shardctl.client.keywords import GenerateKwargs
from shardctl.shared.errors import InvalidRequestError, ShardctlError

_UNSUPPORTED = {"background": False, "conversation": None, "prompt": None}

_LOGPROBS = "message.output_text.logprobs"
_ID_PREFIXES = {"thinking": "rs", "text": "msg", "call": "fc"}
_EVENT_NAMES = {"thinking": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class _Text(Struct):
    format: openai.ResponseFormat | None = None


class _Reasoning(Struct):
    effort: str | None = None


class _Request(Struct, kw_only=True):
    model: str | None = None
    input: str | list[Json]
    instructions: str | None = None
    max_output_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    top_logprobs: int = 0
    include: list[str] = []
    stream: bool = False
    text: _Text = field(default_factory=_Text)
    reasoning: _Reasoning = field(default_factory=_Reasoning)
    tools: list[Json] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    truncation: Literal["auto", "disabled"] = "disabled"
    previous_response_id: str | None = None
    store: bool = True
    metadata: Json = {}


async def respond(body: Json, context: RequestContext) -> Json | StreamedBody:
    request = parse_fields(_Request, body, context, _UNSUPPORTED)
    tools = Toolset(request.tools)
    context.ignored_fields += tools.ignored_fields
    keywords = sampling_keywords(request.temperature, request.top_p, None) | GenerateKwargs(
        max_tokens=request.max_output_tokens,
        seed=request.seed,
        top_logprobs=request.top_logprobs,
        json_schema=request.text.format.to_schema() if request.text.format else None,
        tools=tools.functions,
        tool_choice=_tool_choice(request.tool_choice),
        parallel_tool_calls=request.parallel_tool_calls,
        thinking=openai.thinking(request.reasoning.effort),
        chat_template_kwargs=effort_kwargs(request.reasoning.effort),
    )
    wants_logprobs = _LOGPROBS in request.include or request.top_logprobs > 0
    items = _input_items(request, context.client.responses)
    messages = _messages(request.instructions, items)
    translated = CompletionRequest(prompts=[messages], keywords=keywords, spell=wants_logprobs)
    if request.truncation == "auto":
        completion = await context.complete_truncating(request.model, translated, messages)
    else:
        completion = await context.complete(request.model, translated)

    def store(response: Json) -> None:
        if request.store:
            context.client.responses.put(response["id"], items + response["output"])

    writer = _ResponseWriter(request, body, completion, tools, wants_logprobs, on_finished=store)
    if request.stream:
        return StreamedBody(SSE, writer.events(), writer.failure)
    async for _ in writer.events():  # the output is gathered as its events are written
        pass
    return writer.final_response()


def _tool_choice(choice: str | Json) -> str | Json:
    if isinstance(choice, dict) and "name" in choice:
        return {"name": function_name(choice)}
    return choice


def _input_items(request: _Request, store: ResponseStore) -> list[Json]:
    earlier = store.get(request.previous_response_id) if request.previous_response_id else []
    return earlier + ([{"role": "user", "content": request.input}] if isinstance(request.input, str) else request.input)


def _messages(instructions: str | None, items: list[Json]) -> list[Json]:
    """Convert the input to chat messages. A turn's reasoning, text and calls are separate items, and are joined."""
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []

    def assistant_turn() -> Json:
        if not messages or messages[-1].get("role") != "assistant":
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in items:
        match item.get("type") or "message":
            case "message" if item.get("role") == "assistant" and not assistant_turn().get("content"):
                assistant_turn()["content"] = item.get("content")
            case "message":
                messages.append({"role": item.get("role"), "content": item.get("content")})
            case "function_call" | "custom_tool_call":
                assistant_turn().setdefault("tool_calls", []).append(past_call(item))
            case "function_call_output" | "custom_tool_call_output":
                messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")})
            case "reasoning" if isinstance(parts := item.get("content") or [], list):
                assistant_turn()["reasoning_content"] = [part.get("text") for part in parts if isinstance(part, dict)]
            case "web_search_call":  # made by another server, and what it found is in the message after it
                pass
            case other:
                raise InvalidRequestError(f"Input items of type {other!r:.80} are not supported.")
    return messages


class _ResponseWriter:
    """Writes a response object, and the events that stream it."""

    def __init__(
        self,
        request: _Request,
        body: Json,
        completion: Completion,
        tools: Toolset,
        wants_logprobs: bool,
        on_finished: Callable[[Json], None],
    ) -> None:
        self._tools = tools
        self._on_finished = on_finished
        self._completion = completion
        self._text_tokens = TextTokens(completion.generations[0]) if wants_logprobs else None
        self._logprobs: list[Json] = []  # of the open block
        self._id = new_id("")
        self._sequence_numbers = itertools.count()
        self._output: list[Json] = []
        self._head: Json = {
            "instructions": request.instructions,
            "max_output_tokens": request.max_output_tokens,
            "temperature": request.temperature,
            "top_p": request.top_p,
            "tools": request.tools,
            "tool_choice": request.tool_choice,
            "parallel_tool_calls": request.parallel_tool_calls,
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": completion.created,
            "model": completion.model,
            "text": body.get("text") or {"format": {"type": "text"}},
            "metadata": request.metadata,
            "previous_response_id": request.previous_response_id,
            "truncation": request.truncation,
            "status": "in_progress",
            "output": self._output,
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }

    async def events(self) -> AsyncIterator[bytes]:
        yield self._event("created", response=self._head) + self._event("in_progress", response=self._head)
        async for event in block_events(self._completion):
            yield b"".join(self._events_of(event))
        response = self.final_response()
        self._on_finished(response)  # first, since the client may continue it as soon as it has the last event
        yield self._event(response["status"], response=response)

    def failure(self, error: ShardctlError) -> bytes:
        failed = {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        return self._event("failed", response=self._head | failed)

    def final_response(self) -> Json:
        generation = self._completion.generations[0]
        reply = generation.reply()
        reasoning_tokens = sum(1 for token in generation.tokens if token.thinking)
        usage = {
            "input_tokens": reply.usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": reply.usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": reply.usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
            "total_tokens": reply.usage.prompt_tokens + reply.usage.completion_tokens,
        }
        if reply.finish_reason == "length":
            return self._head | {
                "status": "incomplete",
                "incomplete_details": {"reason": "max_output_tokens"},
                "usage": usage,
            }
        return self._head | {"status": "completed", "usage": usage}

    def _events_of(self, event: BlockEvent) -> Iterator[bytes]:
        block = event.block
        location: Json = {"item_id": self._item_id(block), "output_index": block.index}
        if block.kind != "call":
            location["content_index"] = 0
        if event.change == "opened":
            self._logprobs = []
            yield self._event("output_item.added", output_index=block.index, item=self._item(block, "in_progress", []))
            if block.kind != "call":
                yield self._event("content_part.added", **location, part=_content_part(block, []))
        elif event.change == "grew":
            if self._is_custom_call(block):  # its input can be read only from the whole JSON
                return
            logprobs: Json = {"logprobs": self._new_logprobs(event)} if block.kind == "text" else {}
            yield self._event(f"{_EVENT_NAMES[block.kind]}.delta", **location, delta=event.added, **logprobs)
        else:
            yield from self._closing_events(block, location)

    def _new_logprobs(self, event: BlockEvent) -> list[Json]:
        if self._text_tokens is None:
            return []
        tokens = self._text_tokens.take(event.added, opens_block=event.added == event.block.text)
        entries = openai.logprob_entries(tokens)
        self._logprobs += entries
        return entries

    def _closing_events(self, block: ContentBlock, location: Json) -> Iterator[bytes]:
        generation = self._completion.generations[0]
        name = _EVENT_NAMES[block.kind]
        part = _content_part(block, self._logprobs)
        if self._is_custom_call(block):
            text = self._tools.call_item(block.call)["input"]
            yield self._event("custom_tool_call_input.delta", **location, delta=text)
            yield self._event("custom_tool_call_input.done", **location, input=text)
        elif block.kind == "call":
            tool_name = self._tools.call_item(block.call)["name"]
            yield self._event(f"{name}.done", **location, name=tool_name, arguments=block.text)
        else:
            yield self._event(f"{name}.done", **location, text=block.text, logprobs=part.get("logprobs", []))
            yield self._event("content_part.done", **location, part=part)
        is_cut = generation.finished and generation.finished.reason == "length"
        self._output.append(self._item(block, "incomplete" if is_cut else "completed", [part]))
        yield self._event("output_item.done", output_index=block.index, item=self._output[-1])

    def _item(self, block: ContentBlock, status: str, content: list[Json]) -> Json:
        item: Json = {"id": self._item_id(block), "status": status}
        if block.kind == "call":
            return item | self._tools.call_item(block.call)
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": content}
        return item | {"type": "reasoning", "summary": [], "content": content}

    def _is_custom_call(self, block: ContentBlock) -> bool:
        return block.kind == "call" and self._tools.is_custom(block.name)

    def _item_id(self, block: ContentBlock) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._id}{block.index}"

    def _event(self, kind: str, **fields: object) -> bytes:
        return sse_event(
            {"type": f"response.{kind}", "sequence_number": next(self._sequence_numbers), **fields}, is_named=True
        )


def _content_part(block: ContentBlock, logprobs: list[Json]) -> Json:
    if block.kind == "text":
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}
    return {"type": "reasoning_text", "text": block.text}
