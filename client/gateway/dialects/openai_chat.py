"""OpenAI's /v1/chat/completions."""

from collections import defaultdict

from msgspec import Struct

from shardctl.client.gateway.completion import ChoiceDelta, CompletionRequest, RequestContext, ends_in_tool_calls
from shardctl.client.gateway.dialects import openai
from shardctl.client.gateway.handlers import Json, StreamedBody, new_id, parse_fields, without_effect
from shardctl.client.keywords import GenerateKwargs
from shardctl.client.replies import Reply, ToolCall
from shardctl.shared.errors import InvalidRequestError
from shardctl.shared.protocol.messages import Token

HARMLESS = openai.HARMLESS | without_effect("prediction") | {"modalities": ["text"], "verbosity": "medium"}


class _Switches(Struct, forbid_unknown_fields=True):
    enable_thinking: bool | None = None


class _Request(openai.CompletionFields, kw_only=True):
    messages: list[Json]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    response_format: openai.ResponseFormat | None = None
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: _Switches | None = None


async def complete(body: Json, conversation: RequestContext) -> Json | StreamedBody:
    request = parse_fields(_Request, body, HARMLESS)
    ask = CompletionRequest([request.messages], _keywords(request), request.n, spell=request.logprobs)
    answer = await conversation.ask(request.model, ask)
    head = {"id": new_id("chatcmpl-"), "object": "chat.completion", "created": answer.created, "model": answer.model}
    if request.stream:
        return openai.stream(request, answer, head | {"object": "chat.completion.chunk"}, _Deltas(request).choices)
    choices = [
        {
            "index": index,
            "message": _message(reply),
            "logprobs": _logprobs(request, answer.transcripts[index].tokens),
            "finish_reason": _finish_reason(reply),
        }
        for index, reply in enumerate(await answer.replies())
    ]
    return head | {"choices": choices, "usage": openai.usage(answer, request.n)}


def _keywords(request: _Request) -> GenerateKwargs:
    if request.top_logprobs and not request.logprobs:
        raise InvalidRequestError("top_logprobs needs logprobs to be true.")
    switches = request.chat_template_kwargs or _Switches()
    return request.keywords() | GenerateKwargs(
        max_tokens=request.max_tokens if request.max_completion_tokens is None else request.max_completion_tokens,
        top_logprobs=request.top_logprobs,
        json_schema=request.response_format.to_schema() if request.response_format else None,
        tools=request.tools,
        tool_choice=request.tool_choice,
        parallel_tool_calls=request.parallel_tool_calls,
        thinking=openai.thinking(request.reasoning_effort) if request.reasoning_effort else switches.enable_thinking,
    )


class _Deltas:
    def __init__(self, request: _Request) -> None:
        self._request = request
        self._calls: dict[int, list[str]] = defaultdict(list)  # the ids, for each choice that has begun

    def choices(self, update: ChoiceDelta) -> list[Json]:
        """The role comes first and the finish reason last, each in a chunk of its own."""
        blank: Json = {"index": update.choice, "delta": {}, "logprobs": None, "finish_reason": None}
        choices = [] if update.choice in self._calls else [blank | {"delta": {"role": "assistant", "content": ""}}]
        known = self._calls[update.choice]
        calls = [self._piece(call, known) for call in update.calls]
        parts = {"reasoning_content": update.thinking, "content": update.text, "tool_calls": calls}
        delta = {name: part for name, part in parts.items() if part}
        if delta or (self._request.logprobs and update.tokens):
            choices.append(blank | {"delta": delta, "logprobs": _logprobs(self._request, update.tokens)})
        return [*choices, blank | {"finish_reason": _finish_reason(update.reply)}] if update.reply else choices

    @staticmethod
    def _piece(call: ToolCall, known: list[str]) -> Json:
        if call.id in known:
            return {"index": known.index(call.id), "function": {"arguments": call.arguments}}
        known.append(call.id)
        return {"index": len(known) - 1} | _call(call)


def _message(reply: Reply) -> Json:
    message: Json = {"role": "assistant", "content": reply.text or (None if reply.tool_calls else ""), "refusal": None}
    extras = {"reasoning_content": reply.thinking, "tool_calls": list(map(_call, reply.tool_calls))}
    return message | {name: extra for name, extra in extras.items() if extra}


def _call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _logprobs(request: _Request, tokens: list[Token]) -> Json | None:
    return {"content": openai.logprob_entries(tokens), "refusal": None} if request.logprobs else None


def _finish_reason(reply: Reply) -> str | None:
    return "tool_calls" if ends_in_tool_calls(reply) else reply.finish_reason
