"""Chooses what each step computes, and records what came of it. It never sees a tensor."""

import math

from shardctl.broker.core.planning.step_times import StepTimes
from shardctl.broker.core.serving.embedding_request import EmbeddingRequest
from shardctl.broker.core.serving.kv_pool import KvPool
from shardctl.broker.core.serving.kv_sequence import KvSequence
from shardctl.broker.core.serving.request import Request
from shardctl.broker.core.serving.speculator import Speculator
from shardctl.broker.core.serving.step import ScheduledStep, TileToEncode
from shardctl.shared.models.support import Limits
from shardctl.shared.protocol.codec import Frame
from shardctl.shared.protocol.status import Totals
from shardctl.shared.protocol.steps import Sample

# The rows of a step that all choices together get while a single answer is running too.
_CHOICE_ROWS_BESIDE_A_STREAM = 16
_CHOICE_ROWS_BESIDE_A_PROMPT = 2
# What their prompts still get when their streams fill a step.
_SMALLEST_CHUNK_TOKENS = 8
# Every rollback to one snapshot computes the tokens since then again. Past so many, a step without drafts moves it up.
MAX_REPLAY_TOKENS = 4
# A tile can take as long as hundreds of steps, so streams get this many between two tiles.
_STEPS_BETWEEN_TILES = 16


class Scheduler:
    """The continuous batching of one pipeline.

    A step spends a budget on tokens that are known and not yet scheduled, so one step may both prefill and decode.
    A decoding sequence gets a *window*: its next token, and any drafts after that.
    """

    def __init__(
        self,
        *,
        pool: KvPool,
        limits: Limits,
        speculator: Speculator,
        chunk_tokens: int | None,
        has_one_worker: bool,
        totals: Totals,
    ) -> None:
        self._pool = pool
        self._limits = limits
        self._speculator = speculator
        self._fixed_chunk_tokens = chunk_tokens
        self._has_one_worker = has_one_worker
        self._totals = totals
        self._last_step = -1
        self._last_tile_step = -_STEPS_BETWEEN_TILES - 1
        self._last_turns: dict[object, float] = {}  # by user: the last step in which its prompts went first
        self._in_flight: list[ScheduledStep] = []

    def next_step(self, times: StepTimes) -> ScheduledStep | None:
        """Return None if there is nothing to compute, or the pipeline is full."""
        pool = self._pool
        if len(self._in_flight) > times.stage_count:
            return None
        pool.balance(self._last_step)
        active = [sequence for request, sequence in pool.running.items() if not request.stream.is_full]
        for sequence in active:
            self._speculator.prepare(sequence, times, streams=len(active))
        if self._is_full(active, times.stage_count):
            return None
        awaiting = set(filter(self._speculator.awaits_model, active))
        if awaiting and not self._in_flight:
            return None  # they would miss this step, and every other one after it
        ready = [sequence for sequence in active if sequence not in awaiting and _can_be_scheduled(sequence)]

        step = ScheduledStep(self._last_step + 1, self._limits)
        tile = self._next_tile(active)
        if tile and self._have_streams_had_their_turn(active):
            return self._begin_tile(step, tile)
        self._fill(step, sorted(ready, key=lambda sequence: sequence.last_step), active, times)
        if tile and not (step.parts or self._in_flight):
            return self._begin_tile(step, tile)
        # Cache operations get a step of their own only when the pipeline is idle.
        if not step.parts and (self._in_flight or not pool.operations):
            return None
        if step.parts and self._has_one_worker:
            self._add_rounds(step, active, times)
        pool.make_room_ahead()
        step.operations = pool.take_operations()
        step.add_pictures()
        return self._begin(step)

    def record(self, step: ScheduledStep, samples: tuple[Sample, ...], floats: Frame, now: float) -> list[Request]:
        """Apply a finished step, and return the requests that it ended. `floats` are a tile's rows, or vectors."""
        self._in_flight.remove(step)
        if step.to_encode:
            step.to_encode.request.pictures.cache.store(step.to_encode.placed.cached, bytes(floats))
        vectors = step.split_vectors(floats)
        pool = self._pool
        ended = []
        for part, own_samples in step.confirm(samples):
            sequence = part.sequence
            request = sequence.request
            if pool.running.get(request) is not sequence:
                continue  # it has ended, or was preempted, since the step was sent
            if isinstance(request, EmbeddingRequest) and sequence in vectors:
                request.accept_vector(vectors[sequence], self._totals)
            for sample in own_samples:
                if not request.accept(sample, sequence.has_guess_at(request.reported), self._totals, now):
                    break
            if request.stream.is_closed:
                pool.remove(request, keep_prefix=True)
                ended.append(request)
            elif not request.options.kv_cache and own_samples and request.reported > request.prompt_length:
                pool.requeue(request)
            else:
                pool.drop_wrong_guesses(sequence)
        return ended

    def _begin(self, step: ScheduledStep) -> ScheduledStep:
        self._last_step = step.id
        self._in_flight.append(step)
        return step

    def _begin_tile(self, step: ScheduledStep, tile: TileToEncode) -> ScheduledStep:
        step.to_encode = tile
        self._last_tile_step = step.id
        return self._begin(step)

    def _have_streams_had_their_turn(self, active: list[KvSequence]) -> bool:
        """Since the last tile."""
        has_streams = any(sequence.is_decoding for sequence in active)
        return not has_streams or self._last_step - self._last_tile_step >= _STEPS_BETWEEN_TILES

    def _next_tile(self, active: list[KvSequence]) -> TileToEncode | None:
        """That of the sequence that has waited longest. One tile is encoded at a time."""
        waiting = [(sequence, placed) for sequence in active if (placed := sequence.awaited_tile)]
        if not waiting or any(step.to_encode for step in self._in_flight):
            return None
        sequence, placed = min(waiting, key=lambda each: each[0].last_step)
        return TileToEncode(sequence.request, placed)

    def _is_full(self, active: list[KvSequence], stage_count: int) -> bool:
        """One step for each stage keeps them all busy, and one more hides the hop.

        That one would scatter several decoding sequences over more and smaller batches, and keep a newcomer waiting
        behind one more step of choices.
        """
        if sum(not step.is_stale for step in self._in_flight) < stage_count:
            return False
        if sum(sequence.depth.windows for sequence in active if sequence.depth.windows > 1) > stage_count:
            return False
        return any(sequence.is_decoding or sequence.request.is_choice for sequence in active)

    def _fill(self, step: ScheduledStep, ready: list[KvSequence], active: list[KvSequence], times: StepTimes) -> None:
        """`ready` has the longest-waiting first. `active` has the sequences in other steps too."""
        # A request that a worker has failed on runs alone, so that a second failure is clearly its own.
        if ready and ready[0].request.worker_failures:
            self._add_known(step, ready[0], self._chunk_tokens(ready[:1], True, times))
            return
        ready = [sequence for sequence in ready if not sequence.request.worker_failures]

        decoding = sum(sequence.is_decoding for sequence in active)
        streams = math.ceil(decoding / times.stage_count)  # in this step
        choices = [sequence for sequence in ready if sequence.request.is_choice]
        # Choices keep the pipeline busy for long, so a newcomer is likely, and it waits for the steps in flight.
        budget = self._chunk_tokens(ready, decoding > 0 or bool(choices), times)
        if not choices:
            self._add(step, ready, streams, budget)
        elif rows := self._rows_for_choices():
            self._add(step, [sequence for sequence in ready if not sequence.request.is_choice], streams, budget)
            for sequence in choices:
                rows -= self._add_known(step, sequence, rows)
        else:
            streams = min(streams, times.considerate_chunk(self._limits.step_tokens))
            self._add(step, choices, streams, max(budget - streams, min(budget, _SMALLEST_CHUNK_TOKENS)))

    def _chunk_tokens(self, ready: list[KvSequence], others_wait: bool, times: StepTimes) -> int:
        """The prompt tokens of a step."""
        prompts = [sequence for sequence in ready if not (sequence.is_decoding or sequence.leader)]
        if self._fixed_chunk_tokens and (others_wait or times.stage_count > 1):
            return self._fixed_chunk_tokens
        if not prompts:
            return 1
        if others_wait:
            return times.considerate_chunk(self._limits.step_tokens)
        # The chunks in flight count too, so that one size holds until the pipeline is full.
        unconfirmed = sum(sequence.request.known - sequence.confirmed for sequence in prompts)
        return times.fastest_chunk(unconfirmed, self._limits.step_tokens)

    def _rows_for_choices(self) -> int | None:
        """Return None if no single answer is running, so that they may have the whole step."""
        single_answers = [
            sequence
            for request, sequence in self._pool.running.items()
            if not request.is_choice and not request.stream.is_full
        ]
        if not single_answers:
            return None
        if all(sequence.is_decoding for sequence in single_answers):
            return _CHOICE_ROWS_BESIDE_A_STREAM
        return _CHOICE_ROWS_BESIDE_A_PROMPT

    def _add(self, step: ScheduledStep, ready: list[KvSequence], streams: int, prefill_budget: int) -> None:
        decodes = [sequence for sequence in ready if sequence.is_decoding]
        prefills = [sequence for sequence in ready if not sequence.is_decoding]
        for sequence in decodes[:streams]:
            self._add_window(step, sequence)
        if prefills:
            for sequence in self._take_turns(prefills, step.id):
                prefill_budget -= self._add_known(step, sequence, prefill_budget)

    def _take_turns(self, prefills: list[KvSequence], step_id: int) -> list[KvSequence]:
        """Put first the user that has waited longest, however many prompts each has."""
        # A newcomer goes ahead only of whoever went in the step before, so that a run of newcomers starves nobody.
        newcomer_turn = step_id - 1.5
        users = (request.user for request in self._pool.running)
        self._last_turns = {user: self._last_turns.get(user, newcomer_turn) for user in users}
        in_turn = sorted(prefills, key=lambda sequence: self._last_turns[sequence.request.user])
        self._last_turns[in_turn[0].request.user] = step_id
        return in_turn

    def _add_known(self, step: ScheduledStep, sequence: KvSequence, budget: int) -> int:
        """Add up to `budget` known tokens, and return how many that was. A follower gives its turn to its leader."""
        wanted = sequence.shared if sequence.leader else sequence.request.known
        sequence = sequence.leader or sequence
        if sequence.last_step == step.id or not _has_mask(sequence):
            return 0
        return self._add_rows(step, sequence, min(wanted, sequence.scheduled + budget))

    def _add_window(self, step: ScheduledStep, sequence: KvSequence) -> None:
        request = sequence.request
        end = request.known
        if sequence.depth.drafts and request.known - 1 - sequence.scheduled <= MAX_REPLAY_TOKENS:
            ahead = min(max(sequence.scheduled, end - 1) + sequence.depth.rows, _end_of_drafts(request))
            if ahead > end and self._pool.has_room_ahead(ahead - sequence.length, snapshots=1):
                end = ahead
        self._add_rows(step, sequence, end)

    def _add_rows(self, step: ScheduledStep, sequence: KvSequence, wanted: int) -> int:
        """Add the sequence's rows up to `wanted`, as far as they fit, and return how many that was."""
        request = sequence.request
        start = sequence.scheduled
        first_sampled = max(start, request.reported - 1)  # the row of a token gives the logits of the next
        end = step.furthest_end(sequence, wanted, first_sampled)
        if end > start:
            end = _allowed_end(step, sequence, end, first_sampled)
        if end <= start:
            return 0
        if isinstance(request, EmbeddingRequest):
            if end == request.prompt_length:
                step.pool_requests.append(request.pool_request(span=len(step.parts)))
            step.add(sequence, end, [])
            return end - start
        if (drafts := end - sequence.length) > 0:
            self._pool.prepare_rollback(sequence)
            request.count_drafted(drafts, self._totals)
        requests = [
            request.sample_request(sequence.handle, step.row_of(sequence, position), position + 1)
            for position in range(first_sampled, end)
        ]
        step.add(sequence, end, requests)
        return end - start

    def _add_rounds(self, step: ScheduledStep, active: list[KvSequence], times: StepTimes) -> None:
        """If all that runs is plain streams, let the worker decode several tokens of each before it answers."""
        rounds = times.rounds(len(active))
        if rounds == 1 or len(step.parts) < len(active) or not self._pool.snapshots.cuts_anywhere:
            return
        for sequence in active:
            request = sequence.request
            has_drafts = request.drafts or request.drafts.wanted
            if has_drafts or request.guide or not (sequence.is_decoding and request.may_run_ahead):
                return
            rounds = min(rounds, request.horizon - sequence.scheduled + 1)
        if rounds > 1 and self._pool.has_room_ahead(len(active) * (rounds - 1)):
            step.set_rounds(rounds)


def _allowed_end(step: ScheduledStep, sequence: KvSequence, end: int, first_sampled: int) -> int:
    """Move a span's end so that all its tiles are encoded, and that it divides no rows that see each other."""
    request = sequence.request
    start = sequence.scheduled
    if placed := request.pictures.next_to_encode(start):
        end = min(end, placed.start)
    whole = request.whole_around(end)
    if whole is None or end <= start:
        return end
    if whole.start > start:
        return whole.start
    # They go past the step's budget, and past any snapshot that is due among them.
    return whole.stop if whole.stop <= step.room_until(sequence, first_sampled) else start


def _has_mask(sequence: KvSequence) -> bool:
    guide = sequence.request.guide
    return guide is None or bool(guide.masks)


def _end_of_drafts(request: Request) -> int:
    """How many rows its tokens and its usable drafts make. Under a grammar, each row needs a mask."""
    usable = len(request.guide.masks) - 1 if request.guide else len(request.drafts)
    return min(len(request.tokens) + usable, request.horizon)


def _can_be_scheduled(sequence: KvSequence) -> bool:
    if not _has_mask(sequence) or sequence.awaited_tile:
        return False
    if sequence.scheduled < sequence.request.known:
        return True
    has_free_window = 0 < sequence.spans_in_flight < sequence.depth.windows
    return has_free_window and sequence.scheduled < _end_of_drafts(sequence.request)
