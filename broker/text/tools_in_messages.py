"""Gives a chat template tools and past calls, and writes into the messages whatever of them it cannot show."""

import itertools
import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator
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
    if not format.shows_text_with_calls:
        messages = list(_without_both_text_and_thinking(messages))
    if format.between is None:
        messages = _one_call_each(_with_results_in_order(messages))
    if format.call_id:
        messages = list(with_call_ids(_with_results_in_order(messages), format.call_id))
    if not format.shows_calls:
        messages = [_with_calls_in_text(message, format, trust) for message in messages]
    if format.shows_tools:
        return messages, definitions or None
    if tools:
        leading_system = list(itertools.takewhile(lambda message: message["role"] == "system", messages))
        instructions = _tool_instructions(tools, _trusted(format, trust))
        messages.insert(len(leading_system), {"role": "system", "content": instructions})
    if not format.shows_results and any(message["role"] == "tool" for message in messages):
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


def _without_both_text_and_thinking(messages: list[ChatMessage]) -> Iterator[ChatMessage]:
    """Make the text before calls a part of their thinking. Earlier turns, which show no thinking, keep the text."""
    last_question = max((at for at, message in enumerate(messages) if message["role"] == "user"), default=-1)
    for at, message in enumerate(messages):
        if "tool_calls" in message and message["content"]:
            message = dict(message)
            thinking = message.pop("reasoning_content", "")
            if at > last_question:
                message |= {"reasoning_content": f"{thinking}\n\n{message['content']}".lstrip(), "content": ""}
        yield message


def _one_call_each(messages: Iterable[ChatMessage]) -> list[ChatMessage]:
    """Give each call a message, and put its result next, since such templates tell a result by the call before it."""
    parted: list[ChatMessage] = []
    waiting: deque[ChatMessage] = deque()  # the later calls of the last message
    for message in messages:
        if message["role"] != "tool":
            parted += waiting
            waiting.clear()
        elif waiting and parted[-1]["role"] == "tool":
            parted.append(waiting.popleft())
        if calls := message.get("tool_calls"):
            waiting += ({"role": "assistant", "content": "", "tool_calls": [call]} for call in calls[1:])
            message = message | {"tool_calls": calls[:1]}
        parted.append(message)
    return [*parted, *waiting]


def _with_results_in_order(messages: list[ChatMessage]) -> Iterator[ChatMessage]:
    """Sort each run of results as their calls are. A client may send them as they finish."""
    calls: list[ChatMessage] = []
    for are_results, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        turns = list(run)
        if not are_results:
            calls = turns[-1].get("tool_calls", [])
        elif sorted(call["id"] for call in calls) == sorted(result["tool_call_id"] for result in turns):
            places = {call["id"]: at for at, call in enumerate(calls)}
            turns.sort(key=lambda result: places[result["tool_call_id"]])
        yield from turns


def with_call_ids(messages: Iterable[ChatMessage], pattern: str) -> Iterator[ChatMessage]:
    """Name the calls as the model does, and each result after the next call that has had none."""
    count = itertools.count()
    unanswered: deque[ChatMessage] = deque()
    for message in messages:
        if calls := message.get("tool_calls"):
            calls = [call | {"id": pattern.format(name=call["function"]["name"], index=next(count))} for call in calls]
            unanswered = deque(calls)
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool" and unanswered:
            call = unanswered.popleft()
            message = message | {"tool_call_id": call["id"], "name": call["function"]["name"]}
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
