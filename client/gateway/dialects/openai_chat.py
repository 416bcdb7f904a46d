"""OpenAI's /v1/chat/completions."""

from shardctl.client.gateway.completion import ChoiceDelta, CompletionRequest, RequestContext, ends_in_tool_calls
from shardctl.client.gateway.dialects import openai
from shardctl.client.gateway.dialects.fields import new_id, non_empty, parse_fields, with_any_value
from shardctl.client.gateway.handlers import Json, StreamedBody
from shardctl.client.keywords import GenerateKwargs
from shardctl.client.replies import Reply, ToolCall
from shardctl.shared.errors import InvalidRequestError
from shardctl.shared.protocol.messages import Token

IGNORED = openai.IGNORED | with_any_value("prediction") | {"modalities": ["text"], "verbosity": "medium"}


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
    chat_template_kwargs: Json | None = None


async def complete(body: Json, context: RequestContext) -> Json | StreamedBody:
    request = parse_fields(_Request, body, IGNORED)
    translated = CompletionRequest(
        prompts=[request.messages], keywords=_keywords(request), choices=request.n, spell=request.logprobs
    )
    completion = await context.complete(request.model, translated)
    head = {
        "id": new_id("chatcmpl-"),
        "object": "chat.completion",
        "created": completion.created,
        "model": completion.model,
    }
    if request.stream:
        return openai.stream(
            request, completion, head | {"object": "chat.completion.chunk"}, _ChunkWriter(request).choices
        )
    choices = [
        {
            "index": index,
            "message": _message(reply),
            "logprobs": _logprobs(request, completion.generations[index].tokens),
            "finish_reason": _finish_reason(reply),
        }
        for index, reply in enumerate(await completion.replies())
    ]
    return head | {"choices": choices, "usage": openai.usage(completion, request.n)}


def _keywords(request: _Request) -> GenerateKwargs:
    if request.top_logprobs and not request.logprobs:
        raise InvalidRequestError("top_logprobs needs logprobs to be true.")
    return request.keywords() | GenerateKwargs(
        max_tokens=request.max_tokens if request.max_completion_tokens is None else request.max_completion_tokens,
        top_logprobs=request.top_logprobs,
        json_schema=request.response_format.to_schema() if request.response_format else None,
        tools=request.tools,
        tool_choice=request.tool_choice,
        parallel_tool_calls=request.parallel_tool_calls,
        thinking=openai.thinking(request.reasoning_effort or None),
        chat_template_kwargs=request.chat_template_kwargs,
    )


class _ChunkWriter:
    """Writes the `choices` of a stream's chunks."""

    def __init__(self, request: _Request) -> None:
        self._request = request
        self._call_ids: dict[int, list[str]] = {}  # the tool calls so far, for each choice that has begun

    def choices(self, delta: ChoiceDelta) -> list[Json]:
        """Return an entry for each chunk. The role comes first and the finish reason last, in chunks of their own."""
        blank: Json = {"index": delta.choice, "delta": {}, "logprobs": None, "finish_reason": None}
        choices = []
        if delta.choice not in self._call_ids:
            self._call_ids[delta.choice] = []
            choices.append(blank | {"delta": {"role": "assistant", "content": ""}})
        calls = [self._tool_call_delta(delta.choice, call) for call in delta.tool_calls]
        added = non_empty(reasoning_content=delta.thinking, content=delta.text, tool_calls=calls)
        if added or (self._request.logprobs and delta.tokens):
            choices.append(blank | {"delta": added, "logprobs": _logprobs(self._request, delta.tokens)})
        if delta.reply:
            choices.append(blank | {"finish_reason": _finish_reason(delta.reply)})
        return choices

    def _tool_call_delta(self, choice: int, call: ToolCall) -> Json:
        known = self._call_ids[choice]
        if call.id in known:
            return {"index": known.index(call.id), "function": {"arguments": call.arguments}}
        known.append(call.id)
        return {"index": len(known) - 1} | _tool_call(call)


def _message(reply: Reply) -> Json:
    content = None if reply.tool_calls and not reply.text else reply.text
    message: Json = {"role": "assistant", "content": content, "refusal": None}
    calls = [_tool_call(call) for call in reply.tool_calls]
    return message | non_empty(reasoning_content=reply.thinking, tool_calls=calls)


def _tool_call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _logprobs(request: _Request, tokens: list[Token]) -> Json | None:
    return {"content": openai.logprob_entries(tokens), "refusal": None} if request.logprobs else None


def _finish_reason(reply: Reply) -> str | None:
    return "tool_calls" if ends_in_tool_calls(reply) else reply.finish_reason
