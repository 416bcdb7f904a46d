"""What the core needs from outside itself: models and their text. These calls are slow, and run as jobs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

from msgspec import Struct

from shardctl.shared.models.spec import Model, Source
from shardctl.shared.protocol.answer_format import ToolCallDelta
from shardctl.shared.protocol.codec import Frame
from shardctl.shared.protocol.options import Options, ServeOptions
from shardctl.shared.protocol.status import TokenizerInfo
from shardctl.shared.protocol.steps import Sampling, Tile
from shardctl.shared.protocol.training import Example


class TextDelta(NamedTuple):
    """What a token adds to each part of an answer."""

    text: str = ""
    thinking: str = ""
    calls: tuple[ToolCallDelta, ...] = ()


class TextStream(Protocol):
    """The detokenizer of one answer, which also finds its stop strings. It runs on the routing loop."""

    @property
    def matched_stop(self) -> str | None: ...

    def push(self, token: int) -> TextDelta: ...

    def flush(self) -> TextDelta:
        """Return what was held back in case it began a stop string or a tag."""


class GrammarMatcher(Protocol):
    """The state of one answer in a grammar, for constrained decoding."""

    def advance(self, tokens: list[int]) -> bytes:
        """Return the mask for the token after these."""

    def copy(self) -> "GrammarMatcher":
        """One that can try drafts, and leaves this one where it is."""


class Boundaries(NamedTuple):
    """The lengths at which later prompts are likely to part from one. Zero stands for none."""

    stable: int = 0  # what the next turn keeps of it, and the same prompt when it comes again
    lasting: tuple[int, ...] = ()  # what prompts will return to even after the next turn


class PromptTile(NamedTuple):
    """A tile of a picture, and the place of its rows in a prompt, where the ids are placeholders."""

    start: int
    rows: int
    digest: bytes  # a hash of its size and its pixels
    tile: Tile


@dataclass(frozen=True)
class PreparedPrompt:
    """A tokenized prompt, with all that its request needs to run."""

    model: Model
    prompt: list[int]
    boundaries: Boundaries  # empty unless the request takes snapshots
    received: list[int] | None  # the tokens that a resuming client has; `text` and `guide` have seen them
    sampling: Sampling
    end_tokens: frozenset[int]
    text: TextStream
    spell: Callable[[int], bytes]  # gives the bytes of a token
    guide: GrammarMatcher | None
    mask: bytes  # the tokens that `guide` allows first; empty without one
    tiles: tuple[PromptTile, ...] = ()  # in the order of their rows
    # For each token of the prompt, as in `Step.rope_positions`. Later tokens count on from the highest.
    rope_positions: bytes = b""
    query_length: int = 0  # as in `PoolRequest`
    examples: tuple[Example, ...] = ()  # as in `Started`


class PromptPreparer(Protocol):
    """The tokenizer and chat template of one model, which turn the body of a `Submit` into a `PreparedPrompt`."""

    @property
    def can_think(self) -> bool: ...

    @property
    def has_chat_template(self) -> bool: ...

    @property
    def can_fill_in(self) -> bool: ...

    def for_model(self, model: Model) -> "PromptPreparer":
        """The same for the model with another context. This one is quick."""

    def prepare(self, body: Frame, options: Options) -> PreparedPrompt: ...

    def detokenize(self, tokens: list[int]) -> str: ...

    def describe_tokenizer(self) -> TokenizerInfo: ...


class WeightSource(Protocol):
    """The files of one checkpoint, for workers that `Fetch` them from the broker."""

    def read(self, file: str | None, start: int, end: int) -> bytes: ...


class PinnedModel(Struct, frozen=True, omit_defaults=True):
    """What was settled when a model was first opened, and must not change at a restart. The state file stores it."""

    source: Source
    dtype: str
    context: int  # before any fallback
    kv_tokens: int
    adapter: Source | None = None  # if the options name one and this is None, it is looked up again

    @classmethod
    def of(cls, model: Model) -> Self:
        return cls(model.source, model.dtype, model.context, model.kv_tokens, model.adapter_source)


class ModelResolver(Protocol):
    """The broker's access to checkpoints, in folders or on the Hub."""

    def describe(self, options: ServeOptions, pinned: PinnedModel | None = None, /) -> Model:
        """Read a checkpoint's config and sizes. With `pinned`, the name is not looked up again."""

    def describe_draft(self, options: ServeOptions, target: Model, /, *, is_trusted: bool = False) -> Model:
        """The draft model of the options. Unless `is_trusted`, one with another vocabulary is refused."""

    def open_tokenizer(self, model: Model) -> PromptPreparer:
        """With its chat template."""

    def weight_source(self, source: Source) -> WeightSource:
        """This one is quick, and is called on the routing loop."""
