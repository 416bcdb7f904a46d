"""Takes tool calls out of an answer's text as it comes, and gives their arguments as JSON whatever the format."""

import re
from collections.abc import Sequence
from typing import Literal

from shardctl.broker.text.argument_parsers import JsonArguments, QuotedArguments, TaggedArguments
from shardctl.broker.text.detokenizer import hold_back
from shardctl.broker.text.tool_call_formats import ID, ID_PATTERN, ArgumentTags, QuoteTag, ToolCallFormat
from shardctl.shared.protocol.answer_format import Tool, ToolCallDelta

ArgumentParser = JsonArguments | TaggedArguments | QuotedArguments


class ToolCallParser:
    """Separates tool calls from text. It relies on the grammar: from the first call on, only exact calls can come."""

    def __init__(self, format: ToolCallFormat, tools: Sequence[Tool]) -> None:
        self._format = format
        self._schemas = {tool.name: tool.parameters or {} for tool in tools}
        # A call without the marker can only begin the answer.
        unmarked = format.other_head if format.marker else (format.before_name, format.after_name)
        self._unmarked_heads = tuple(tool.name.join(unmarked) for tool in tools) if unmarked else ()
        self._unmarked_head = _head_pattern(*unmarked) if unmarked else None
        self._next_head = _head_pattern(format.before + format.before_name, format.after_name)
        self._state: Literal["start", "text", "calls"] = "start"
        self._held = ""  # what has not been parsed yet
        self._index = -1  # of the current call
        self._arguments: ArgumentParser | None = None  # those that are being written

    def push(self, text: str, is_last: bool) -> tuple[str, tuple[ToolCallDelta, ...]]:
        """Return the new text and the new pieces of calls."""
        self._held += text
        if self._state == "start":
            self._judge_start(is_last)
        text = self._take_text(is_last) if self._state == "text" else ""
        deltas = []
        while self._held and self._state == "calls":
            name = None
            if self._arguments is None:
                if not (head := self._next_head.match(self._held)):
                    break
                name = head[1]
                self._held = self._held[head.end() :]
                self._arguments = self._begin_call(name)
            arguments, self._held = self._arguments.take(self._held)
            if name or arguments:
                deltas.append(ToolCallDelta(self._index, name, arguments))
            if not self._arguments.is_whole:
                break
            self._arguments = None
        return text, tuple(deltas)

    def _begin_call(self, name: str) -> ArgumentParser:
        format = self._format
        self._index += 1
        self._next_head = _head_pattern(
            format.after_arguments + (format.between or "") + format.before_name, format.after_name
        )
        match format.arguments:
            case ArgumentTags() as tags:
                return TaggedArguments(tags, format.after_arguments, self._schemas.get(name, {}))
            case QuoteTag(tag):
                return QuotedArguments(tag)
        return JsonArguments()

    def _judge_start(self, is_last: bool) -> None:
        """Leave the start once it is plain whether the answer begins with a call that has no marker."""
        start = self._held.lstrip()
        if self._unmarked_head and start.startswith(self._unmarked_heads):
            self._state = "calls"
            self._next_head = self._unmarked_head
        elif is_last or not any(head.startswith(start) for head in self._unmarked_heads):
            self._state = "text"

    def _take_text(self, is_last: bool) -> str:
        text = self._held
        marker = self._format.marker
        if marker and marker in text:
            text, _, self._held = text.partition(marker)
            self._state = "calls"
            return text.rstrip()
        text, self._held = hold_back(text, marker) if marker and not is_last else (text, "")
        return text


def _head_pattern(before_name: str, after_name: str) -> re.Pattern[str]:
    """Match a call up to its arguments. The group is the name, which is whole once something follows it."""
    before = re.escape(before_name.lstrip()).replace(ID, ID_PATTERN)
    after = re.escape(after_name).replace(ID, ID_PATTERN) or r"(?=[^\w.:/-])"
    return re.compile(rf"\s*{before}([\w.:/-]+){after}")
