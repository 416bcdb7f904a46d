"""Takes tool calls out of an answer's text as it comes, and gives their arguments as JSON whatever the format."""

import json
import re
from collections.abc import Sequence
from typing import Literal

from shardctl.broker.text.argument_types import ALL_TYPES, arguments_of, type_of, types_of
from shardctl.broker.text.detokenizer import hold_back, start_of_partial_match
from shardctl.broker.text.schemas import Schema
from shardctl.broker.text.tool_call_formats import ID, ID_PATTERN, ArgumentTags, ToolCallFormat
from shardctl.shared.protocol.answer_format import Tool, ToolCallDelta

_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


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
        self._arguments: _JsonArguments | _TaggedArguments | None = None  # those that are being written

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

    def _begin_call(self, name: str) -> "_JsonArguments | _TaggedArguments":
        format = self._format
        self._index += 1
        self._next_head = _head_pattern(format, format.after_arguments + (format.between or ""))
        if format.argument_tags is None:
            return _JsonArguments()
        return _TaggedArguments(format.argument_tags, format.after_arguments, self._schemas.get(name, {}))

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


class _JsonScanner:
    """Follows JSON just far enough to know its strings, and to count the braces outside them."""

    def __init__(self) -> None:
        self.depth = 0
        self.is_in_string = False
        self._is_escaped = False

    def scan(self, character: str) -> None:
        if self._is_escaped:
            self._is_escaped = False
        elif character == '"':
            self.is_in_string = not self.is_in_string
        elif self.is_in_string:
            self._is_escaped = character == "\\"
        elif character == "{":
            self.depth += 1
        elif character == "}":
            self.depth -= 1


class _JsonArguments:
    """The arguments of one call, written as a JSON object."""

    def __init__(self) -> None:
        self.is_whole = False
        self._scanner = _JsonScanner()

    def take(self, text: str) -> tuple[str, str]:
        """Return more of the arguments, and the text that is left."""
        for at, character in enumerate(text):
            self._scanner.scan(character)
            if self._scanner.depth == 0:
                self.is_whole = True
                return text[: at + 1], text[at + 1 :]
        return text, ""


class _TaggedArguments:
    """The arguments of one call, written one by one between tags. Their JSON is closed only when the call is."""

    def __init__(self, tags: ArgumentTags, end: str, schema: Schema) -> None:
        self.is_whole = False
        self._tags = tags
        self._end = end
        self._schema = schema
        self._arguments = arguments_of(schema)
        self._unsent = "{"
        self._separator = ""
        self._value: _TaggedValue | None = None  # the one that is being written

    def take(self, text: str) -> tuple[str, str]:
        """Return more of the arguments as JSON, and the text that is left."""
        tags = self._tags
        written, self._unsent = self._unsent, ""
        while True:
            if self._value:
                piece, text = self._value.take(text)
                written += piece
                if not self._value.is_whole:
                    return written, text
                self._value = None
            elif text.startswith(self._end):
                self.is_whole = True
                return written + "}", text
            elif text.startswith(tags.before_key) and tags.before_value in text.removeprefix(tags.before_key):
                key, _, text = text.removeprefix(tags.before_key).partition(tags.before_value)
                written += f"{self._separator}{json.dumps(key, ensure_ascii=False)}: "
                self._separator = ", "
                types = types_of(self._arguments.schema_of(key), self._schema)
                self._value = _TaggedValue(tags, types or set(ALL_TYPES))
            else:
                return written, text


class _TaggedValue:
    """One value up to its closing tag. One that can only be a bare string is streamed; any other comes whole."""

    def __init__(self, tags: ArgumentTags, types: set[str]) -> None:
        self.is_whole = False
        self._tags = tags
        self._types = types
        self._pieces: list[str] = []
        self._scanner = _JsonScanner()

    def take(self, text: str) -> tuple[str, str]:
        """Return more of the value as JSON, and the text that is left."""
        is_first = not self._pieces
        piece, text = self._split(text)
        self._pieces.append(piece)
        if self._types != {"string"} or self._tags.string_wrapper:
            return self._as_json("".join(self._pieces)) if self.is_whole else "", text
        opening = '"' if is_first else ""
        closing = '"' if self.is_whole else ""
        return opening + json.dumps(piece, ensure_ascii=False)[1:-1] + closing, text

    def _split(self, text: str) -> tuple[str, str]:
        """Return the part of the text that surely belongs to the value, and what is left."""
        end = self._tags.after_value
        if "string" in self._types:
            at = text.find(end) if end in text else start_of_partial_match(text, end)
        else:  # a string within the JSON may hold the tag
            at = 0
            while at < len(text) and (self._scanner.is_in_string or not end.startswith(text[at : at + len(end)])):
                self._scanner.scan(text[at])
                at += 1
        self.is_whole = text.startswith(end, at)
        return text[:at], text[at:].removeprefix(end)

    def _as_json(self, text: str) -> str:
        """Take the text as JSON if that gives another type that the schema allows, or else as a string."""
        spelt = _PYTHON_CONSTANTS.get(text, text) if self._tags.python_constants else text
        kind = _json_type(spelt)
        if kind != "string" and (kind in self._types or "string" not in self._types):
            return spelt
        before, after = self._tags.string_wrapper or ("", "")
        if text.startswith(before) and text.endswith(after):
            text = text.removeprefix(before).removesuffix(after)
        return json.dumps(text, ensure_ascii=False)


def _json_type(text: str) -> str:
    """Return the type of this JSON, or `string` if it is none."""
    try:
        # `float` takes any number of digits, and `int` refuses NaN and Infinity, which are no JSON.
        return type_of(json.loads(text, parse_int=float, parse_constant=int))
    except (ValueError, RecursionError):
        return "string"
