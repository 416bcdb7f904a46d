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
        self._heads = tuple(format.head(tool.name) for tool in tools)
        self._next_head = _head_pattern(format, format.before)
        # "text_only" is an answer that can no longer hold a call.
        self._state: Literal["text", "calls", "text_only"] = "text"
        self._held = ""  # what has not been parsed yet
        self._index = -1  # of the current call
        self._arguments: ArgumentParser | None = None  # those that are being written

    def push(self, text: str, is_last: bool) -> tuple[str, tuple[ToolCallDelta, ...]]:
        """Return the new text and the new pieces of calls."""
        self._held += text
        text = "" if self._state == "calls" else self._take_text(is_last)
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
        self._next_head = _head_pattern(format, format.after_arguments + (format.between or ""))
        match format.arguments:
            case ArgumentTags() as tags:
                return TaggedArguments(tags, format.after_arguments, self._schemas.get(name, {}))
            case QuoteTag(tag):
                return QuotedArguments(tag)
        return JsonArguments()

    def _take_text(self, is_last: bool) -> str:
        text = self._held
        marker = self._format.marker
        if marker and marker in text:
            text, _, self._held = text.partition(marker)
            self._state = "calls"
            return text.rstrip()
        if marker and not is_last:
            text, self._held = hold_back(text, marker)
            return text
        if not marker and self._state == "text":
            if text.lstrip().startswith(self._heads):
                self._state = "calls"
                return ""
            if any(head.startswith(text.lstrip()) for head in self._heads) and not is_last:
                return ""
            self._state = "text_only"
        self._held = ""
        return text


def _head_pattern(format: ToolCallFormat, lead: str) -> re.Pattern[str]:
    """Match `lead` and a call up to its arguments. The group is the name, which is whole once something follows it."""
    before = re.escape((lead + format.before_name).lstrip()).replace(ID, ID_PATTERN)
    after = re.escape(format.after_name).replace(ID, ID_PATTERN)
    return re.compile(rf"\s*{before}([\w.:/-]+)(?=[^\w.:/-]){after}")
