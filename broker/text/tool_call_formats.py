"""The table of the ways in which models write tool calls. A row drives both the grammar and the parser."""

import json
import re
from dataclasses import dataclass, replace
from typing import Any

# The parts of a format's text that a tokenizer may have as control tokens.
TAG = re.compile(r"(<[^<>\s]+>|\[/?[A-Z_]+\])")


@dataclass(frozen=True, kw_only=True)
class ArgumentTags:
    """The text around each argument, where they are not one JSON object. A string is bare; any other value is JSON."""

    before_key: str
    before_value: str
    after_value: str
    python_constants: bool = False  # the template shows `True`, `False` and `None`, so a model may write them

    def write(self, arguments: dict[str, Any]) -> str:
        written = ""
        for key, value in arguments.items():
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            written += self.before_key + key + self.before_value + text + self.after_value
        return written


@dataclass(frozen=True, kw_only=True)
class ToolCallFormat:
    """One way to write an answer's calls: `marker`, `before`, the calls with `between` between them, and `after`.

    A call is `before_name`, the name, `after_name`, the arguments, and `after_arguments`.
    """

    signs: tuple[str, ...]  # a chat template that holds all of these has this format
    unless: tuple[str, ...] = ()  # but not if it holds one of these
    marker: str  # without one, a call can only begin an answer, and is its only call
    allows_space: bool = False  # after the marker, where some of the family's models write one
    optional_token: str = ""  # a control token that may come before a call that has no marker
    before: str = ""
    between: str = ""
    after: str = ""
    before_name: str = '{"name": "'
    after_name: str = '", "arguments": '
    argument_tags: ArgumentTags | None = None  # without them, the arguments are a JSON object
    after_arguments: str = "}"
    is_native: bool = True  # the chat template shows tools and past calls by itself

    @property
    def tags(self) -> set[str]:
        """The control tokens, if the tokenizer has them, that the parser must see."""
        parts = [self.marker, self.before, self.between, self.after]
        parts += [self.before_name, self.after_name, self.after_arguments]
        if tags := self.argument_tags:
            parts += [tags.before_key, tags.before_value, tags.after_value]
        return {tag for part in parts for tag in TAG.findall(part)}

    def head(self, name: str) -> str:
        """Return a call up to its arguments."""
        return self.before_name + name + self.after_name

    def write(self, calls: list[tuple[str, Any]]) -> str:
        written = (self.head(name) + self._write_arguments(given) + self.after_arguments for name, given in calls)
        return self.marker + self.before + self.between.join(written) + self.after

    def _write_arguments(self, arguments: dict[str, Any]) -> str:
        if self.argument_tags:
            return self.argument_tags.write(arguments)
        return json.dumps(arguments, ensure_ascii=False)


QWEN = ToolCallFormat(
    signs=("<tool_call>",),
    unless=("<function=", "<arg_key>"),
    marker="<tool_call>",
    before="\n",
    between="\n</tool_call>\n<tool_call>\n",
    after="\n</tool_call>",
)
QWEN_CODER = ToolCallFormat(
    signs=("<tool_call>", "<function=", "<parameter="),
    marker="<tool_call>",
    before="\n",
    between="\n</tool_call>\n<tool_call>\n",
    after="\n</tool_call>",
    before_name="<function=",
    after_name=">\n",
    argument_tags=ArgumentTags(
        before_key="<parameter=", before_value=">\n", after_value="\n</parameter>\n", python_constants=True
    ),
    after_arguments="</function>",
)
MISTRAL = ToolCallFormat(
    signs=("[TOOL_CALLS]",),
    unless=("[ARGS]",),
    marker="[TOOL_CALLS]",
    allows_space=True,
    before="[",
    between=", ",
    after="]",
)
DEVSTRAL = ToolCallFormat(
    signs=("[TOOL_CALLS]", "[ARGS]"),
    marker="[TOOL_CALLS]",
    between="[TOOL_CALLS]",
    before_name="",
    after_name="[ARGS]",
    after_arguments="",
)
LLAMA = ToolCallFormat(
    signs=("ipython", '"parameters"'),
    marker="",
    optional_token="<|python_tag|>",
    after_name='", "parameters": ',
)
# The first row that fits a template is its format.
TOOL_CALL_FORMATS = (QWEN, QWEN_CODER, MISTRAL, DEVSTRAL, LLAMA)
# For any other template. A system message then teaches the model this format.
FALLBACK = replace(QWEN, is_native=False)


def call_format(template: str) -> ToolCallFormat:
    """Recognise the format from the text of a chat template."""
    if "tool_calls" not in template or "tools" not in template:
        return FALLBACK
    for row in TOOL_CALL_FORMATS:
        if all(sign in template for sign in row.signs) and not any(sign in template for sign in row.unless):
            return row
    return FALLBACK
