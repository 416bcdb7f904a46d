"""Converts chat messages, in whichever API's shape they come, to the one that chat templates expect."""

import hashlib
import itertools
import json
from collections.abc import Iterator
from typing import Any

from shardctl.broker.text.thinking_formats import ThinkingFormat
from shardctl.broker.text.tool_call_formats import ToolCallFormat
from shardctl.shared.errors import InvalidRequestError
from shardctl.shared.protocol.answer_format import AnswerFormat, Tool

ChatMessage = dict[str, Any]

# Only these, because some templates make a control token of a role's name.
_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
    "ipython": "tool",
}


def normalise_messages(messages: list[dict[Any, Any]]) -> list[ChatMessage]:
    """Give every message a role and a text. The arguments of calls stay as they came, since parsing them is slow."""
    normalised = [_normalise_message(number, message) for number, message in enumerate(messages, 1)]
    return _merge_runs(normalised, ("system",))


def texts_of(messages: list[ChatMessage], answer_format: AnswerFormat) -> Iterator[str]:
    """Yield all the text that a template would be given, to be measured."""
    for message in messages:
        yield message["content"]
        yield message.get("reasoning_content", "")
        for call in message.get("tool_calls", ()):
            yield call["function"]["name"]
            yield _as_text(call["function"]["arguments"])
    for tool in answer_format.tools:
        yield _as_text(_tool_definition(tool))
    yield _as_text(answer_format.chat_template_kwargs or "")


def for_template(
    messages: list[ChatMessage], tools: tuple[Tool, ...], format: ToolCallFormat
) -> tuple[list[ChatMessage], Any]:
    """Return the messages and the tools to give the template. One that knows no tools gets them in the messages."""
    messages = [_with_parsed_arguments(message) for message in messages]
    definitions = [{"type": "function", "function": _tool_definition(tool)} for tool in tools]
    if format.is_native:
        if not format.marker:
            messages = list(_one_call_each(messages))
        return messages, definitions or None
    plain = [_in_plain_text(message, format) for message in messages]
    if tools:
        leading_system = list(itertools.takewhile(lambda message: message["role"] == "system", plain))
        plain.insert(len(leading_system), {"role": "system", "content": _tool_instructions(definitions, format)})
    has_tool_results = any(message["role"] == "tool" for message in messages)  # which are now the user's
    return _merge_runs(plain, ("system", "user") if has_tool_results else ("system",)), None


def with_thinking_apart(message: ChatMessage, format: ThinkingFormat) -> ChatMessage:
    """Move the thinking that a past answer holds in tags to `reasoning_content`.

    Templates do this too, but leave stray line breaks once the tags have been marked as text.
    """
    if message["role"] != "assistant" or "reasoning_content" in message or format.end not in message["content"]:
        return message
    parts = message["content"].split(format.end)
    thinking = parts[0].rpartition(format.start)[2]
    return message | {"reasoning_content": thinking.strip("\n"), "content": parts[-1].lstrip("\n")}


def with_system_in_last_user_turn(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Rewrite a chat that opens with a system prompt, for a template that would drop it."""
    system, *turns = messages
    for at in reversed(range(len(turns))):
        if turns[at]["role"] == "user":
            turns[at] = turns[at] | {"content": f"{system['content']}\n\n{turns[at]['content']}"}
            return turns
    return [system | {"role": "user"}, *turns]


def with_alternating_roles(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Rewrite a chat for templates that take no system role, and want the user and the assistant to speak in turn.

    An empty turn stands in for each one that is missing. To such templates, calls and their results are no turns.
    """
    without_system = [message | {"role": "user"} if message["role"] == "system" else message for message in messages]
    alternating: list[ChatMessage] = []
    due = "user"
    for message in _merge_runs(without_system, ("user", "assistant")):
        if message["role"] != "tool":
            if message["role"] != due:
                alternating.append({"role": due, "content": ""})
            awaits_answer = message["role"] == "user" or "tool_calls" in message
            due = "assistant" if awaits_answer else "user"
        alternating.append(message)
    return alternating


def nested_keys(value: object) -> Iterator[str]:
    """Yield the keys of every dictionary in a JSON value."""
    pending = [value]
    while pending:
        match pending.pop():
            case dict() as mapping:
                yield from map(str, mapping)
                pending += mapping.values()
            case list() as items:
                pending += items


def _normalise_message(number: int, given: dict[Any, Any]) -> ChatMessage:
    role = _ROLES.get(str(given.get("role")))
    if role is None or (given.get("content") is None and role not in ("assistant", "tool")):
        raise InvalidRequestError(
            f"Message {number} needs a `content`, and a `role` that is system, developer, user, assistant or tool."
        )
    message: ChatMessage = {"role": role, "content": _content_text(number, given.get("content"))}
    if role == "tool":
        message["tool_call_id"] = _call_id(given.get("tool_call_id"))
    if role == "assistant" and (thinking := given.get("reasoning_content") or given.get("thinking")):
        message["reasoning_content"] = _content_text(number, thinking)
    if role == "assistant" and (calls := given.get("tool_calls")):
        if not isinstance(calls, list):
            raise InvalidRequestError(f"The `tool_calls` of message {number} must be a list.")
        message["tool_calls"] = [_normalise_call(number, call) for call in calls]
    return message


def _content_text(number: int, content: object) -> str:
    match content:
        case None:
            return ""
        case (str() as text) | {"type": "text" | "input_text" | "output_text", "text": str() as text}:
            return text
        case {"type": "refusal", "refusal": str() as text}:
            return text
        case list() as parts if not any(isinstance(part, list) for part in parts):
            return "\n".join(_content_text(number, part) for part in parts)
        case {"type": str() as kind} if kind != "text":
            raise InvalidRequestError(f"Message {number} has a part of type {kind!r:.80}. Only text is supported.")
    raise InvalidRequestError(f"The content of message {number} must be a string, or a list of text parts.")


def _normalise_call(number: int, call: object) -> ChatMessage:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(call, dict) or not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InvalidRequestError(f"A tool call in message {number} has no function name.")
    return {
        "id": _call_id(call.get("id")),
        "type": "function",
        "function": {"name": function["name"], "arguments": function.get("arguments")},
    }


def _as_text(value: object) -> str:
    if isinstance(value, str):
        return value
    try:
        return json.dumps(value, ensure_ascii=False, skipkeys=True, default=str)
    except RecursionError:
        raise InvalidRequestError(
            "A schema, a call's arguments or chat_template_kwargs is nested too deeply."
        ) from None


def _with_parsed_arguments(message: ChatMessage) -> ChatMessage:
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        arguments = _arguments_object(call["function"]["arguments"])
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls}


def _arguments_object(arguments: object) -> dict[str, Any]:
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments.strip() or "null")
        except (ValueError, RecursionError):  # cut short, and the model should see that it was
            return {"unparsed_arguments": arguments}
    if arguments is None:
        return {}
    return arguments if isinstance(arguments, dict) else {"value": arguments}


def _call_id(given: object) -> str:
    """Hash an id to nine letters and digits, on which Mistral's templates insist."""
    return hashlib.sha256(ascii(given).encode()).hexdigest()[:9]


def _tool_definition(tool: Tool) -> ChatMessage:
    parameters = tool.parameters or {"type": "object", "properties": {}}
    return {"name": tool.name, "description": tool.description or "", "parameters": parameters}


def _tool_instructions(tools: list[ChatMessage], format: ToolCallFormat) -> str:
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = format.write([("NAME", {"PARAMETER": "VALUE"})])
    return f"You can use these tools:\n{listing}\n\nTo use one, write this and wait for the result:\n{example}"


def _in_plain_text(message: ChatMessage, format: ToolCallFormat) -> ChatMessage:
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
    if "tool_calls" not in message:
        return message
    functions = [call["function"] for call in message["tool_calls"]]
    calls = format.write([(function["name"], function["arguments"]) for function in functions])
    return {"role": "assistant", "content": f"{message['content']}\n{calls}".lstrip()}


def _one_call_each(messages: list[ChatMessage]) -> Iterator[ChatMessage]:
    for message in messages:
        if calls := message.get("tool_calls"):
            yield from (message | {"tool_calls": [call]} for call in calls)
        else:
            yield message


def _merge_runs(messages: list[ChatMessage], roles: tuple[str, ...]) -> list[ChatMessage]:
    """Join each run of messages that have one of these roles. A message with tool calls stays apart."""
    merged: list[ChatMessage] = []
    for role, run in itertools.groupby(messages, lambda message: None if "tool_calls" in message else message["role"]):
        turns = list(run)
        if role in roles:
            merged.append(turns[0] | {"content": "\n\n".join(turn["content"] for turn in turns)})
        else:
            merged += turns
    return merged
