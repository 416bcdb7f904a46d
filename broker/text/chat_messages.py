"""Converts chat messages, in whichever API's shape they come, to the one that chat templates expect."""

import hashlib
import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from shardctl.broker.text.thinking_formats import ThinkingFormat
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
    return merge_runs(normalised, ("system",))


def texts_of(messages: list[ChatMessage], answer_format: AnswerFormat) -> Iterator[str]:
    """Yield all the text that a template would be given, to be measured."""
    for message in messages:
        yield message["content"]
        yield message.get("reasoning_content", "")
        yield message.get("name", "")
        for call in message.get("tool_calls", ()):
            yield call["function"]["name"]
            yield _as_text(call["function"]["arguments"])
    for tool in answer_format.tools:
        yield _as_text(tool_definition(tool))
    yield _as_text(answer_format.chat_template_kwargs or "")


def with_thinking_tags(message: ChatMessage, format: ThinkingFormat, trust: Callable[[str], str]) -> ChatMessage:
    """Trust the tags of the thought that begins a past answer. The prompt may have held the opening one."""
    thought, end, answer = message["content"].partition(format.end)
    space, start, rest = thought.partition(format.start)
    if message["role"] != "assistant" or not end or (start and space.strip()):
        return message
    return message | {"content": space + trust(start) + rest + trust(end) + answer}


def with_thinking_apart(message: ChatMessage, format: ThinkingFormat) -> ChatMessage:
    """Move the thinking that an answer holds in tags to `reasoning_content`."""
    if message["role"] != "assistant" or "reasoning_content" in message or format.end not in message["content"]:
        return message
    parts = message["content"].split(format.end)
    thinking = parts[0].rpartition(format.start)[2]
    return message | {"reasoning_content": thinking.strip("\n"), "content": parts[-1].lstrip("\n")}


def with_thinking_under(key: str, message: ChatMessage) -> ChatMessage:
    """Give a past answer's thinking also under the key that a template reads."""
    return message | {key: message["reasoning_content"]} if "reasoning_content" in message else message


def with_system_in_last_user_turn(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Rewrite a chat that opens with a system prompt, for a template that would drop it."""
    system, *turns = messages
    for at in reversed(range(len(turns))):
        if turns[at]["role"] == "user":
            turns[at] = turns[at] | {"content": f"{system['content']}\n\n{turns[at]['content']}"}
            return turns
    return [system | {"role": "user"}, *turns]


def stricter_chats(messages: list[ChatMessage], shows_system: bool) -> Iterator[list[ChatMessage]]:
    """Yield rewritings of a chat that a template has refused, the most faithful first."""
    fillers = ("", "...")  # some templates refuse an empty turn
    if shows_system and messages[0]["role"] == "system":
        for filler in fillers:
            yield [messages[0], *_with_alternating_roles(messages[1:], filler)]
    for filler in fillers:
        yield _with_alternating_roles(messages, filler)


def _with_alternating_roles(messages: list[ChatMessage], filler: str) -> list[ChatMessage]:
    """Rewrite a chat for templates that take no system role, and want the user and the assistant to speak in turn.

    `filler` stands in for each turn that is missing. To such templates, calls and their results are no turns.
    """
    without_system = [message | {"role": "user"} if message["role"] == "system" else message for message in messages]
    alternating: list[ChatMessage] = []
    due = "user"
    for message in merge_runs(without_system, ("user", "assistant")):
        if message["role"] != "tool":
            if message["role"] != due:
                alternating.append({"role": due, "content": filler})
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
    message: ChatMessage = {"role": role, "content": content_text(number, given.get("content"))}
    if role == "tool":
        message["tool_call_id"] = _call_id(given.get("tool_call_id"))
        if isinstance(given.get("name"), str):
            message["name"] = given["name"]
    if role == "assistant" and (thinking := given.get("reasoning_content") or given.get("thinking")):
        message["reasoning_content"] = content_text(number, thinking)
    if role == "assistant" and (calls := given.get("tool_calls")):
        if not isinstance(calls, list):
            raise InvalidRequestError(f"The `tool_calls` of message {number} must be a list.")
        message["tool_calls"] = [_normalise_call(number, call) for call in calls]
    return message


def content_text(number: int, content: object) -> str:
    match content:
        case None:
            return ""
        case (str() as text) | {"type": "text" | "input_text" | "output_text", "text": str() as text}:
            return text
        case {"type": "refusal", "refusal": str() as text}:
            return text
        case list() as parts if not any(isinstance(part, list) for part in parts):
            return "\n".join(content_text(number, part) for part in parts)
        case {"type": str() as kind} if kind != "text":
            raise InvalidRequestError(
                f"Message {number} has a part of type {kind!r:.80}. Only text and pictures are supported."
            )
    raise InvalidRequestError(f"The content of message {number} must be a string, or a list of parts.")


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


def _call_id(given: object) -> str:
    """Make an id nine letters and digits, on which Mistral's templates insist."""
    if isinstance(given, str) and re.fullmatch(r"[A-Za-z0-9]{9}", given):
        return given
    return hashlib.sha256(ascii(given).encode()).hexdigest()[:9]


def tool_definition(tool: Tool) -> ChatMessage:
    parameters = tool.parameters or {"type": "object", "properties": {}}
    return {"name": tool.name, "description": tool.description or "", "parameters": parameters}


def merge_runs(messages: list[ChatMessage], roles: tuple[str, ...]) -> list[ChatMessage]:
    """Join each run of messages that have one of these roles. A message with tool calls stays apart."""
    merged: list[ChatMessage] = []
    for role, run in itertools.groupby(messages, lambda message: None if "tool_calls" in message else message["role"]):
        turns = list(run)
        if role in roles:
            merged.append(turns[0] | {"content": "\n\n".join(turn["content"] for turn in turns)})
        else:
            merged += turns
    return merged
