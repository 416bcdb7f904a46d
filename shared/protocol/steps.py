"""The contents of a step: which tokens to compute, what to do with the KV cache first, and what to sample."""

from typing import Annotated

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=0)]


class Span(Struct, frozen=True):
    """`count` consecutive tokens of one sequence. A span that starts at 0 creates the sequence."""

    handle: int
    start: Count
    count: Count


class Fork(Struct, frozen=True, tag="fork"):
    """Start the sequence `handle` from the first `length` tokens of `parent`."""

    handle: int
    parent: int
    length: Count


class Truncate(Struct, frozen=True, tag="truncate"):
    handle: int
    length: Count


class Free(Struct, frozen=True, tag="free"):
    handle: int


CacheOperation = Fork | Truncate | Free


class Sampling(Struct, frozen=True, omit_defaults=True):
    """How to pick a token. Every default means "off"."""

    seed: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()

    @property
    def needs_history(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0


class SampleRequest(Struct, frozen=True, omit_defaults=True):
    """Asks the last stage for the token at `position`, from the logits of row `row` of the step.

    With `given`, the token is already known and only scored. `history` holds the tokens before `position` as
    little-endian int32, and only if a penalty needs it: the repetition penalty counts all of them, the presence and
    frequency penalties those from `prompt_length` on. A `mask` has a set bit for each token that may be drawn.
    """

    row: Count
    position: Count
    sampling: Sampling = Sampling()
    given: int | None = None
    history: bytes = b""
    prompt_length: Count = 0
    top_logprobs: Count = 0
    mask: bytes = b""


class Sample(Struct, frozen=True, omit_defaults=True):
    """The answer to a draw. Log-probabilities are from the model's unscaled distribution; `top` is best first."""

    token: Count
    logprob: float
    top: tuple[tuple[Count, float], ...] = ()
