"""OpenAI's /v1/chat/completions."""

from shardctl.client.gateway.completion import ChoiceDelta, CompletionRequest, RequestContext, ends_in_tool_calls
from shardctl.client.gateway.dialects import openai
from shardctl.client.gateway.dialects.fields import effort_kwargs, first_given, new_id, non_empty, parse_fields
from shardctl.client.gateway.handlers import Json, StreamedBody
from shardctl.client.keywords import GenerateKwargs
from shardctl.client.replies import Reply, ToolCall
from shardctl.shared.errors import InvalidRequestError
from shardctl.shared.protocol.messages import Token

_UNSUPPORTED = openai.UNSUPPORTED | {
    "modalities": ["text"],
    "audio": None,
    "web_search_options": None,
    "chat_template": None,
    "add_generation_prompt": True,
    "continue_final_message": False,
}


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
    functions: list[Json] | None = None  # the older form of tools
    function_call: str | Json | None = None  # and of tool_choice
    truncate: bool = False  # not OpenAI's: drop the oldest turns of a chat that is past the context

    @property
    def uses_functions(self) -> bool:
        """Whether the answer must be in the older form too, which has room for one call."""
        return bool(self.functions) and not self.tools

    def token_limit(self, default: int | None = None) -> int | None:
        if self.max_completion_tokens is None:
            return super().token_limit(default)
        return None if self.max_completion_tokens == -1 else self.max_completion_tokens


async def complete(body: Json, context: RequestContext) -> Json | StreamedBody:
    request = parse_fields(_Request, body, context, _UNSUPPORTED)
    messages = [_past_message(message) for message in request.messages]
    translated = CompletionRequest(
        prompts=[messages], keywords=_keywords(request), choices=request.n, spell=request.logprobs
    )
    if request.truncate:
        completion = await context.complete_truncating(request.model, translated, messages)
    else:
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
            "message": _message(request, reply),
            "logprobs": _logprobs(request, completion.generations[index].tokens),
            "finish_reason": _finish_reason(request, reply),
        }
        for index, reply in enumerate(await completion.replies())
    ]
    return head | {"choices": choices, "usage": openai.usage(completion, request.n)}


def _past_message(message: Json) -> Json:
    if message.get("function_call") and not message.get("tool_calls"):
        return message | {"tool_calls": [{"function": message["function_call"]}]}
    return message


def _keywords(request: _Request) -> GenerateKwargs:
    if request.top_logprobs and not request.logprobs:
        raise InvalidRequestError("top_logprobs needs logprobs to be true.")
    return request.keywords() | GenerateKwargs(
        top_logprobs=request.top_logprobs,
        json_schema=request.response_format.to_schema() if request.response_format else None,
        tools=request.tools or request.functions,
        tool_choice=first_given(request.tool_choice, request.function_call),
        parallel_tool_calls=False if request.uses_functions else request.parallel_tool_calls,
        thinking=openai.thinking(request.reasoning_effort or None),
        chat_template_kwargs=effort_kwargs(request.reasoning_effort) | (request.chat_template_kwargs or {}),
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
        added = non_empty(reasoning_content=delta.thinking, content=delta.text) | _call_fields(self._request, calls)
        if added or (self._request.logprobs and delta.tokens):
            choices.append(blank | {"delta": added, "logprobs": _logprobs(self._request, delta.tokens)})
        if delta.reply:
            choices.append(blank | {"finish_reason": _finish_reason(self._request, delta.reply)})
        return choices

    def _tool_call_delta(self, choice: int, call: ToolCall) -> Json:
        known = self._call_ids[choice]
        if call.id in known:
            return {"index": known.index(call.id), "function": {"arguments": call.arguments}}
        known.append(call.id)
        return {"index": len(known) - 1} | _tool_call(call)


def _message(request: _Request, reply: Reply) -> Json:
    content = None if reply.tool_calls and not reply.text else reply.text
    message: Json = {"role": "assistant", "content": content, "refusal": None}
    calls = [_tool_call(call) for call in reply.tool_calls]
    return message | non_empty(reasoning_content=reply.thinking) | _call_fields(request, calls)


def _call_fields(request: _Request, calls: list[Json]) -> Json:
    """Return the fields that hold a message's calls, or a chunk's pieces of them."""
    if not (calls and request.uses_functions):
        return non_empty(tool_calls=calls)
    arguments = "".join(call["function"]["arguments"] for call in calls)
    return {"function_call": calls[0]["function"] | {"arguments": arguments}}


def _tool_call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _logprobs(request: _Request, tokens: list[Token]) -> Json | None:
    return {"content": openai.logprob_entries(tokens), "refusal": None} if request.logprobs else None


def _finish_reason(request: _Request, reply: Reply) -> str | None:
    if not ends_in_tool_calls(reply):
        return reply.finish_reason
    return "function_call" if request.uses_functions else "tool_calls"
