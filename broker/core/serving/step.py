"""One batch of tokens, as the broker remembers it while it passes through the stages."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shardctl.broker.core.pictures.prompt_pictures import PlacedTile
from shardctl.broker.core.serving.kv_sequence import KvSequence
from shardctl.broker.core.serving.request import Request
from shardctl.shared.models.support import Limits
from shardctl.shared.protocol.codec import Frame
from shardctl.shared.protocol.steps import (
    CacheOperation,
    PoolRequest,
    Sample,
    SampleRequest,
    SamplingSetup,
    Span,
    TileRows,
)


class ScheduledSpan(NamedTuple):
    """One sequence's part of a step."""

    sequence: KvSequence
    span: Span
    rewinds: int  # the sequence's, when this was scheduled
    sampled: range  # its places among the step's sample requests

    @property
    def is_stale(self) -> bool:
        """Whether it follows a wrong guess, or is one."""
        return self.rewinds != self.sequence.rewinds


class TileToEncode(NamedTuple):
    """The work of a step that has no rows, and that only the first stage gets."""

    request: Request  # the first that needs it
    placed: PlacedTile


@dataclass(eq=False, slots=True)
class ScheduledStep:
    """The spans of one step, what is to be sampled from them, and the cache operations that go first."""

    id: int
    limits: Limits
    operations: tuple[CacheOperation, ...] = ()
    tokens: "array[int]" = field(default_factory=lambda: array("i"))  # one for each row
    parts: list[ScheduledSpan] = field(default_factory=list)
    sampling_setups: list[SamplingSetup] = field(default_factory=list)
    sample_requests: list[SampleRequest] = field(default_factory=list)
    rounds: int = 1  # see `Step.rounds`
    pool_requests: list[PoolRequest] = field(default_factory=list)
    tile_rows: list[TileRows] = field(default_factory=list)
    rope_positions: bytes = b""
    to_encode: TileToEncode | None = None

    @property
    def spans(self) -> tuple[Span, ...]:
        return tuple(part.span for part in self.parts)

    @property
    def suspects(self) -> dict[Request, int]:
        """The requests that may be the cause if a worker fails in it, each with how far it has then come."""
        if self.to_encode:
            return {self.to_encode.request: self.to_encode.placed.end}
        return {part.sequence.request: part.sequence.sound_rows for part in self.parts}

    @property
    def is_stale(self) -> bool:
        return bool(self.parts) and all(part.is_stale for part in self.parts)

    def furthest_end(self, sequence: KvSequence, wanted: int, first_sampled: int) -> int:
        """How much of a span fits, if it is sampled from the row `first_sampled` of its sequence on."""
        return min(sequence.span_end(wanted), self.room_until(sequence, first_sampled))

    def room_until(self, sequence: KvSequence, first_sampled: int) -> int:
        """The row of a sequence at which the engines' limits would end its span."""
        start = sequence.scheduled
        free_rows = self.limits.step_tokens - len(self.tokens)
        free_sampled_rows = self.limits.sampled_rows - len(self.sample_requests) - len(self.pool_requests)
        return min(start + free_rows, max(start, first_sampled) + free_sampled_rows)

    def add(self, sequence: KvSequence, end: int, requests: Sequence[SampleRequest]) -> None:
        """Add the sequence's rows up to `end`."""
        start = sequence.scheduled
        if requests and (setup := sequence.take_sampling_setup()):
            self.sampling_setups.append(setup)
        sampled = range(len(self.sample_requests), len(self.sample_requests) + len(requests))
        self.sample_requests += requests
        tokens = sequence.request.with_drafts(start, end)
        self.tokens += tokens
        self.parts.append(ScheduledSpan(sequence, Span(sequence.handle, start, end - start), sequence.rewinds, sampled))
        sequence.schedule(tokens, self.id)

    def add_pictures(self) -> None:
        """Give the spans what their pictures add: the tiles' rows, and other positions."""
        if not any(part.sequence.request.pictures.tiles for part in self.parts):
            return
        positions = array("i")
        for part in self.parts:
            pictures = part.sequence.request.pictures
            start = part.span.start
            end = start + part.span.count
            self.tile_rows += pictures.rows_between(start, end, first_row=len(positions) // 3)
            positions += pictures.rope_positions(start, end)
        if any(part.sequence.request.pictures.moves_rope for part in self.parts):
            self.rope_positions = positions.tobytes()

    def row_of(self, sequence: KvSequence, position: int) -> int:
        """The row that the sequence's token at `position` gets, if its span is added next."""
        return len(self.tokens) + position - sequence.scheduled

    def set_rounds(self, rounds: int) -> None:
        """Each span must have one sample request, for its last row."""
        self.rounds = rounds
        for part in self.parts:
            part.sequence.schedule_rounds(rounds)

    def drop_rows(self) -> None:
        """Spare the later stages a stale step. A truncation follows it, which brings all stages to one length."""
        self.tokens = array("i")
        self.parts = []
        self.sample_requests = []
        self.tile_rows = []
        self.rope_positions = b""

    def split_vectors(self, floats: Frame) -> dict[KvSequence, bytes]:
        """The answers to its pool requests."""
        size = len(floats) // max(len(self.pool_requests), 1)
        return {
            self.parts[request.span].sequence: bytes(floats[index * size : (index + 1) * size])
            for index, request in enumerate(self.pool_requests)
        }

    def confirm(self, samples: Sequence[Sample]) -> Iterator[tuple[ScheduledSpan, Sequence[Sample]]]:
        """Note that the step is through, and give the samples of each span that is not stale."""
        for part in self.parts:
            if not part.is_stale:
                part.sequence.confirm(part.span.start + part.span.count + self.rounds - 1)
                if self.rounds > 1:
                    yield part, samples[part.sampled.start :: len(self.sample_requests)]
                else:
                    yield part, samples[part.sampled.start : part.sampled.stop]
