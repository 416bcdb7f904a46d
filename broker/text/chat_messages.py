"""Messages, however a client spells them, as chat templates expect them."""

import hashlib
import itertools
import json
from collections.abc import Iterator
from typing import Any

from shardctl.broker.text.tool_call_formats import ToolCallFormat
from shardctl.shared.errors import InvalidRequestError
from shardctl.shared.protocol.answer_format import Tool

ChatMessage = dict[str, Any]

# Only these, because some templates make a control token of a role's name.
_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    **{"developer": "system", "function": "tool", "ipython": "tool"},
}


def normalise_messages(messages: list[dict[Any, Any]]) -> list[ChatMessage]:
    """Every message has a role and a text, and the arguments of every call are an object."""
    return _merged([_message(number, message) for number, message in enumerate(messages, 1)], ("system",))


def for_template(
    messages: list[ChatMessage], tools: tuple[Tool, ...], format: ToolCallFormat
) -> tuple[list[ChatMessage], Any]:
    """The messages and the tools to give the template. One that knows no tools gets them in the messages."""
    described = [{"type": "function", "function": _described(tool)} for tool in tools]
    if format.is_native:
        return messages if format.marker else list(_one_call_each(messages)), described or None
    spelt = [_in_plain_text(message, format) for message in messages]
    instruction = [{"role": "system", "content": _instruction(described, format)}] * bool(tools)
    opening = sum(1 for _ in itertools.takewhile(lambda message: message["role"] == "system", spelt))
    roles = ("system", "user") if any(message["role"] == "tool" for message in messages) else ("system",)
    return _merged(spelt[:opening] + instruction + spelt[opening:], roles), None


def with_alternating_roles(messages: list[ChatMessage]) -> list[ChatMessage]:
    """For templates that take no system role, or no two turns of one role in a row."""
    return _merged([m | {"role": "user"} if m["role"] == "system" else m for m in messages], ("user", "assistant"))


def nested_keys(value: object) -> Iterator[str]:
    pending = [value]
    while pending:
        match pending.pop():
            case dict() as mapping:
                yield from map(str, mapping)
                pending += mapping.values()
            case list() as items:
                pending += items


def _message(number: int, given: dict[Any, Any]) -> ChatMessage:
    role = _ROLES.get(str(given.get("role")))
    if role is None or (given.get("content") is None and role not in ("assistant", "tool")):
        raise InvalidRequestError(
            f"Message {number} needs a `content`, and a `role` that is system, developer, user, assistant or tool."
        )
    message: ChatMessage = {"role": role, "content": _text(number, given.get("content"))}
    if role == "tool":
        message["tool_call_id"] = _call_id(given.get("tool_call_id"))
    if role == "assistant" and (thinking := given.get("reasoning_content") or given.get("thinking")):
        message["reasoning_content"] = _text(number, thinking)
    if role == "assistant" and (calls := given.get("tool_calls")):
        if not isinstance(calls, list):
            raise InvalidRequestError(f"The `tool_calls` of message {number} must be a list.")
        message["tool_calls"] = [_call(number, call) for call in calls]
    return message


def _text(number: int, content: object) -> str:
    match content:
        case None:
            return ""
        case (str() as text) | {"type": "text" | "input_text" | "output_text", "text": str() as text}:
            return text
        case {"type": "refusal", "refusal": str() as text}:
            return text
        case list() as parts if not any(isinstance(part, list) for part in parts):
            return "\n".join(_text(number, part) for part in parts)
        case {"type": str() as kind} if kind != "text":
            raise InvalidRequestError(f"Message {number} has a part of type {kind!r:.80}. Only text is supported.")
    raise InvalidRequestError(f"The content of message {number} must be a string, or a list of text parts.")


def _call(number: int, call: object) -> ChatMessage:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(call, dict) or not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InvalidRequestError(f"A tool call in message {number} has no function name.")
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments.strip() or "null")
        except (ValueError, RecursionError):  # cut short, and the model should see that it was
            arguments = {"unparsed_arguments": arguments}
    arguments = {} if arguments is None else arguments if isinstance(arguments, dict) else {"value": arguments}
    named = {"name": function["name"], "arguments": arguments}
    return {"id": _call_id(call.get("id")), "type": "function", "function": named}


def _call_id(given: object) -> str:
    """Mistral's templates insist on nine letters or digits."""
    return hashlib.sha256(ascii(given).encode()).hexdigest()[:9]


def _described(tool: Tool) -> ChatMessage:
    parameters = tool.parameters or {"type": "object", "properties": {}}
    return {"name": tool.name, "description": tool.description or "", "parameters": parameters}


def _instruction(tools: list[ChatMessage], format: ToolCallFormat) -> str:
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = format.write([("NAME", {"PARAMETER": "VALUE"})])
    return f"You can use these tools:\n{listing}\n\nTo use one, write this and wait for the result:\n{example}"


def _in_plain_text(message: ChatMessage, format: ToolCallFormat) -> ChatMessage:
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
    if "tool_calls" not in message:
        return message
    calls = format.write([(c["function"]["name"], c["function"]["arguments"]) for c in message["tool_calls"]])
    return {"role": "assistant", "content": f"{message['content']}\n{calls}".lstrip()}


def _one_call_each(messages: list[ChatMessage]) -> Iterator[ChatMessage]:
    for message in messages:
        yield from [message | {"tool_calls": [call]} for call in message.get("tool_calls", ())] or [message]


def _merged(messages: list[ChatMessage], roles: tuple[str, ...]) -> list[ChatMessage]:
    """Join each run of messages that have one of these roles."""
    merged: list[ChatMessage] = []
    for role, run in itertools.groupby(messages, lambda m: m["role"] if "tool_calls" not in m else None):
        turns = list(run)
        merged += [turns[0] | {"content": "\n\n".join(t["content"] for t in turns)}] if role in roles else turns
    return merged
