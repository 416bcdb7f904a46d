"""Sorts an answer's text, as it comes, into thinking, the answer proper, and tool calls."""

import re
from typing import Literal

from shardctl.broker.core.interfaces import TextDelta
from shardctl.broker.text.detokenizer import Detokenizer, start_of_partial_match
from shardctl.broker.text.tool_call_formats import ToolCallFormat
from shardctl.shared.protocol.answer_format import ToolCallDelta

THINK, END_THINK = "<think>", "</think>"

# Whether an answer cannot think, may begin with a thought, or is inside one that the prompt has opened.
ThinkingState = Literal["never", "maybe", "begun"]

_CALL_HEAD = re.compile(r'\{"name": "([^"]+)", "\w+": ')


class OutputParser:
    def __init__(self, detokenizer: Detokenizer, thinking: ThinkingState, calls: "ToolCallParser | None") -> None:
        self._detokenizer = detokenizer
        self._thought = None if thinking == "never" else _ThinkingParser(thinking == "begun")
        self._calls = calls

    @property
    def matched_stop(self) -> str | None:
        return self._detokenizer.matched_stop

    def push(self, token: int) -> TextDelta:
        return self._split(self._detokenizer.push(token), is_last=False)

    def flush(self) -> TextDelta:
        return self._split(self._detokenizer.flush(), is_last=True)

    def _split(self, text: str, is_last: bool) -> TextDelta:
        thinking, text = self._thought.push(text, is_last) if self._thought else ("", text)
        text, calls = self._calls.push(text, is_last) if self._calls else (text, ())
        return TextDelta(text, thinking, calls)


class _ThinkingParser:
    """The white space around a thought, and around its tags, belongs to neither part."""

    def __init__(self, is_begun: bool) -> None:
        self._state: Literal["before", "inside", "after"] = "inside" if is_begun else "before"
        self._held = ""
        self._is_at_start = is_begun

    def push(self, text: str, is_last: bool) -> tuple[str, str]:
        text, self._held, thinking = self._held + text, "", ""
        if self._state == "before":
            if text.lstrip().startswith(THINK):
                self._state, self._is_at_start, text = "inside", True, text.lstrip().removeprefix(THINK)
            elif THINK.startswith(text.lstrip()) and not is_last:
                self._held = text
                return "", ""
            else:
                self._state = "after"
        if self._state == "inside":
            thinking, is_ended, text = self._trimmed(text).partition(END_THINK)
            if not is_ended:
                thinking, self._held = (thinking.rstrip(), "") if is_last else _release(thinking, END_THINK)
                return thinking, ""
            self._state, self._is_at_start = "after", True
        return thinking.rstrip(), self._trimmed(text)

    def _trimmed(self, text: str) -> str:
        text = text.lstrip() if self._is_at_start else text
        self._is_at_start &= not text
        return text


class ToolCallParser:
    """From the first call on, the grammar allows nothing but calls in their exact format."""

    def __init__(self, format: ToolCallFormat, names: list[str]) -> None:
        self._marker = format.marker
        self._heads = tuple(map(format.head, names))
        self._state: Literal["text", "head", "arguments", "never"] = "text"
        self._held = ""
        self._index = -1
        self._depth = 0
        self._is_in_string = self._is_escaped = False

    def push(self, text: str, is_last: bool) -> tuple[str, tuple[ToolCallDelta, ...]]:
        self._held += text
        text, pieces = "", []
        if self._state in ("text", "never"):
            text = self._take_text(is_last)
        while self._held and self._state in ("head", "arguments"):
            name = None
            if self._state == "head":
                if not (head := _CALL_HEAD.search(self._held)):
                    break
                name, self._held, self._state = head[1], self._held[head.end() :], "arguments"
                self._index += 1
            pieces.append(ToolCallDelta(self._index, name, self._take_arguments()))
        return text, tuple(pieces)

    def _take_text(self, is_last: bool) -> str:
        text = self._held
        if self._marker and self._marker in text:
            text, _, self._held = text.partition(self._marker)
            self._state = "head"
            return text.rstrip()
        if self._marker and not is_last:
            text, self._held = _release(text, self._marker)
            return text
        if not self._marker and self._state == "text":
            if text.lstrip().startswith(self._heads):
                self._state = "head"
                return ""
            if any(head.startswith(text.lstrip()) for head in self._heads) and not is_last:
                return ""
            self._state = "never"
        self._held = ""
        return text

    def _take_arguments(self) -> str:
        """Up to the brace that closes them, or else all that there is."""
        end = len(self._held)
        for at, character in enumerate(self._held):
            if self._is_in_string:
                self._is_in_string = self._is_escaped or character != '"'
                self._is_escaped = not self._is_escaped and character == "\\"
                continue
            self._is_in_string = character == '"'
            self._depth += (character == "{") - (character == "}")
            if self._depth == 0:
                end, self._state = at + 1, "head"
                break
        arguments, self._held = self._held[:end], self._held[end:]
        return arguments


def _release(text: str, marker: str) -> tuple[str, str]:
    """Hold back what may be the start of the marker, and the white space before it."""
    released = text[: start_of_partial_match(text, marker)].rstrip()
    return released, text[len(released) :]
