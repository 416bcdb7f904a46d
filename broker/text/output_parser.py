"""Sorts an answer's text, as it comes, into thinking, the answer proper, and tool calls."""

import re
from typing import Literal

from shardctl.broker.core.interfaces import TextDelta
from shardctl.broker.text.detokenizer import Detokenizer, start_of_partial_match
from shardctl.broker.text.tool_call_formats import ToolCallFormat
from shardctl.shared.protocol.answer_format import ToolCallDelta

THINK = "<think>"
END_THINK = "</think>"

# Whether an answer cannot think, may begin with a thought, or is inside one that the prompt has opened.
ThinkingState = Literal["never", "maybe", "begun"]

_CALL_HEAD = re.compile(r'\{"name": "([^"]+)", "\w+": ')


class OutputParser:
    """Turns one answer's tokens into `TextDelta`s: it detokenizes, takes the thinking out, and then the tool calls."""

    def __init__(self, detokenizer: Detokenizer, thinking: ThinkingState, tool_calls: "ToolCallParser | None") -> None:
        self._detokenizer = detokenizer
        self._thinking = None if thinking == "never" else _ThinkingParser(is_begun=thinking == "begun")
        self._tool_calls = tool_calls

    @property
    def matched_stop(self) -> str | None:
        return self._detokenizer.matched_stop

    def push(self, token: int) -> TextDelta:
        return self._parse(self._detokenizer.push(token), is_last=False)

    def flush(self) -> TextDelta:
        return self._parse(self._detokenizer.flush(), is_last=True)

    def _parse(self, text: str, is_last: bool) -> TextDelta:
        thinking = ""
        calls: tuple[ToolCallDelta, ...] = ()
        if self._thinking:
            thinking, text = self._thinking.push(text, is_last)
        if self._tool_calls:
            text, calls = self._tool_calls.push(text, is_last)
        return TextDelta(text, thinking, calls)


class _ThinkingParser:
    """Separates a leading `<think>` block from the rest. The white space around its tags belongs to neither part."""

    def __init__(self, is_begun: bool) -> None:
        self._state: Literal["before", "inside", "after"] = "inside" if is_begun else "before"
        self._held = ""  # text that may be the start of a tag
        self._follows_tag = is_begun  # nothing but white space has come since the last tag

    def push(self, text: str, is_last: bool) -> tuple[str, str]:
        """Return the new thinking and the new text."""
        text = self._held + text
        self._held = ""
        thinking = ""
        if self._state == "before":
            start = text.lstrip()
            if start.startswith(THINK):
                self._state = "inside"
                self._follows_tag = True
                text = start.removeprefix(THINK)
            elif THINK.startswith(start) and not is_last:
                self._held = text
                return "", ""
            else:
                self._state = "after"
        if self._state == "inside":
            thinking, end_tag, text = self._skip_space_after_tag(text).partition(END_THINK)
            if end_tag:
                self._state = "after"
                self._follows_tag = True
            elif not is_last:
                thinking, self._held = _hold_back(thinking, END_THINK)
        return thinking.rstrip(), self._skip_space_after_tag(text)

    def _skip_space_after_tag(self, text: str) -> str:
        if self._follows_tag:
            text = text.lstrip()
        if text:
            self._follows_tag = False
        return text


class ToolCallParser:
    """Separates tool calls from text. It relies on the grammar: from the first call on, only exact calls can come."""

    def __init__(self, format: ToolCallFormat, names: list[str]) -> None:
        self._marker = format.marker
        self._heads = tuple(format.head(name) for name in names)
        # "head" is up to a call's arguments. "text_only" is an answer that can no longer hold a call.
        self._state: Literal["text", "head", "arguments", "text_only"] = "text"
        self._held = ""  # what has not been parsed yet
        self._index = -1  # of the current call
        self._depth = 0  # of braces in its arguments
        self._is_in_string = False
        self._is_escaped = False

    def push(self, text: str, is_last: bool) -> tuple[str, tuple[ToolCallDelta, ...]]:
        """Return the new text and the new pieces of calls."""
        self._held += text
        text = ""
        deltas = []
        if self._state in ("text", "text_only"):
            text = self._take_text(is_last)
        while self._held and self._state in ("head", "arguments"):
            name = None
            if self._state == "head":
                if not (head := _CALL_HEAD.search(self._held)):
                    break
                name = head[1]
                self._held = self._held[head.end() :]
                self._state = "arguments"
                self._index += 1
            deltas.append(ToolCallDelta(self._index, name, self._take_arguments()))
        return text, tuple(deltas)

    def _take_text(self, is_last: bool) -> str:
        text = self._held
        if self._marker and self._marker in text:
            text, _, self._held = text.partition(self._marker)
            self._state = "head"
            return text.rstrip()
        if self._marker and not is_last:
            text, self._held = _hold_back(text, self._marker)
            return text
        if not self._marker and self._state == "text":
            if text.lstrip().startswith(self._heads):
                self._state = "head"
                return ""
            if any(head.startswith(text.lstrip()) for head in self._heads) and not is_last:
                return ""
            self._state = "text_only"
        self._held = ""
        return text

    def _take_arguments(self) -> str:
        """Take the arguments up to the brace that closes them, or else all that there is."""
        end = len(self._held)
        for at, character in enumerate(self._held):
            self._scan(character)
            if self._depth == 0:
                end = at + 1
                self._state = "head"
                break
        arguments = self._held[:end]
        self._held = self._held[end:]
        return arguments

    def _scan(self, character: str) -> None:
        """Follow JSON just far enough to count the braces outside strings."""
        if self._is_escaped:
            self._is_escaped = False
        elif character == '"':
            self._is_in_string = not self._is_in_string
        elif self._is_in_string:
            self._is_escaped = character == "\\"
        elif character == "{":
            self._depth += 1
        elif character == "}":
            self._depth -= 1


def _hold_back(text: str, marker: str) -> tuple[str, str]:
    """Split text into what is safe to release, and what may start the marker, with the white space before it."""
    released = text[: start_of_partial_match(text, marker)].rstrip()
    return released, text[len(released) :]
