"""What the core needs from outside itself: models and their text. These calls are slow, and run as jobs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

from msgspec import Struct

from shardctl.shared.models.spec import Model, ServedDtype, Source
from shardctl.shared.protocol.answer_format import ToolCallDelta
from shardctl.shared.protocol.codec import Frame
from shardctl.shared.protocol.options import Options, ServeOptions
from shardctl.shared.protocol.steps import Sampling


class TextDelta(NamedTuple):
    """What a token adds to each part of an answer."""

    text: str = ""
    thinking: str = ""
    calls: tuple[ToolCallDelta, ...] = ()


class TextStream(Protocol):
    """Turns one answer's tokens into text, on the routing loop."""

    @property
    def matched_stop(self) -> str | None: ...

    def push(self, token: int) -> TextDelta: ...

    def flush(self) -> TextDelta: ...


class Guide(Protocol):
    """Follows one answer through a grammar."""

    def advance(self, tokens: list[int]) -> bytes:
        """Return the mask for the token after these."""


@dataclass(frozen=True)
class Prepared:
    """Ready to run. `received` are the tokens that a resuming client already has; `text` and `guide` have seen them."""

    model: Model
    prompt: list[int]
    received: list[int] | None
    sampling: Sampling
    end_tokens: frozenset[int]
    text: TextStream
    spell: Callable[[int], bytes]
    guide: Guide | None
    mask: bytes


class Reader(Protocol):
    """Reads prompts for one model."""

    @property
    def can_think(self) -> bool: ...

    def prepare(self, body: Frame, options: Options) -> Prepared: ...


class WeightSource(Protocol):
    """Answers each `Fetch` for one checkpoint."""

    def read(self, file: str | None, start: int, end: int) -> bytes: ...


class PinnedModel(Struct, frozen=True):
    """What was settled when a model was first opened, and must not change at a restart. The state file stores it."""

    source: Source
    dtype: ServedDtype
    context: int
    kv_tokens: int

    @classmethod
    def of(cls, model: Model) -> Self:
        return cls(model.source, model.dtype, model.context, model.kv_tokens)


class ModelResolver(Protocol):
    def describe(self, order: ServeOptions, pinned: PinnedModel | None = None) -> Model:
        """Read a checkpoint's config and sizes. With `pinned`, the name is not looked up again."""

    def reader(self, model: Model) -> Reader: ...

    def supplier(self, source: Source) -> WeightSource:
        """Quick, unlike the others."""
