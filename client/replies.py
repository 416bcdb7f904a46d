"""What a client hands back."""

from dataclasses import dataclass

from shardctl.shared.protocol.messages import FinishReason

TopLogprobs = tuple[tuple[int, float], ...]


@dataclass(frozen=True, kw_only=True)
class Usage:
    """`cached_tokens` are those of the prompt that the prefix cache supplied."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    """`arguments` is JSON text, and incomplete if the answer was cut off. In an `Event` it is only the next piece."""

    id: str
    name: str
    arguments: str


@dataclass(frozen=True, kw_only=True)
class Reply:
    """An answer, or as much of it as has arrived. `tokens` lacks a final end-of-text id."""

    text: str
    thinking: str
    tool_calls: list[ToolCall]
    tokens: list[int]
    logprobs: list[float]
    top_logprobs: list[TopLogprobs]
    prompt_ids: list[int]
    seed: int | None
    finish_reason: FinishReason | None
    matched_stop: str | None
    usage: Usage

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(frozen=True, kw_only=True)
class Event:
    """One token of a stream. `text` is empty while a character is incomplete or a stop string may be beginning.

    The closing event has no token. It has any text that was still held back, and the whole `reply`.
    """

    text: str
    token: int | None
    logprob: float | None = None
    top_logprobs: TopLogprobs = ()
    thinking: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    reply: Reply | None = None
