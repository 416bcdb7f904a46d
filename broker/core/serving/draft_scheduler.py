"""Chooses what each step of a draft model computes, and hands its tokens to the requests as drafts."""

from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from math import log

from msgspec.structs import replace

from shardctl.broker.core.planning.depth import HORIZON, MAX_WINDOW_ROWS
from shardctl.broker.core.planning.step_times import StepTimes
from shardctl.broker.core.serving.kv_sequence import KvSequence
from shardctl.broker.core.serving.pipeline import Pipeline
from shardctl.broker.core.serving.request import Request
from shardctl.broker.core.serving.scheduler import MAX_REPLAY_TOKENS
from shardctl.broker.core.serving.step import ScheduledStep
from shardctl.broker.core.speculation.drafts import Draft, DraftKind
from shardctl.shared.protocol.codec import Frame
from shardctl.shared.protocol.steps import Sample, SampleRequest

# The surer the draft model is of a token, the likelier the other is to draw it too.
_LOGPROBS = tuple(map(log, (0.2, 0.5, 0.8, 0.95)))
_KINDS = tuple(DraftKind("model", prior) for prior in (0.45, 0.62, 0.78, 0.9, 0.97))
# A stream waits for its drafts only if the draft model has no more than this to read first.
_MAX_LAG_TOKENS = 48
_MAX_STEPS_IN_FLIGHT = 2
# A step runs as many rounds for each sequence as the one that wants most.
_ROWS_AHEAD = HORIZON + MAX_WINDOW_ROWS


class DraftScheduler:
    """The batching of a draft model's one stage. Its sequences follow the tokens and the drafts of other pipelines.

    `running` gives the requests that those run. It draws with their own settings, and so with the same noise.
    """

    def __init__(self, pipeline: Pipeline, target_vocabulary: int, running: Callable[[], Iterable[Request]]) -> None:
        self._pipeline = pipeline
        self._pool = pipeline.pool
        self._model = pipeline.model
        self._limits = pipeline.limits
        self._target_vocabulary = target_vocabulary
        self._running = running
        self._requests: dict[Request, None] = {}  # an ordered set: those that run or wait in the pool
        self._last_step = -1
        self._steps_in_flight = 0

    @property
    def times(self) -> StepTimes:
        return self._pipeline.times

    def can_serve(self, request: Request) -> bool:
        return len(request.tokens) + _ROWS_AHEAD < self._model.context and not request.worker_failures

    def is_caught_up(self, request: Request) -> bool:
        sequence = self._pool.running.get(request)
        if sequence is None or not self.can_serve(request):
            return False
        is_able = sequence.spans_in_flight > 0 or (self._has_room(1) and not sequence.leader)
        return is_able and len(request.tokens) - sequence.scheduled <= _MAX_LAG_TOKENS

    def next_step(self, times: StepTimes) -> ScheduledStep | None:
        if self._steps_in_flight >= _MAX_STEPS_IN_FLIGHT:
            return None
        pool = self._pool
        self._follow_requests()
        pool.balance(self._last_step)
        free = [
            sequence
            for request, sequence in pool.running.items()
            if request.drafts.window and not (sequence.spans_in_flight or sequence.leader)
        ]
        step = ScheduledStep(self._last_step + 1, self._limits)
        self._add_drafting(step, list(filter(_is_asked, free)))
        if not step.parts:
            self._add_reading(step, list(filter(_is_behind, free)), times)
        if not step.parts and (self._steps_in_flight or not pool.operations):
            return None
        pool.make_room_ahead()
        step.operations = pool.take_operations()
        self._fit_vocabulary(step)
        self._last_step = step.id
        self._steps_in_flight += 1
        return step

    def record(self, step: ScheduledStep, samples: tuple[Sample, ...], floats: Frame, now: float) -> list[Request]:
        """It ends no request."""
        self._steps_in_flight -= 1
        for part, own_samples in step.confirm(samples):
            sequence = part.sequence
            if own_samples and self._pool.running.get(sequence.request) is sequence:
                self._propose(sequence, part.span.start + part.span.count, own_samples)
        return []

    def _follow_requests(self) -> None:
        """Take up the requests that want drafts, let go of those that have ended, and cut back wrong guesses."""
        pool = self._pool
        live = dict.fromkeys(filter(self.can_serve, self._running()))
        for request in [request for request in self._requests if request not in live]:
            del self._requests[request]
            pool.remove(request, keep_prefix=True)
        for request in live:
            if request.drafts.window and request not in self._requests:
                self._requests[request] = None
                pool.add(request)
        for sequence in pool.running.values():
            pool.drop_wrong_guesses(sequence)

    def _add_drafting(self, step: ScheduledStep, sequences: list[KvSequence]) -> None:
        """Add a window of each, or the rest of one that is part filled."""
        rounds = 1
        for sequence in sequences:
            request = sequence.request
            drafts = request.drafts
            end = len(request.tokens) + len(drafts)
            if sequence.scheduled >= end:  # the last row must be computed again, for its logits
                self._pool.rewind(sequence, end - 1)
            if _is_behind(sequence) or not self._has_room(len(step.parts) + 1):
                continue
            sequence.skip_snapshots_before(end)
            if step.furthest_end(sequence, end, first_sampled=end - 1) < end:
                continue
            self._pool.prepare_rollback(sequence)
            step.add(sequence, end, [SampleRequest(sequence.handle, step.row_of(sequence, end - 1), end)])
            to_fill_a_window = drafts.window - (len(drafts) + 1) % drafts.window
            rounds = max(rounds, min(drafts.wanted - len(drafts), to_fill_a_window))
        step.set_rounds(rounds)

    def _has_room(self, sequences: int) -> bool:
        return self._pool.has_room_ahead(sequences * _ROWS_AHEAD, snapshots=1)

    def _add_reading(self, step: ScheduledStep, sequences: list[KvSequence], times: StepTimes) -> None:
        """Add the tokens that sequences have missed, such as their prompts."""
        budget = times.considerate_chunk(self._limits.step_tokens)
        for sequence in sorted(sequences, key=lambda sequence: sequence.last_step):
            start = sequence.scheduled
            wanted = min(len(sequence.request.tokens) - 1, start + budget)
            end = step.furthest_end(sequence, wanted, first_sampled=wanted)
            if end > start:
                step.add(sequence, end, [])
                budget -= end - start

    def _propose(self, sequence: KvSequence, position: int, samples: Sequence[Sample]) -> None:
        """`samples` are for that position and the next ones. The request may have moved on meanwhile."""
        request = sequence.request
        drafts = request.drafts
        tokens = array("i", [sample.token for sample in samples])
        sequence.note_guesses(position, tokens[:-1])
        end = len(request.tokens) + len(drafts)
        if end < position or not sequence.agrees_up_to(position):
            return
        known = end - position
        if tokens[:known] != request.with_drafts(position, end):
            return
        new = samples[known : known + max(drafts.wanted - len(drafts), 0)]
        last_token = self._target_vocabulary - 1
        drafts.extend(Draft(min(each.token, last_token), _KINDS[bisect_right(_LOGPROBS, each.logprob)]) for each in new)

    def _fit_vocabulary(self, step: ScheduledStep) -> None:
        """Models with one tokenizer may pad its vocabulary to different sizes."""
        size = self._model.architecture.vocabulary
        if size < self._target_vocabulary:
            step.tokens = array("i", [min(token, size - 1) for token in step.tokens])
            for index, setup in enumerate(step.sampling_setups):
                biases = tuple((token, bias) for token, bias in setup.sampling.logit_bias if token < size)
                step.sampling_setups[index] = replace(setup, sampling=replace(setup.sampling, logit_bias=biases))


def _is_asked(sequence: KvSequence) -> bool:
    drafts = sequence.request.drafts
    return drafts.wanted > len(drafts) and not _is_behind(sequence)


def _is_behind(sequence: KvSequence) -> bool:
    return len(sequence.request.tokens) - 1 - sequence.scheduled > MAX_REPLAY_TOKENS
