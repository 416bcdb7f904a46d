"""Chooses what each step computes, and records what came of it. It never sees a tensor."""

import math
from array import array
from dataclasses import dataclass, field

from shardctl.broker.core.serving.kv_pool import KvPool, Sequence
from shardctl.broker.core.serving.request import Request
from shardctl.broker.core.settings import Settings
from shardctl.shared.models.spec import MAX_LOGIT_ROWS
from shardctl.shared.protocol.steps import CacheOperation, Sample, SampleRequest, Span


@dataclass(eq=False, slots=True)
class Batch:
    """The contents of one step. `sequences` runs beside `spans`, and `drawn_for` beside `draws`."""

    id: int
    operations: tuple[CacheOperation, ...]
    tokens: "array[int]" = field(default_factory=lambda: array("i"))
    spans: list[Span] = field(default_factory=list)
    sequences: list[Sequence] = field(default_factory=list)
    draws: list[SampleRequest] = field(default_factory=list)
    drawn_for: list[Sequence] = field(default_factory=list)

    def add(self, sequence: Sequence, most: int) -> int:
        """Add up to `most` of the sequence's unscheduled tokens, and return how many that was."""
        request, start = sequence.request, sequence.scheduled
        # The row of a token gives the logits of the next.
        first_drawing = max(start, request.reported - 1)
        end = min(request.known, start + most, first_drawing + MAX_LOGIT_ROWS - len(self.draws))
        if end <= start:
            return 0
        for position in range(first_drawing, end):
            self.draws.append(request.draw(len(self.tokens) + position - start, position + 1))
            self.drawn_for.append(sequence)
        self.tokens += request.tokens[start:end]
        self.spans.append(Span(sequence.handle, start, end - start))
        self.sequences.append(sequence)
        sequence.scheduled, sequence.last_step = end, self.id
        return end - start


class Scheduler:
    """A step spends a budget on tokens that are known and not yet scheduled. There is no prefill or decode mode."""

    def __init__(self, pool: KvPool, stages: int, settings: Settings) -> None:
        self._pool = pool
        self._stages = stages
        self._settings = settings
        self._last_step = -1
        # When each client last went first at prompts.
        self._turns: dict[object, int] = {}
        self._in_flight = 0

    def next_batch(self) -> Batch | None:
        pool = self._pool
        if self._in_flight > self._stages:
            return None
        pool.balance(self._last_step)
        active = [sequence for request, sequence in pool.running.items() if not request.stream.is_full]
        streams = sum(_is_streaming(sequence) for sequence in active)
        # One step for each stage keeps them all busy. One more hides the hop, but would scatter streams over more
        # and smaller batches.
        if self._in_flight == self._stages and streams:
            return None
        ready = [s for s in active if s.scheduled < s.request.known and s.request.mask is not None]
        if not ready and (self._in_flight or not pool.operations):
            return None

        self._last_step += 1
        batch = Batch(self._last_step, tuple(pool.operations))
        pool.operations.clear()
        self._fill(batch, sorted(ready, key=lambda sequence: sequence.last_step), streams)
        self._in_flight += 1
        return batch

    def _fill(self, batch: Batch, ready: list[Sequence], streams: int) -> None:
        """`ready` has the longest-waiting first."""
        settings = self._settings
        if ready and ready[0].request.strikes:  # runs alone, so that if it does harm again the blame is clear
            batch.add(ready[0], min(settings.chunk_tokens, settings.step_tokens))
            return
        ready = [sequence for sequence in ready if not sequence.request.strikes]
        for sequence in [s for s in ready if _is_streaming(s)][: math.ceil(streams / self._stages)]:
            batch.add(sequence, 1)

        others_wait = streams or self._stages > 1
        budget = settings.chunk_tokens if others_wait else settings.step_tokens
        budget = min(budget, settings.step_tokens - len(batch.tokens))
        prompts = [sequence for sequence in ready if not _is_streaming(sequence)]
        for sequence in self._take_turns(prompts) if prompts else ():
            budget -= batch.add(sequence, budget)

    def _take_turns(self, prompts: list[Sequence]) -> list[Sequence]:
        """Put first the client that has waited longest, however many prompts each has."""
        turns = self._turns = {request.client: self._turns.get(request.client, -1) for request in self._pool.running}
        prompts.sort(key=lambda sequence: turns[sequence.request.client])
        turns[prompts[0].request.client] = self._last_step
        return prompts

    def record(self, batch: Batch, samples: tuple[Sample, ...], now: float) -> list[Request]:
        """Apply a finished step, and return the requests that it ended. Results for old handles are dropped."""
        self._in_flight -= 1
        running = self._pool.running
        for sequence, span in zip(batch.sequences, batch.spans, strict=True):
            sequence.confirmed = span.start + span.count
            if sequence.request.strikes and sequence.confirmed >= sequence.request.struck_at:
                sequence.request.strikes = 0  # it has come through what it was suspected for
        ended = []
        for sequence, sample in zip(batch.drawn_for, samples, strict=True):
            request = sequence.request
            if running.get(request) is not sequence:
                continue
            length = len(request.tokens)
            request.accept(sample)
            if len(request.tokens) > length:
                self._count_token(request, now)
            if request.stream.is_closed:
                self._pool.remove(request, keep_prefix=True)
                ended.append(request)
            elif not request.options.kv_cache and request.reported > request.prompt_length:
                self._pool.requeue(request)
        return ended

    def _count_token(self, request: Request, now: float) -> None:
        totals = self._pool.totals
        totals.generated_tokens += 1
        if request.last_token_at is None:
            totals.prompt_tokens += request.prompt_length
            totals.first_token.observe(now - request.arrived)
        else:
            totals.inter_token.observe(now - request.last_token_at)
        request.last_token_at = now


def _is_streaming(sequence: Sequence) -> bool:
    """Whether it has caught up, so that each step gives it a token."""
    return sequence.confirmed >= sequence.request.known - 1
