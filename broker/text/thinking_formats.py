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

    @property
    def tags(self) -> set[str]:
        """The control tokens, if the tokenizer has them, that the parser must see."""
        return {*TAG.findall(self.start), *TAG.findall(self.end)}


THINK_TAGS = ThinkingFormat(start="<think>", end="</think>")
# The first row that fits a template is its format.
THINKING_FORMATS = (THINK_TAGS, ThinkingFormat(start="[THINK]", end="[/THINK]"))


def thinking_format(template: str) -> ThinkingFormat | None:
    """Recognise the format from the text of a chat template. A model without one cannot think."""
    return next((row for row in THINKING_FORMATS if row.end in template), None)
