"""Chooses what each step computes, and records what came of it. It never sees a tensor."""

import math
from array import array
from dataclasses import dataclass, field

from shardctl.broker.core.serving.kv_pool import KvPool, KvSequence
from shardctl.broker.core.serving.request import Request
from shardctl.broker.core.settings import BrokerSettings
from shardctl.shared.models.support import Limits
from shardctl.shared.protocol.status import Totals
from shardctl.shared.protocol.steps import CacheOperation, Sample, SampleRequest, SamplingSetup, Span

# The rows of a step that all choices together get while a single answer is running too.
_CHOICE_ROWS_BESIDE_A_STREAM = 16
_CHOICE_ROWS_BESIDE_A_PROMPT = 2
# What their prompts still get when their streams fill a step.
_SMALLEST_CHUNK_TOKENS = 8


@dataclass(eq=False, slots=True)
class ScheduledStep:
    """One batch of tokens, as the broker remembers it while it passes through the stages."""

    id: int
    limits: Limits
    operations: tuple[CacheOperation, ...]
    tokens: "array[int]" = field(default_factory=lambda: array("i"))  # one for each row
    spans: list[Span] = field(default_factory=list)
    sequences: list[KvSequence] = field(default_factory=list)  # one for each span
    sampling_setups: list[SamplingSetup] = field(default_factory=list)
    sample_requests: list[SampleRequest] = field(default_factory=list)
    sampled_sequences: list[KvSequence] = field(default_factory=list)  # one for each sample request

    def add(self, sequence: KvSequence, budget: int) -> int:
        """Add up to `budget` of the sequence's unscheduled tokens, and return how many that was."""
        request = sequence.request
        start = sequence.scheduled
        # The row of a token gives the logits of the next.
        first_sampled = max(start, request.reported - 1)
        free_rows = self.limits.step_tokens - len(self.tokens)
        free_sampled_rows = self.limits.sampled_rows - len(self.sample_requests)
        end = min(sequence.chunk_end, start + budget, start + free_rows, first_sampled + free_sampled_rows)
        if end <= start:
            return 0
        if first_sampled < end and (setup := sequence.take_sampling_setup()):
            self.sampling_setups.append(setup)
        for position in range(first_sampled, end):
            row = len(self.tokens) + position - start
            self.sample_requests.append(request.sample_request(sequence.handle, row, position + 1))
            self.sampled_sequences.append(sequence)
        self.tokens += request.tokens[start:end]
        self.spans.append(Span(sequence.handle, start, end - start))
        self.sequences.append(sequence)
        sequence.schedule(end, self.id)
        return end - start


class Scheduler:
    """The continuous batching of one pipeline.

    A step spends a budget on tokens that are known and not yet scheduled, so one step may both prefill and decode.
    """

    def __init__(
        self, pool: KvPool, stage_count: int, limits: Limits, settings: BrokerSettings, totals: Totals
    ) -> None:
        self._pool = pool
        self._stage_count = stage_count
        self._limits = limits
        self._chunk_tokens = settings.chunk_tokens
        self._totals = totals
        self._last_step = -1
        self._last_turns: dict[object, float] = {}  # by user: the last step in which its prompts went first
        self._steps_in_flight = 0

    def next_step(self) -> ScheduledStep | None:
        """Return None if there is nothing to compute, or the pipeline is full."""
        pool = self._pool
        if self._steps_in_flight > self._stage_count:
            return None
        pool.balance(self._last_step)
        active = [sequence for request, sequence in pool.running.items() if not request.stream.is_full]
        decoding = len([sequence for sequence in active if _is_decoding(sequence)])
        # One step for each stage keeps them all busy. One more hides the hop, but would scatter the decoding
        # sequences over more and smaller batches, and keep a newcomer waiting behind one more step of choices.
        has_choices = any(sequence.request.is_choice for sequence in active)
        if self._steps_in_flight == self._stage_count and (decoding or has_choices):
            return None
        ready = [sequence for sequence in active if _can_be_scheduled(sequence)]
        # Cache operations get a step of their own only when the pipeline is idle.
        if not ready and (self._steps_in_flight or not pool.operations):
            return None

        self._last_step += 1
        step = ScheduledStep(self._last_step, self._limits, pool.take_operations())
        self._fill(step, sorted(ready, key=lambda sequence: sequence.last_step), decoding)
        self._steps_in_flight += 1
        return step

    def record(self, step: ScheduledStep, samples: tuple[Sample, ...], now: float) -> list[Request]:
        """Apply a finished step, and return the requests that it ended."""
        self._steps_in_flight -= 1
        running = self._pool.running
        for sequence, span in zip(step.sequences, step.spans, strict=True):
            sequence.confirm(span.start + span.count)
        ended = []
        for sequence, sample in zip(step.sampled_sequences, samples, strict=True):
            request = sequence.request
            if running.get(request) is not sequence:
                continue  # it has ended, or was preempted, since the step was sent
            request.accept(sample, self._totals, now)
            if request.stream.is_closed:
                self._pool.remove(request, keep_prefix=True)
                ended.append(request)
            elif not request.options.kv_cache and request.reported > request.prompt_length:
                self._pool.requeue(request)
        return ended

    def _fill(self, step: ScheduledStep, ready: list[KvSequence], decoding: int) -> None:
        """`ready` has the longest-waiting first. `decoding` counts the sequences in other steps too."""
        # A request that a worker has failed on runs alone, so that a second failure is clearly its own.
        if ready and ready[0].request.worker_failures:
            step.add(ready[0], self._chunk_tokens)
            return
        ready = [sequence for sequence in ready if not sequence.request.worker_failures]

        choices = [sequence for sequence in ready if sequence.request.is_choice]
        # Choices keep the pipeline busy for long, so a newcomer is likely, and it waits for the steps in flight.
        others_wait = decoding > 0 or self._stage_count > 1 or bool(choices)
        budget = self._chunk_tokens if others_wait else self._limits.step_tokens
        if not choices:
            self._add(step, ready, decoding, budget)
        elif rows := self._rows_for_choices():
            self._add(step, [sequence for sequence in ready if not sequence.request.is_choice], decoding, budget)
            for sequence in choices:
                rows -= step.add(sequence, rows)
        else:
            spare_rows = max(self._limits.sampled_rows - decoding, _SMALLEST_CHUNK_TOKENS)
            self._add(step, choices, decoding, min(budget, spare_rows))

    def _rows_for_choices(self) -> int | None:
        """Return None if no single answer is running, so that they may have the whole step."""
        single_answers = [
            sequence
            for request, sequence in self._pool.running.items()
            if not request.is_choice and not request.stream.is_full
        ]
        if not single_answers:
            return None
        if all(map(_is_decoding, single_answers)):
            return _CHOICE_ROWS_BESIDE_A_STREAM
        return _CHOICE_ROWS_BESIDE_A_PROMPT

    def _add(self, step: ScheduledStep, ready: list[KvSequence], decoding: int, prefill_budget: int) -> None:
        decodes = [sequence for sequence in ready if _is_decoding(sequence)]
        for sequence in decodes[: math.ceil(decoding / self._stage_count)]:
            step.add(sequence, 1)
        if prefills := [sequence for sequence in ready if not _is_decoding(sequence)]:
            for sequence in self._take_turns(prefills):
                prefill_budget -= step.add(sequence, prefill_budget)

    def _take_turns(self, prefills: list[KvSequence]) -> list[KvSequence]:
        """Put first the user that has waited longest, however many prompts each has."""
        # A newcomer goes ahead only of whoever went in the step before, so that a run of newcomers starves nobody.
        newcomer_turn = self._last_step - 1.5
        users = (request.user for request in self._pool.running)
        self._last_turns = {user: self._last_turns.get(user, newcomer_turn) for user in users}
        in_turn = sorted(prefills, key=lambda sequence: self._last_turns[sequence.request.user])
        self._last_turns[in_turn[0].request.user] = self._last_step
        return in_turn


def _is_decoding(sequence: KvSequence) -> bool:
    """Whether it has caught up with its known tokens, so that each step gives it a new one."""
    return sequence.confirmed >= sequence.request.known - 1


def _can_be_scheduled(sequence: KvSequence) -> bool:
    return sequence.scheduled < sequence.request.known and sequence.request.mask is not None
