"""The table of the ways in which models mark their thinking. A row drives both the grammar and the parser."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from shardctl.broker.text.tool_call_formats import TAG

# Whether an answer cannot think, may begin with a thought, or is inside one that the prompt has opened.
ThinkingState = Literal["never", "maybe", "begun"]


@dataclass(frozen=True, kw_only=True)
class ThinkingFormat:
    """The text around the thought that may begin an answer. A chat template that holds `end` has this format."""

    start: str
    end: str
    before_answer: str = ""  # what a model may put around the answer proper, unless that is a tool call
    after_answer: str = ""
    sign: str = ""  # to look for in the template instead, if `end` is not there in one piece or says too little
    ends_every_prompt: bool = False  # `end` does, so there it is no sign that thinking is turned off
    key: str = "reasoning_content"  # where the template looks for the thinking of a past answer
    least_effort: str = ""  # the `reasoning_effort` to ask for instead, if thinking cannot be turned off

    @property
    def tags(self) -> set[str]:
        """The control tokens, if the tokenizer has them, that the parser must see."""
        return set(TAG.findall(" ".join((self.start, self.end, self.before_answer, self.after_answer))))

    def switches(self, is_on: bool) -> dict[str, Any]:
        """The variables, beside `enable_thinking`, by which templates turn thinking on or off."""
        effort = {"reasoning_effort": self.least_effort} if self.least_effort and not is_on else {}
        return {"thinking": is_on} | effort  # DeepSeek's, Kimi's and Granite's name for it


THINK_TAGS = ThinkingFormat(start="<think>", end="</think>")
# The first row that fits a template is its format.
THINKING_FORMATS = (
    replace(THINK_TAGS, before_answer="<response>", after_answer="</response>", sign="<response></response>"),
    THINK_TAGS,
    ThinkingFormat(start="[THINK]", end="[/THINK]"),
    ThinkingFormat(start="<seed:think>", end="</seed:think>"),
    ThinkingFormat(
        start="<|START_THINKING|>",
        end="<|END_THINKING|>",
        before_answer="<|START_RESPONSE|>",
        after_answer="<|END_RESPONSE|>",
    ),
    ThinkingFormat(start="<|channel>thought\n", end="<channel|>"),
    ThinkingFormat(
        start="<|channel|>analysis<|message|>",
        end="<|end|><|start|>assistant",
        before_answer="<|channel|>final<|message|>",
        sign="<|channel|>analysis<|message|>",
        ends_every_prompt=True,
        key="thinking",
        least_effort="low",
    ),
)


def thinking_format(template: str) -> ThinkingFormat | None:
    """Recognise the format from the text of a chat template. A model without one cannot think."""
    return next((row for row in THINKING_FORMATS if (row.sign or row.end) in template), None)
