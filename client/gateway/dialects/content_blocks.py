"""An answer as a run of blocks that open, grow and close, which is how Anthropic's and the Responses API stream it."""

from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from shardctl.client.gateway.completion import ChoiceDelta, Completion
from shardctl.client.replies import ToolCall


@dataclass
class ContentBlock:
    """One stretch of an answer: thinking, text, or a tool call."""

    kind: Literal["thinking", "text", "call"]
    text: str  # all of it so far; for a call, its arguments
    call_id: str = ""
    name: str = ""  # of the tool
    index: int = 0  # its place in the answer

    @property
    def call(self) -> ToolCall:
        return ToolCall(id=self.call_id, name=self.name, arguments=self.text)


class BlockEvent(NamedTuple):
    """One change to a content block."""

    change: Literal["opened", "grew", "closed"]
    block: ContentBlock
    added: str = ""  # the text that it grew by


async def block_events(completion: Completion) -> AsyncIterator[BlockEvent]:
    block: ContentBlock | None = None
    async for delta in completion.deltas():
        for part in _parts(delta):
            if block is None or (block.kind, block.call_id) != (part.kind, part.call_id):
                if block:
                    yield BlockEvent("closed", block)
                block = replace(part, text="", index=block.index + 1 if block else 0)
                yield BlockEvent("opened", block)
            if part.text:
                block.text += part.text
                yield BlockEvent("grew", block, part.text)
    if block:
        yield BlockEvent("closed", block)


def _parts(delta: ChoiceDelta) -> Iterator[ContentBlock]:
    if delta.thinking:
        yield ContentBlock("thinking", delta.thinking)
    if delta.text:
        yield ContentBlock("text", delta.text)
    for call in delta.tool_calls:
        yield ContentBlock("call", call.arguments, call_id=call.id, name=call.name)
