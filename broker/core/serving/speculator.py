"""Chooses, for each stream of a pipeline, a proposer of drafts and how many to verify."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

from shardctl.broker.core.planning.depth import HORIZON, Depth, DraftCost, best_depth, rate
from shardctl.broker.core.planning.step_times import StepTimes
from shardctl.broker.core.serving.kv_sequence import KvSequence
from shardctl.broker.core.serving.request import Request
from shardctl.broker.core.speculation.drafts import FUTURE
from shardctl.broker.core.speculation.lookup import look_up

# As likely as drafts ever are. Under a load at which even these gain nothing, none are looked for.
_BEST_CHANCES = [0.95] * HORIZON


class DraftModel(Protocol):
    """A draft model that is running. It takes its orders from `Drafts.wanted`."""

    @property
    def times(self) -> StepTimes: ...

    def can_serve(self, request: Request) -> bool: ...

    def is_caught_up(self, request: Request) -> bool:
        """Whether it has read nearly all of the request, so that its drafts are worth waiting for."""


class Speculator:
    """The policy of speculation in one pipeline. `find_model` gives None while no draft model answers."""

    def __init__(self, is_enabled: bool, find_model: Callable[[], DraftModel | None]) -> None:
        self._is_enabled = is_enabled
        self._find_model = find_model
        self._times: StepTimes | None = None
        self._can_gain: dict[int, bool] = {}  # by the number of streams, at those times

    def prepare(self, sequence: KvSequence, times: StepTimes, streams: int) -> None:
        """Bring a sequence's depth, drafts and masks up to date with its tokens."""
        request = sequence.request
        guide = request.guide
        if guide and guide.is_busy:
            return
        speculates = self._speculates(sequence, times, streams)
        if not speculates:
            sequence.choose_depth(Depth())
            request.drafts.ask_model(0, 0)
        elif sequence.depth_revision != request.drafts.revision:
            self._choose(sequence, times, streams)
        if guide and not guide.masks and not self.awaits_model(sequence):
            request.drafts.ask_model(0, request.drafts.window)  # it may read on, but the drafts are the job's now
            guide.compute_masks(request.drafts, most_drafts=HORIZON if speculates else 0)

    def awaits_model(self, sequence: KvSequence) -> bool:
        """Whether the draft model is about to fill the sequence's next window."""
        request = sequence.request
        drafts = request.drafts
        if len(drafts) >= drafts.wanted:
            return False
        first_row = max(sequence.scheduled, len(request.tokens) - 1)
        if len(request.tokens) + len(drafts) - first_row >= sequence.depth.rows:
            return False
        model = self._find_model()
        return model is not None and model.is_caught_up(request)

    def _speculates(self, sequence: KvSequence, times: StepTimes, streams: int) -> bool:
        request = sequence.request
        if not (self._is_enabled and request.options.speculate and sequence.is_decoding and request.may_run_ahead):
            return False
        if times is not self._times:
            self._times = times
            self._can_gain.clear()
        if streams not in self._can_gain:
            self._can_gain[streams] = best_depth(times, streams, _BEST_CHANCES).drafts > 0
        return self._can_gain[streams]

    def _choose(self, sequence: KvSequence, times: StepTimes, streams: int) -> None:
        """Go on from the pending drafts with whichever proposer promises more."""
        request = sequence.request
        drafts = request.drafts
        chances = [drafts.chance(draft.kind) for draft in drafts.pending]
        is_vetted = request.guide is not None and bool(request.guide.masks)  # further drafts would have no masks
        room = 0 if is_vetted else max(min(HORIZON, request.horizon - len(request.tokens)) - len(drafts), 0)

        copied = look_up(request.with_drafts(0, len(request.tokens) + len(drafts)), room) if room else []
        # Windows in flight keep their size until the run of right guesses ends.
        choose = partial(rate, depth=sequence.depth) if sequence.spans_in_flight else best_depth
        depth = choose(times, streams, chances + [drafts.chance(draft.kind) for draft in copied], None)
        model = self._find_model() if room else None
        if model and model.can_serve(request):
            future = [drafts.chance(FUTURE)] * room
            with_model = choose(times, streams, chances + future, DraftCost(model.times, len(drafts)))
            if with_model.speed > depth.speed:
                drafts.ask_model(min(with_model.drafts, len(drafts) + room), with_model.rows)
                sequence.choose_depth(with_model)
                return
        drafts.ask_model(0, 0)
        drafts.extend(copied[: max(depth.drafts - len(drafts), 0)])
        sequence.choose_depth(depth)
