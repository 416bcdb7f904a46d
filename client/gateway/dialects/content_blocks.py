"""An answer as a run of blocks that open, grow and close, which is how Anthropic's and the Responses API tell it."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Literal

from shardctl.client.gateway.completion import Completion
from shardctl.client.replies import ToolCall


@dataclass
class ContentBlock:
    """`text` is all of it so far. For a call, that is the arguments."""

    index: int
    kind: Literal["thinking", "text", "call"]
    call_id: str = ""
    name: str = ""
    text: str = ""

    @property
    def call(self) -> ToolCall:
        return ToolCall(id=self.call_id, name=self.name, arguments=self.text)


BlockEvent = tuple[Literal["opened", "grew", "closed"], ContentBlock, str]


async def block_events(answer: Completion) -> AsyncIterator[BlockEvent]:
    """With the text that a block grew by."""
    block: ContentBlock | None = None
    async for update in answer.updates():
        parts = [ContentBlock(0, "thinking", text=update.thinking), ContentBlock(0, "text", text=update.text)]
        parts += [ContentBlock(0, "call", call.id, call.name, call.arguments) for call in update.calls]
        for part in (part for part in parts if part.text or part.call_id):
            if block is None or (block.kind, block.call_id) != (part.kind, part.call_id):
                if block:
                    yield "closed", block, ""
                block = ContentBlock(block.index + 1 if block else 0, part.kind, part.call_id, part.name)
                yield "opened", block, ""
            if part.text:
                block.text += part.text
                yield "grew", block, part.text
    if block:
        yield "closed", block, ""
