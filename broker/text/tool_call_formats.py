"""How each family writes a tool call: `{"name": "NAME", "arguments": {...}}`, and what goes around that."""

import json
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ToolCallFormat:
    """Calls begin with `marker`. A format without one can only begin an answer, and holds a single call."""

    marker: str
    before: str = ""
    between: str = ""
    after: str = ""
    arguments_key: str = "arguments"
    # Whether the chat template shows tools and past calls by itself.
    is_native: bool = True

    def head(self, name: str) -> str:
        return f'{{"name": "{name}", "{self.arguments_key}": '

    def write(self, calls: list[tuple[str, Any]]) -> str:
        written = (f"{self.head(name)}{json.dumps(arguments, ensure_ascii=False)}}}" for name, arguments in calls)
        return self.marker + self.before + self.between.join(written) + self.after


_TAGGED = "<tool_call>", "\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>"

QWEN = ToolCallFormat(*_TAGGED)
MISTRAL = ToolCallFormat("[TOOL_CALLS]", "[", ", ", "]")
LLAMA = ToolCallFormat("", arguments_key="parameters")
FALLBACK = ToolCallFormat(*_TAGGED, is_native=False)


def call_format(template: str) -> ToolCallFormat:
    if "tool_calls" not in template or "tools" not in template:
        return FALLBACK
    if QWEN.marker in template and "<function=" not in template and "<arg_key>" not in template:
        return QWEN
    if MISTRAL.marker in template and "[ARGS]" not in template:
        return MISTRAL
    return LLAMA if "ipython" in template and '"parameters"' in template else FALLBACK
