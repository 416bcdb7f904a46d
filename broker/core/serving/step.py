"""One batch of tokens, as the broker remembers it while it passes through the stages."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shardctl.broker.core.serving.kv_sequence import KvSequence
from shardctl.shared.models.support import Limits
from shardctl.shared.protocol.steps import CacheOperation, Sample, SampleRequest, SamplingSetup, Span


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

    @property
    def spans(self) -> tuple[Span, ...]:
        return tuple(part.span for part in self.parts)

    @property
    def sequences(self) -> list[KvSequence]:
        return [part.sequence for part in self.parts]

    @property
    def is_stale(self) -> bool:
        return bool(self.parts) and all(part.is_stale for part in self.parts)

    def furthest_end(self, sequence: KvSequence, wanted: int, first_sampled: int) -> int:
        """How much of a span fits, if it is sampled from the row `first_sampled` of its sequence on."""
        start = sequence.scheduled
        free_rows = self.limits.step_tokens - len(self.tokens)
        free_sampled_rows = self.limits.sampled_rows - len(self.sample_requests)
        return min(sequence.span_end(wanted), start + free_rows, max(start, first_sampled) + free_sampled_rows)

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

    def confirm(self, samples: Sequence[Sample]) -> Iterator[tuple[ScheduledSpan, Sequence[Sample]]]:
        """Note that the step is through, and give the samples of each span that is not stale."""
        for part in self.parts:
            if not part.is_stale:
                part.sequence.confirm(part.span.start + part.span.count + self.rounds - 1)
                if self.rounds > 1:
                    yield part, samples[part.sampled.start :: len(self.sample_requests)]
                else:
                    yield part, samples[part.sampled.start : part.sampled.stop]
