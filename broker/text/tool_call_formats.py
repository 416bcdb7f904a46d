"""How each family writes a tool call: `{"name": "NAME", "arguments": {...}}`, and what goes around that."""

import json
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True, kw_only=True)
class ToolCallFormat:
    """The text around a family's tool calls: `marker`, `before`, the calls with `between` between them, `after`."""

    marker: str  # without one, a call can only begin an answer, and is its only call
    allows_space: bool = False  # after the marker, where some of the family's models write one
    before: str = ""
    between: str = ""
    after: str = ""
    arguments_key: str = "arguments"
    is_native: bool = True  # the chat template shows tools and past calls by itself

    def head(self, name: str) -> str:
        """Return a call's JSON up to its arguments."""
        return f'{{"name": "{name}", "{self.arguments_key}": '

    def write(self, calls: list[tuple[str, Any]]) -> str:
        written = (self.head(name) + json.dumps(arguments, ensure_ascii=False) + "}" for name, arguments in calls)
        return self.marker + self.before + self.between.join(written) + self.after


QWEN = ToolCallFormat(
    marker="<tool_call>", before="\n", between="\n</tool_call>\n<tool_call>\n", after="\n</tool_call>"
)
MISTRAL = ToolCallFormat(marker="[TOOL_CALLS]", allows_space=True, before="[", between=", ", after="]")
LLAMA = ToolCallFormat(marker="", arguments_key="parameters")
# For any other template. A system message then teaches the model this format.
FALLBACK = replace(QWEN, is_native=False)


def call_format(template: str) -> ToolCallFormat:
    """Recognise the format from the text of a chat template."""
    if "tool_calls" not in template or "tools" not in template:
        return FALLBACK
    if QWEN.marker in template and "<function=" not in template and "<arg_key>" not in template:
        return QWEN
    if MISTRAL.marker in template and "[ARGS]" not in template:
        return MISTRAL
    if "ipython" in template and '"parameters"' in template:
        return LLAMA
    return FALLBACK
