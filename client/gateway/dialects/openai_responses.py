"""OpenAI's /v1/responses, without stored conversations."""

import itertools
from collections.abc import AsyncIterator, Iterator

from msgspec import Struct, field

from shardctl.client.gateway.completion import Completion, CompletionRequest, RequestContext
from shardctl.client.gateway.dialects import openai
from shardctl.client.gateway.dialects.content_blocks import BlockEvent, ContentBlock, block_events
from shardctl.client.gateway.handlers import SSE, Json, StreamedBody, new_id, parse_fields, sse_event, without_effect
from shardctl.client.keywords import GenerateKwargs
from shardctl.shared.errors import InvalidRequestError, ShardctlError

HARMLESS = (
    openai.HARMLESS
    | without_effect("stream_options", "max_tool_calls", "client_metadata")
    | {"background": False, "truncation": "disabled"}
)

_LOGPROBS = "message.output_text.logprobs"
_PREFIXES = {"thinking": "rs", "text": "msg", "call": "fc"}
_EVENTS = {"thinking": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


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


async def respond(body: Json, conversation: RequestContext) -> Json | StreamedBody:
    request = parse_fields(_Request, body, HARMLESS)
    keywords = GenerateKwargs(
        max_tokens=request.max_output_tokens,
        temperature=request.temperature,
        top_p=request.top_p,
        seed=request.seed,
        top_logprobs=request.top_logprobs,
        json_schema=request.text.format.to_schema() if request.text.format else None,
        tools=request.tools,
        tool_choice=request.tool_choice,
        parallel_tool_calls=request.parallel_tool_calls,
        thinking=openai.thinking(request.reasoning.effort),
    )
    ask = CompletionRequest(
        [_messages(request)], keywords, spell=_LOGPROBS in request.include or request.top_logprobs > 0
    )
    response = _Response(request, body, await conversation.ask(request.model, ask), ask.spell)
    if request.stream:
        return StreamedBody(SSE, response.events(), response.failure)
    async for _ in response.events():
        pass
    return response.whole()


def _messages(request: _Request) -> list[Json]:
    """The reasoning, the text and the calls of one turn are separate items."""
    messages: list[Json] = [{"role": "system", "content": request.instructions}] if request.instructions else []
    items = [{"role": "user", "content": request.input}] if isinstance(request.input, str) else request.input

    def turn() -> Json:
        if not messages or messages[-1].get("role") != "assistant":
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in items:
        match item.get("type") or "message":
            case "message" if item.get("role") == "assistant" and not turn().get("content"):
                turn()["content"] = item.get("content")
            case "message":
                messages.append({"role": item.get("role"), "content": item.get("content")})
            case "function_call":
                turn().setdefault("tool_calls", []).append({"id": item.get("call_id"), "function": item})
            case "function_call_output":
                messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")})
            case "reasoning" if isinstance(parts := item.get("content") or [], list):
                turn()["reasoning_content"] = [part.get("text") for part in parts if isinstance(part, dict)]
            case other:
                raise InvalidRequestError(f"Input items of type {other!r:.80} are not supported.")
    return messages


class _Response:
    def __init__(self, request: _Request, body: Json, answer: Completion, wants_logprobs: bool) -> None:
        self._answer = answer
        self._wants_logprobs = wants_logprobs
        self._id = new_id("")
        self._numbers = itertools.count()
        self._output: list[Json] = []
        echoed = (
            "instructions",
            "max_output_tokens",
            "temperature",
            "top_p",
            "tools",
            "tool_choice",
            "parallel_tool_calls",
        )
        self._head = {name: getattr(request, name) for name in echoed} | {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": answer.created,
            "model": answer.model,
            "text": body.get("text") or {"format": {"type": "text"}},
            "metadata": body.get("metadata") or {},
            "status": "in_progress",
            "output": self._output,
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }

    async def events(self) -> AsyncIterator[bytes]:
        yield self._event("created", response=self._head) + self._event("in_progress", response=self._head)
        async for change in block_events(self._answer):
            yield b"".join(self._events_of(change))
        whole = self.whole()
        yield self._event(whole["status"], response=whole)

    def failure(self, error: ShardctlError) -> bytes:
        failed = {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        return self._event("failed", response=self._head | failed)

    def whole(self) -> Json:
        transcript = self._answer.transcripts[0]
        reply, thoughts = transcript.reply(), sum(bool(token.thinking) for token in transcript.tokens)
        usage = {
            "input_tokens": reply.usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": reply.usage.cached_tokens},
            "output_tokens": reply.usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": thoughts},
            "total_tokens": reply.usage.prompt_tokens + reply.usage.completion_tokens,
        }
        if reply.finish_reason == "length":
            return self._head | {
                "status": "incomplete",
                "incomplete_details": {"reason": "max_output_tokens"},
                "usage": usage,
            }
        return self._head | {"status": "completed", "usage": usage}

    def _events_of(self, change: BlockEvent) -> Iterator[bytes]:
        what, block, delta = change
        name, is_call = _EVENTS[block.kind], block.kind == "call"
        place: Json = {"item_id": self._item_id(block), "output_index": block.index}
        place |= {} if is_call else {"content_index": 0}
        scores: Json = {"logprobs": []} if block.kind == "text" else {}
        if what == "opened":
            yield self._event("output_item.added", output_index=block.index, item=self._item(block, "in_progress", []))
            if not is_call:
                yield self._event("content_part.added", **place, part=_part(block, []))
        elif what == "grew":
            yield self._event(f"{name}.delta", **place, delta=delta, **scores)
        else:
            yield from self._closing(block, place)

    def _closing(self, block: ContentBlock, place: Json) -> Iterator[bytes]:
        transcript, name = self._answer.transcripts[0], _EVENTS[block.kind]
        tokens = [token for token in transcript.tokens[:] if not token.thinking and not token.calls]
        part = _part(block, openai.logprob_entries(tokens) if self._wants_logprobs else [])
        if block.kind == "call":
            yield self._event(f"{name}.done", **place, name=block.name, arguments=block.text)
        else:
            yield self._event(f"{name}.done", **place, text=block.text, logprobs=part.get("logprobs", []))
            yield self._event("content_part.done", **place, part=part)
        is_cut = transcript.finished and transcript.finished.reason == "length"
        self._output.append(self._item(block, "incomplete" if is_cut else "completed", [part]))
        yield self._event("output_item.done", output_index=block.index, item=self._output[-1])

    def _item(self, block: ContentBlock, status: str, content: list[Json]) -> Json:
        item: Json = {"id": self._item_id(block), "status": status}
        if block.kind == "call":
            return item | {
                "type": "function_call",
                "call_id": block.call_id,
                "name": block.name,
                "arguments": block.text,
            }
        own = {"type": "message", "role": "assistant"} if block.kind == "text" else {"type": "reasoning", "summary": []}
        return item | own | {"content": content}

    def _item_id(self, block: ContentBlock) -> str:
        return f"{_PREFIXES[block.kind]}_{self._id}{block.index}"

    def _event(self, kind: str, **fields: object) -> bytes:
        return sse_event({"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}, is_named=True)


def _part(block: ContentBlock, logprobs: list[Json]) -> Json:
    if block.kind == "text":
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}
    return {"type": "reasoning_text", "text": block.text}
