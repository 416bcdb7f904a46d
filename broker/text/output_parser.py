"""Sorts an answer's text, as it comes, into thinking, the answer proper, and tool calls."""

from typing import Literal

from shardctl.broker.core.interfaces import TextDelta
from shardctl.broker.text.detokenizer import Detokenizer, hold_back, start_of_partial_match
from shardctl.broker.text.thinking_formats import THINK_TAGS, ThinkingFormat, ThinkingState
from shardctl.broker.text.tool_call_parser import ToolCallParser
from shardctl.shared.protocol.answer_format import ToolCallDelta


class OutputParser:
    """Turns one answer's tokens into `TextDelta`s: it detokenizes, takes the thinking out, and then the tool calls."""

    def __init__(
        self,
        detokenizer: Detokenizer,
        thinking: ThinkingState,
        tool_calls: ToolCallParser | None,
        thinking_format: ThinkingFormat = THINK_TAGS,
    ) -> None:
        self._detokenizer = detokenizer
        self._thinking = None if thinking == "never" else _ThinkingParser(thinking_format, is_begun=thinking == "begun")
        self._frame = _AnswerFrame(thinking_format) if thinking_format.before_answer else None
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
        if self._frame:
            text = self._frame.push(text, is_last)
        if self._tool_calls:
            text, calls = self._tool_calls.push(text, is_last)
        return TextDelta(text, thinking, calls)


class _ThinkingParser:
    """Separates a leading thought from the rest. The white space around its tags belongs to neither part."""

    def __init__(self, format: ThinkingFormat, is_begun: bool) -> None:
        self._format = format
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
            if start.startswith(self._format.start):
                self._state = "inside"
                self._follows_tag = True
                text = start.removeprefix(self._format.start)
            elif self._format.start.startswith(start) and not is_last:
                self._held = text
                return "", ""
            else:
                self._state = "after"
        if self._state == "inside":
            thinking, end_tag, text = self._skip_space_after_tag(text).partition(self._format.end)
            if end_tag:
                self._state = "after"
                self._follows_tag = True
            elif not is_last:
                thinking, self._held = hold_back(thinking, self._format.end)
        return thinking.rstrip(), self._skip_space_after_tag(text)

    def _skip_space_after_tag(self, text: str) -> str:
        if self._follows_tag:
            text = text.lstrip()
        if text:
            self._follows_tag = False
        return text


class _AnswerFrame:
    """Drops the tags that some formats put around the answer proper."""

    def __init__(self, format: ThinkingFormat) -> None:
        self._format = format
        self._is_at_start = True
        self._held = ""  # text that may be the start of a tag, or the closing tag

    def push(self, text: str, is_last: bool) -> str:
        before, after = self._format.before_answer, self._format.after_answer
        text = self._held + text
        self._held = ""
        if self._is_at_start:
            if before.startswith(text) and text != before and not is_last:
                self._held = text
                return ""
            self._is_at_start = False
            text = text.removeprefix(before)
        if is_last or not after:
            return text.removesuffix(after)
        safe = start_of_partial_match(text, after)
        self._held = text[safe:]
        return text[:safe]
