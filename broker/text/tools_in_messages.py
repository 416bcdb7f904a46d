"""Gives a chat template tools and past calls, and writes into the messages whatever of them it cannot show."""

import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from shardctl.broker.text.chat_messages import ChatMessage, merge_runs, tool_definition
from shardctl.broker.text.tool_call_formats import ToolCallFormat
from shardctl.shared.protocol.answer_format import Tool


def for_template(
    messages: list[ChatMessage], tools: tuple[Tool, ...], format: ToolCallFormat, trust: Callable[[str], str]
) -> tuple[list[ChatMessage], Any]:
    """Return the messages and the tools to give the template. `trust` is for the tags that are written here."""
    messages = [_with_parsed_arguments(message) for message in messages]
    definitions = [{"type": "function", "function": tool_definition(tool)} for tool in tools]
    if format.between is None:
        messages = list(_one_call_each(messages))
    if not format.shows_calls:
        messages = [_with_calls_in_text(message, format, trust) for message in messages]
    if format.shows_tools:
        return messages, definitions or None
    if tools:
        leading_system = list(itertools.takewhile(lambda message: message["role"] == "system", messages))
        instructions = _tool_instructions(tools, _trusted(format, trust))
        messages.insert(len(leading_system), {"role": "system", "content": instructions})
    if not format.shows_calls and any(message["role"] == "tool" for message in messages):
        return merge_runs([_with_result_as_user(message, trust) for message in messages], ("system", "user")), None
    return merge_runs(messages, ("system",)), None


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


def _one_call_each(messages: list[ChatMessage]) -> Iterator[ChatMessage]:
    for message in messages:
        if calls := message.get("tool_calls"):
            yield from (message | {"tool_calls": [call]} for call in calls)
        else:
            yield message


def _trusted(format: ToolCallFormat, trust: Callable[[str], str]) -> ToolCallFormat:
    """Return a format that writes its own tags as control tokens, and those within arguments as text."""
    return replace(
        format,
        marker=trust(format.marker),
        between=format.between and trust(format.between),
        after=trust(format.after),
        before_name=trust(format.before_name),
        after_name=trust(format.after_name),
        after_arguments=trust(format.after_arguments),
    )


def _tool_instructions(tools: tuple[Tool, ...], format: ToolCallFormat) -> str:
    listing = "\n".join(json.dumps(tool_definition(tool), ensure_ascii=False) for tool in tools)
    example = format.write([("NAME", {"PARAMETER": "VALUE"})])
    return f"You can use these tools:\n{listing}\n\nTo use one, write this and wait for the result:\n{example}"


def _with_calls_in_text(message: ChatMessage, format: ToolCallFormat, trust: Callable[[str], str]) -> ChatMessage:
    if "tool_calls" not in message:
        return message
    functions = [call["function"] for call in message["tool_calls"]]
    calls = _trusted(format, trust).write([(function["name"], function["arguments"]) for function in functions])
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": f"{message['content']}\n{calls}".lstrip()}


def _with_result_as_user(message: ChatMessage, trust: Callable[[str], str]) -> ChatMessage:
    if message["role"] != "tool":
        return message
    return {"role": "user", "content": f"{trust('<tool_response>')}\n{message['content']}\n{trust('</tool_response>')}"}
