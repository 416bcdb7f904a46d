"""What a client hands back."""

from dataclasses import dataclass

from shardctl.shared.protocol.messages import FinishReason

TopLogprobs = tuple[tuple[int, float], ...]


@dataclass(frozen=True, kw_only=True)
class Usage:
    """The token counts of one request."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int  # those of the prompt that the prefix cache supplied
    drafted_tokens: int = 0  # guesses at the answer that were put to the model
    accepted_tokens: int = 0  # those that were right


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    """A model's call of one of the request's tools."""

    id: str
    name: str
    arguments: str  # JSON text, incomplete if the answer was cut off; in an `Event`, only the next piece


@dataclass(frozen=True, kw_only=True)
class Reply:
    """An answer, or as much of it as has arrived."""

    text: str
    thinking: str
    tool_calls: list[ToolCall]
    tokens: list[int]  # without a final end-of-text id
    logprobs: list[float]
    top_logprobs: list[TopLogprobs]
    prompt_ids: list[int]
    seed: int | None
    finish_reason: FinishReason | None  # None while the request runs
    matched_stop: str | None  # the stop string that ended it
    usage: Usage

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(frozen=True, kw_only=True)
class Event:
    """One token of a stream, or the closing event, which has any text that was still held back."""

    text: str  # empty while a character is incomplete or a stop string may be beginning
    token: int | None  # None in the closing event
    logprob: float | None = None
    top_logprobs: TopLogprobs = ()
    thinking: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    reply: Reply | None = None  # the whole answer, in the closing event
