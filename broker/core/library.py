"""What the core needs from outside itself: models and their text. These calls are slow, and run as jobs."""

from dataclasses import dataclass
from typing import Protocol

from shardctl.shared.codec import Frame
from shardctl.shared.model import Model, Source
from shardctl.shared.options import ModelOrder, Options
from shardctl.shared.steps import Sampling


class TextStream(Protocol):
    """Turns one answer's tokens into text, on the routing loop."""

    matched_stop: str | None

    def push(self, token: int) -> str: ...

    def flush(self) -> str: ...


@dataclass(frozen=True)
class Prepared:
    """A prompt, ready to run. `received` are the tokens that a resuming client already has; `text` has seen them."""

    model: Model
    prompt: list[int]
    received: list[int] | None
    sampling: Sampling
    end_tokens: frozenset[int]
    text: TextStream


class Reader(Protocol):
    """Reads prompts for one model."""

    def prepare(self, body: Frame, options: Options) -> Prepared: ...


class Supplier(Protocol):
    """Answers each `Fetch` for one checkpoint."""

    def read(self, file: str | None, start: int, end: int) -> bytes: ...


class Library(Protocol):
    def describe(self, order: ModelOrder) -> Model: ...

    def reader(self, model: Model) -> Reader: ...

    def supplier(self, source: Source) -> Supplier:
        """Quick, unlike the others."""
