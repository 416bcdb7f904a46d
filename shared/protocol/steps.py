"""The contents of a step: which tokens to compute, what to do with the KV cache first, and what to sample."""

from typing import Annotated

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=0)]


class Span(Struct, frozen=True):
    """Consecutive tokens of one sequence. A span that starts at 0 creates the sequence."""

    handle: int  # names the sequence in every stage's KV cache
    start: Count
    count: Count


class Fork(Struct, frozen=True, tag="fork"):
    """The operation that starts the sequence `handle` from the first `length` tokens of `parent`."""

    handle: int
    parent: int
    length: Count


class Truncate(Struct, frozen=True, tag="truncate"):
    """The operation that cuts a sequence back to `length` tokens."""

    handle: int
    length: Count


class Free(Struct, frozen=True, tag="free"):
    """The operation that drops a sequence."""

    handle: int


class Snapshot(Struct, frozen=True, tag="snapshot"):
    """The operation that keeps a sequence's bounded state as it is now, at `length`, to fork from or to cut back to.

    A fork inherits the snapshots within its length, and a truncation drops those beyond.
    """

    handle: int
    length: Count


class DropSnapshot(Struct, frozen=True, tag="drop_snapshot"):
    """The operation that gives up a sequence's snapshot."""

    handle: int
    length: Count


CacheOperation = Fork | Truncate | Free | Snapshot | DropSnapshot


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
    penalty_window: Count | None = None  # the penalties count this many of the latest tokens, whatever `prompt_length`
    logit_bias: tuple[tuple[int, float], ...] = ()

    @property
    def needs_history(self) -> bool:
        if self.penalty_window == 0:
            return False
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0


class SamplingSetup(Struct, frozen=True, omit_defaults=True):
    """How to sample one sequence. The last stage is told once, and keeps it until the sequence is freed."""

    handle: int
    sampling: Sampling
    prompt_length: Count  # the presence and frequency penalties count only the tokens after these
    top_logprobs: Count = 0  # how many of the likeliest tokens to report with each sample


class SampleRequest(Struct, frozen=True, omit_defaults=True):
    """A request to the last stage for one token of a sequence. A step may have none for a sequence, or several."""

    handle: int
    row: Count  # of the step; its logits are those of the token after it
    position: Count  # of that token in its sequence
    given: int | None = None  # the token, if it is known already and only to be scored
    mask: bytes = b""  # from a grammar: a set bit for each token that may be drawn


class PoolRequest(Struct, frozen=True, omit_defaults=True):
    """A request for the vector of a text, to a model that has a `Pooling`."""

    span: Count  # its place among the step's spans; it ends the text, and for an encoder it is all of the text
    query_length: Count = 0  # for a reranker: the tokens after so many are the document's, and have token type 1


class Tile(Struct, frozen=True):
    """What a vision tower encodes at once: a picture at the size that the model wants, or a crop of one."""

    height: Count
    width: Count
    pixels: bytes  # row after row, with a byte each for red, green and blue


class TileRows(Struct, frozen=True):
    """Consecutive rows of a step that stand for part of a tile, or for all of it if the tower is bidirectional."""

    row: Count  # the first
    count: Count
    hidden: bytes = b""  # the float32 rows that the tower gave, for the stages that look tokens up in the embedding


class Sample(Struct, frozen=True, omit_defaults=True):
    """The answer to a `SampleRequest`. Log-probabilities are from the model's unscaled distribution."""

    token: Count
    logprob: float
    top: tuple[tuple[Count, float], ...] = ()  # the likeliest tokens with their log-probabilities, best first
