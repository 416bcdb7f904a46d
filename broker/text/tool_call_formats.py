"""The table of the ways in which models write tool calls. A row drives both the grammar and the parser."""

import json
import re
from dataclasses import dataclass, replace
from typing import Any

# The parts of a format's text that a tokenizer may have as control tokens.
TAG = re.compile(r"(<[^<>\s]+>|\[/?[A-Z_]+\])")
# In a format's text, the place of an id that the model makes up. It is dropped: the client gives each call its own.
ID = "\0"
ID_PATTERN = "[A-Za-z0-9]{1,9}"


@dataclass(frozen=True, kw_only=True)
class ArgumentTags:
    """The text around each argument, where they are not one JSON object. A string is bare; any other value is JSON."""

    before_key: str
    before_value: str
    after_value: str
    python_constants: bool = False  # the template shows `True`, `False` and `None`, so a model may write them
    string_wrapper: tuple[str, str] | None = None  # what a model may put around a string

    def write(self, arguments: dict[str, Any]) -> str:
        written = ""
        for key, value in arguments.items():
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            written += self.before_key + key + self.before_value + text + self.after_value
        return written


@dataclass(frozen=True)
class QuoteTag:
    """What stands on both sides of a string, where arguments are like JSON but have bare keys and no escapes."""

    tag: str

    def write(self, value: Any) -> str:
        match value:
            case str():
                return self.tag + value + self.tag
            case dict():
                return "{" + ",".join(f"{key}:{self.write(item)}" for key, item in value.items()) + "}"
            case list():
                return "[" + ",".join(map(self.write, value)) + "]"
        return json.dumps(value)


@dataclass(frozen=True, kw_only=True)
class ToolCallFormat:
    """One way to write an answer's calls: `marker`, `before`, the calls with `between` between them, and `after`.

    A call is `before_name`, the name, `after_name`, the arguments, and `after_arguments`.
    """

    signs: tuple[str, ...]  # a chat template that holds all of these has this format
    unless: tuple[str, ...] = ()  # but not if it holds one of these
    marker: str  # without one, a call can only begin an answer
    allows_space: bool = False  # after the marker, where some of the family's models write one
    optional_token: str = ""  # a control token that may come before a call that has no marker
    before: str = ""
    between: str | None = None  # None if an answer can hold only one call
    after: str = ""
    before_name: str = '{"name": "'
    after_name: str = '", "arguments": '
    arguments: ArgumentTags | QuoteTag | None = None  # None for a JSON object
    after_arguments: str = "}"
    other_head: tuple[str, str] | None = None  # other text before and after the name, for a call that begins an answer
    call_id: str = ""  # how past calls must be named, from `{name}` and `{index}`
    shows_tools: bool = True  # the chat template does; otherwise a system message lists them
    shows_calls: bool = True  # the chat template does; otherwise past calls are written into their message
    shows_results: bool = True  # the chat template does; otherwise the user tells them
    shows_text_with_calls: bool = True  # the chat template does; otherwise such text is shown as thinking

    def fits(self, template: str) -> bool:
        signs = list(self.signs)
        if self.shows_tools:
            signs.append("tools")
        if self.shows_calls:
            signs.append("tool_calls")
        return all(sign in template for sign in signs) and not any(sign in template for sign in self.unless)

    @property
    def tags(self) -> set[str]:
        """The control tokens, if the tokenizer has them, that the parser must see."""
        parts = [self.marker, self.before, self.between or "", self.after]
        parts += [self.before_name, self.after_name, self.after_arguments, *(self.other_head or ())]
        match self.arguments:
            case ArgumentTags() as tags:
                parts += [tags.before_key, tags.before_value, tags.after_value]
            case QuoteTag(tag):
                parts.append(tag)
        return {tag for part in parts for tag in TAG.findall(part)}

    def head(self, name: str) -> str:
        """Return a call up to its arguments."""
        return self.before_name + name + self.after_name

    def write(self, calls: list[tuple[str, Any]], call_id: str = "0") -> str:
        written = [
            self.head(name).replace(ID, call_id) + self._write_arguments(given) + self.after_arguments
            for name, given in calls
        ]
        return self.marker + self.before + (self.between or "").join(written) + self.after

    def _write_arguments(self, arguments: dict[str, Any]) -> str:
        if self.arguments:
            return self.arguments.write(arguments)
        return json.dumps(arguments, ensure_ascii=False)


QWEN = ToolCallFormat(
    signs=("<tool_call>",),
    unless=("<function=", "<arg_key>", "<tool_calls>"),
    marker="<tool_call>",
    before="\n",
    between="\n</tool_call>\n<tool_call>\n",
    after="\n</tool_call>",
)
QWEN_CODER = replace(
    QWEN,
    signs=("<tool_call>", "<function=", "<parameter="),
    unless=(),
    before_name="<function=",
    after_name=">\n",
    arguments=ArgumentTags(
        before_key="<parameter=", before_value=">\n", after_value="\n</parameter>\n", python_constants=True
    ),
    after_arguments="</function>",
)
SEED = replace(
    QWEN_CODER,
    signs=("<seed:tool_call>",),
    marker="<seed:tool_call>",
    between="\n</seed:tool_call>\n<seed:tool_call>\n",
    after="\n</seed:tool_call>",
    arguments=ArgumentTags(
        before_key="<parameter=", before_value=">", after_value="</parameter>\n", python_constants=True
    ),
)
MINICPM = ToolCallFormat(
    signs=('<function name="', '<param name="'),
    marker='<function name="',
    between='\n<function name="',
    before_name="",
    after_name='">',
    arguments=ArgumentTags(
        before_key='<param name="',
        before_value='">',
        after_value="</param>",
        python_constants=True,
        string_wrapper=("<![CDATA[", "]]>"),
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
    unless=("[CALL_ID]",),
    marker="[TOOL_CALLS]",
    between="[TOOL_CALLS]",
    before_name="",
    after_name="[ARGS]",
    after_arguments="",
)
MISTRAL_SMALL = replace(DEVSTRAL, signs=(*DEVSTRAL.signs, "[CALL_ID]"), unless=(), after_name=f"[CALL_ID]{ID}[ARGS]")
GRANITE = replace(MISTRAL, signs=("<|tool_call|>", "available_tools"), marker="<|tool_call|>", shows_calls=False)
APRIEL = ToolCallFormat(
    signs=("<tool_calls>[", "]</tool_calls>"), marker="<tool_calls>", before="[", between=", ", after="]</tool_calls>"
)
COMMAND_R = ToolCallFormat(
    signs=("Action:", '"tool_name": "'),
    unless=("<|START_ACTION|>",),
    marker="Action:\n```json",
    before="\n[\n",
    between=",\n",
    after="\n]```",
    before_name='    {\n        "tool_name": "',
    after_name='",\n        "parameters": ',
    after_arguments="\n    }",
)
COMMAND_R7B = ToolCallFormat(
    signs=("<|START_ACTION|>",),
    marker="<|START_ACTION|>",
    before="[\n",
    between=",\n",
    after="\n]<|END_ACTION|>",
    before_name=f'    {{"tool_call_id": "{ID}", "tool_name": "',
    after_name='", "parameters": ',
)
FUNCTIONARY = ToolCallFormat(
    signs=("ipython", "<function="),
    marker="<function=",
    between="<function=",
    before_name="",
    after_name=">",
    after_arguments="</function>",
)
LLAMA = ToolCallFormat(
    signs=("ipython", '"parameters"'),
    marker="",
    optional_token="<|python_tag|>",
    after_name='", "parameters": ',
)
GLM_4_5 = ToolCallFormat(
    signs=("<tool_call>{function-name}\n<arg_key>",),
    marker="<tool_call>",
    between="\n<tool_call>",
    before_name="",
    after_name="\n",
    arguments=ArgumentTags(
        before_key="<arg_key>", before_value="</arg_key>\n<arg_value>", after_value="</arg_value>\n"
    ),
    after_arguments="</tool_call>",
)
GLM_4_7 = replace(
    GLM_4_5,
    signs=("<tool_call>{function-name}<arg_key>",),
    between="<tool_call>",
    after_name="",
    arguments=ArgumentTags(before_key="<arg_key>", before_value="</arg_key><arg_value>", after_value="</arg_value>"),
)
# DeepSeek's templates show a past call only if its message has no text, or its arguments are a string.
DEEPSEEK_V3_1 = ToolCallFormat(
    signs=("<｜tool▁calls▁begin｜>", "<｜tool▁sep｜>"),
    unless=("```json",),
    marker="<｜tool▁calls▁begin｜>",
    between="",
    after="<｜tool▁calls▁end｜>",
    before_name="<｜tool▁call▁begin｜>",
    after_name="<｜tool▁sep｜>",
    after_arguments="<｜tool▁call▁end｜>",
    shows_tools=False,
    shows_calls=False,
)
DEEPSEEK_V3 = replace(  # and R1
    DEEPSEEK_V3_1,
    signs=(*DEEPSEEK_V3_1.signs, "```json"),
    unless=(),
    between="\n",
    before_name="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
    after_name="\n```json\n",
    after_arguments="\n```<｜tool▁call▁end｜>",
)
KIMI_K2 = ToolCallFormat(
    signs=("<|tool_calls_section_begin|>",),
    unless=("ids.append(",),
    marker="<|tool_calls_section_begin|>",
    between="",
    after="<|tool_calls_section_end|>",
    before_name="<|tool_call_begin|>functions.",
    after_name=f":{ID}<|tool_call_argument_begin|>",
    after_arguments="<|tool_call_end|>",
    call_id="functions.{name}:{index}",
)
# llama.cpp's templates append to a list to show a call, which transformers forbids.
KIMI_K2_LLAMA_CPP = replace(KIMI_K2, signs=(*KIMI_K2.signs, *KIMI_K2.unless), unless=(), shows_calls=False)
GIGACHAT = ToolCallFormat(signs=("<|function_call|>", "<|role_sep|>"), marker="<|function_call|>")
GEMMA_4 = ToolCallFormat(
    signs=("<|tool_call>call:",),
    marker="<|tool_call>",
    between="<|tool_call>",
    before_name="call:",
    after_name="",
    arguments=QuoteTag('<|"|>'),
    after_arguments="<tool_call|>",
    shows_text_with_calls=False,  # the template puts it after their results, and ends the turn there
)
# gpt-oss writes the recipient after the channel, or before it, as its template shows past calls.
HARMONY = ToolCallFormat(
    signs=("<|start|>assistant to=", "<|call|>"),
    unless=("<|constrain|> json",),
    marker="<|channel|>commentary to=functions.",
    before_name="",
    after_name=" <|constrain|>json<|message|>",
    after_arguments="",
    other_head=("to=functions.", "<|channel|>commentary json<|message|>"),
    shows_text_with_calls=False,
)
LLM_JP = replace(
    HARMONY,
    signs=(*HARMONY.signs, "<|constrain|> json"),
    unless=(),
    marker="to=functions.",
    after_name="<|channel|>commentary <|constrain|> json<|message|>",
    other_head=None,
    shows_text_with_calls=True,
)
# The first row that fits a template is its format.
TOOL_CALL_FORMATS = (
    QWEN, QWEN_CODER, SEED, MINICPM, MISTRAL, DEVSTRAL, MISTRAL_SMALL, GRANITE, APRIEL, COMMAND_R, COMMAND_R7B,
    FUNCTIONARY, LLAMA, GLM_4_5, GLM_4_7, DEEPSEEK_V3_1, DEEPSEEK_V3, KIMI_K2, KIMI_K2_LLAMA_CPP, GIGACHAT, GEMMA_4,
    HARMONY, LLM_JP,
)  # fmt: skip
# For any other template. A system message then teaches the model this format.
FALLBACK = replace(QWEN, shows_tools=False, shows_calls=False, shows_results=False)


def call_format(template: str) -> ToolCallFormat:
    """Recognise the format from the text of a chat template."""
    return next((row for row in TOOL_CALL_FORMATS if row.fits(template)), FALLBACK)
