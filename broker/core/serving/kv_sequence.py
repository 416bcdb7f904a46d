"""A running request's place in the KV cache of one pipeline."""

from array import array
from collections import deque
from dataclasses import dataclass, field

from shardctl.broker.core.pictures.prompt_pictures import PlacedTile
from shardctl.broker.core.planning.depth import Depth
from shardctl.broker.core.serving.prefix_cache import common_length
from shardctl.broker.core.serving.request import Request
from shardctl.broker.core.serving.snapshots import DueSnapshot
from shardctl.shared.protocol.steps import SamplingSetup

# After a rewind, it still counts as decoding if it has no more tokens than this to compute again.
_MAX_DECODING_REPLAY = 24


@dataclass(eq=False, slots=True)
class KvSequence:
    """What the stages hold of a request, and what is on its way there. Always `confirmed <= scheduled`.

    Its rows are the request's tokens, and then perhaps guesses at the next ones.
    """

    request: Request
    handle: int  # its name in the workers' caches, which an epoch never uses twice
    last_step: int  # the last step that it was in, or that came before its admission; the lowest goes first
    scheduled: int = 0  # rows that have been put in a step
    confirmed: int = 0  # rows that have passed through every stage
    is_set_up: bool = False  # the last stage has been sent its sampling settings
    snapshots_due: deque[DueSnapshot] = field(default_factory=deque)  # shortest first

    # A running sequence that is computing the first `shared` tokens of this one, which will then fork from it.
    leader: "KvSequence | None" = None
    shared: int = 0

    guesses: "array[int]" = field(default_factory=lambda: array("i"))  # its rows from `guesses_start` on
    guesses_start: int = 0
    rewinds: int = 0  # a span is stale if this has changed since it was scheduled
    spans_in_flight: int = 0  # of those that are not stale
    replay: int = 0  # right tokens that the last rewind took too, since its state cannot be cut between snapshots
    depth: Depth = field(default_factory=Depth)
    depth_revision: int = -1  # that of the request's drafts when `depth` was chosen

    @property
    def length(self) -> int:
        """The tokens that it is charged for."""
        return max(len(self.request.tokens), self.scheduled)

    @property
    def is_decoding(self) -> bool:
        """Whether it has caught up with its known tokens, so that each step gives it a new one."""
        return self.leader is None and self.confirmed + self.replay >= self.request.known - 1

    @property
    def sound_rows(self) -> int:
        """The scheduled rows that are no guesses. It must agree with its request."""
        return min(self.scheduled, len(self.request.tokens))

    @property
    def awaited_tile(self) -> PlacedTile | None:
        """The tile that must be encoded before its next row can be scheduled."""
        placed = self.request.pictures.next_to_encode(self.scheduled)
        return placed if placed and placed.start <= self.scheduled and not self.leader else None

    def has_guess_at(self, position: int) -> bool:
        return 0 <= position - self.guesses_start < len(self.guesses)

    def follow(self, leader: "KvSequence", shared: int) -> None:
        self.leader = leader
        self.shared = shared

    def begin_at(self, forked: int) -> None:
        self.leader = None
        self.scheduled = self.confirmed = forked

    def add_due_snapshot(self, snapshot: DueSnapshot) -> None:
        others = [due for due in self.snapshots_due if due.length != snapshot.length]
        self.snapshots_due = deque(sorted([*others, snapshot], key=lambda due: due.length))

    def skip_snapshots_before(self, length: int) -> None:
        while self.snapshots_due and self.snapshots_due[0].length < length:
            self.snapshots_due.popleft()

    def span_end(self, wanted: int) -> int:
        """How far its next span may go. A snapshot can be taken only between steps."""
        return min(wanted, self.snapshots_due[0].length) if self.snapshots_due else wanted

    def choose_depth(self, depth: Depth) -> None:
        self.depth = depth
        self.depth_revision = self.request.drafts.revision

    def schedule(self, tokens: "array[int]", step_id: int) -> None:
        start = self.scheduled
        self.scheduled += len(tokens)
        self.last_step = step_id
        self.spans_in_flight += 1
        first_guess = max(start, len(self.request.tokens))
        if first_guess < self.scheduled:
            self.note_guesses(first_guess, tokens[first_guess - start :])

    def schedule_rounds(self, rounds: int) -> None:
        """Its span goes on with the tokens that the stage itself samples, all but the last."""
        self.scheduled += rounds - 1

    def note_guesses(self, start: int, tokens: "array[int]") -> None:
        if self.guesses_start + len(self.guesses) < start:  # the earlier ones have come true
            del self.guesses[:]
        if not self.guesses:
            self.guesses_start = start
        self.guesses += tokens

    def take_sampling_setup(self) -> SamplingSetup | None:
        """Only the first call returns it."""
        if self.is_set_up:
            return None
        self.is_set_up = True
        return self.request.sampling_setup(self.handle)

    def confirm(self, end: int) -> None:
        self.confirmed = end
        self.spans_in_flight -= 1
        self.replay = 0
        if self.request.worker_failures:
            self.request.record_progress(end)

    def agrees_up_to(self, end: int) -> bool:
        """Whether its guesses before that row are still the request's tokens and drafts."""
        start = self.guesses_start
        guesses = self.guesses[: max(end - start, 0)]
        return guesses == self.request.with_drafts(start, start + len(guesses))

    def first_wrong_row(self) -> int | None:
        """Where its guesses part from the request's tokens and drafts. Those that have come true are forgotten."""
        start = self.guesses_start
        agreed = common_length(self.guesses, self.request.with_drafts(start, start + len(self.guesses)))
        if agreed < len(self.guesses):
            return start + agreed
        come_true = max(min(len(self.request.tokens) - start, agreed), 0)
        del self.guesses[:come_true]
        self.guesses_start += come_true
        return None

    def rewind(self, length: int) -> None:
        del self.guesses[max(length - self.guesses_start, 0) :]
        self.scheduled = length
        self.confirmed = min(self.confirmed, length)
        self.rewinds += 1
        self.spans_in_flight = 0
        replay = self.request.known - 1 - length
        self.replay = replay if 0 < replay <= _MAX_DECODING_REPLAY else 0

    def restart_as(self, handle: int) -> None:
        self.handle = handle
        self.is_set_up = False
