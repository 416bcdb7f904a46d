"""The table of the ways in which models mark their thinking. A row drives both the grammar and the parser."""

from dataclasses import dataclass
from typing import Literal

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
    sign: str = ""  # to look for in the template instead, if `end` is not there in one piece
    ends_every_prompt: bool = False  # `end` does, so there it is no sign that thinking is turned off

    @property
    def tags(self) -> set[str]:
        """The control tokens, if the tokenizer has them, that the parser must see."""
        return set(TAG.findall(" ".join((self.start, self.end, self.before_answer, self.after_answer))))


THINK_TAGS = ThinkingFormat(start="<think>", end="</think>")
# The first row that fits a template is its format.
THINKING_FORMATS = (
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
    ),
)


def thinking_format(template: str) -> ThinkingFormat | None:
    """Recognise the format from the text of a chat template. A model without one cannot think."""
    return next((row for row in THINKING_FORMATS if (row.sign or row.end) in template), None)
