"""Read one call's arguments as they come, in each way of writing them, and give them as JSON."""

import json
from typing import Literal

from shardctl.broker.text.argument_types import ALL_TYPES, arguments_of, type_of, types_of
from shardctl.broker.text.detokenizer import start_of_partial_match
from shardctl.broker.text.schemas import Schema
from shardctl.broker.text.tool_call_formats import ArgumentTags

_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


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


class JsonArguments:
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


class QuotedArguments:
    """The arguments of one call, written like JSON but with bare keys, and with strings between two tags."""

    def __init__(self, quote: str) -> None:
        self.is_whole = False
        self._quote = quote
        self._state: Literal["key", "value", "string"] = "value"
        self._open: list[str] = []  # brackets and braces

    def take(self, text: str) -> tuple[str, str]:
        """Return more of the arguments as JSON, and the text that is left."""
        written = ""
        while text and not self.is_whole:
            piece, rest = self._step(text)
            if len(rest) == len(text):
                break
            written += piece
            text = rest
        return written, text

    def _step(self, text: str) -> tuple[str, str]:
        quote = self._quote
        if self._state == "key" and not text.startswith("}"):
            key, colon, rest = text.partition(":")
            if not colon:
                return "", text
            self._state = "value"
            return f"{json.dumps(key, ensure_ascii=False)}: ", rest
        if text.startswith(quote):
            self._state = "value" if self._state == "string" else "string"
            return '"', text.removeprefix(quote)
        if self._state == "string":
            at = text.find(quote) if quote in text else start_of_partial_match(text, quote)
            return json.dumps(text[:at], ensure_ascii=False)[1:-1], text[at:]
        if quote.startswith(text):
            return "", text
        return self._punctuation(text[0]), text[1:]

    def _punctuation(self, character: str) -> str:
        if character in "{[":
            self._open.append(character)
        elif character in "}]" and self._open:
            self._open.pop()
        self.is_whole = not self._open
        self._state = "key" if character in "{," and self._open[-1:] == ["{"] else "value"
        return ", " if character == "," else character


class TaggedArguments:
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
                self._value = _TaggedValue(tags, types or set(ALL_TYPES - {"string"}))
            else:
                return written, text


class _TaggedValue:
    """One value up to its closing tag. One that can only be a bare string is streamed; any other comes whole."""

    def __init__(self, tags: ArgumentTags, types: set[str]) -> None:
        self.is_whole = False
        self._tags = tags
        self._types = types
        self._pieces: list[str] = []
        self._first = ""  # character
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
        self._first = self._first or text[:1]
        if "string" in self._types or self._first not in "[{":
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
