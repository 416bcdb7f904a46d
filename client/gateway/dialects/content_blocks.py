"""An answer as a run of blocks that open, grow and close, which is how Anthropic's and the Responses API tell it."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Literal

from shardctl.client.gateway.completion import Answer
from shardctl.client.replies import ToolCall


@dataclass
class Block:
    """`text` is all of it so far. For a call, that is the arguments."""

    index: int
    kind: Literal["thinking", "text", "call"]
    call_id: str = ""
    name: str = ""
    text: str = ""

    @property
    def call(self) -> ToolCall:
        return ToolCall(id=self.call_id, name=self.name, arguments=self.text)


Change = tuple[Literal["opened", "grew", "closed"], Block, str]


async def changes(answer: Answer) -> AsyncIterator[Change]:
    """With the text that a block grew by."""
    block: Block | None = None
    async for update in answer.updates():
        parts = [Block(0, "thinking", text=update.thinking), Block(0, "text", text=update.text)]
        parts += [Block(0, "call", call.id, call.name, call.arguments) for call in update.calls]
        for part in (part for part in parts if part.text or part.call_id):
            if block is None or (block.kind, block.call_id) != (part.kind, part.call_id):
                if block:
                    yield "closed", block, ""
                block = Block(block.index + 1 if block else 0, part.kind, part.call_id, part.name)
                yield "opened", block, ""
            if part.text:
                block.text += part.text
                yield "grew", block, part.text
    if block:
        yield "closed", block, ""
