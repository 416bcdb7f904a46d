"""Which requests hold room in the KV cache: admission and preemption."""

import itertools
from bisect import insort
from collections import deque
from dataclasses import dataclass, field
from operator import attrgetter

from shardctl.broker.core.interfaces import Boundaries
from shardctl.broker.core.serving.prefix_cache import PrefixCache
from shardctl.broker.core.serving.request import Request
from shardctl.broker.core.serving.shares import Shares
from shardctl.broker.core.serving.snapshots import DueSnapshot, SnapshotKind, SnapshotLedger, due_snapshots
from shardctl.shared.models.spec import Model
from shardctl.shared.models.support import Limits
from shardctl.shared.protocol.status import Totals
from shardctl.shared.protocol.steps import CacheOperation, Free, SamplingSetup, Snapshot, Truncate

# Room that admission leaves for each running request to grow, so that a newcomer is not preempted at once.
_HEADROOM_TOKENS = 8


@dataclass(eq=False, slots=True)
class KvSequence:
    """A running request's place in the KV cache. Always `confirmed <= scheduled <= request.known`."""

    request: Request
    handle: int  # its name in the workers' caches, which an epoch never uses twice
    scheduled: int  # tokens that have been put in a step
    confirmed: int  # tokens that have passed through every stage
    last_step: int  # the last step that it was in, or that came before its admission; the lowest goes first
    is_set_up: bool = False  # the last stage has been sent its sampling settings
    snapshots_due: deque[DueSnapshot] = field(default_factory=deque)  # shortest first

    @property
    def chunk_end(self) -> int:
        """How far its next span may go. A snapshot can be taken only between steps."""
        known = self.request.known
        return min(known, self.snapshots_due[0].length) if self.snapshots_due else known

    def schedule(self, end: int, step_id: int) -> None:
        self.scheduled = end
        self.last_step = step_id

    def take_sampling_setup(self) -> SamplingSetup | None:
        """Only the first call returns it."""
        if self.is_set_up:
            return None
        self.is_set_up = True
        return self.request.sampling_setup(self.handle)

    def confirm(self, end: int) -> None:
        self.confirmed = end
        if self.request.worker_failures:
            self.request.record_progress(end)


class KvPool:
    """The broker's account of one pipeline's KV cache: the requests that hold room in it, and those that wait.

    A running request is charged for all its known tokens, so a prompt that has begun has room to end. State that
    cannot be cut has a budget of its own, in bytes. Snapshots get what the running requests leave of that.
    """

    def __init__(self, model: Model, limits: Limits, totals: Totals) -> None:
        self.running: dict[Request, KvSequence] = {}
        self.operations: list[CacheOperation] = []  # for the next step to carry to the stages
        self.snapshots = SnapshotLedger(model.bounded_state)
        self.cache = PrefixCache(self._emit, self.snapshots)
        self._waiting: dict[object, list[Request]] = {}  # by user, oldest first
        self._admits_new_requests = True
        self._kv_tokens = model.kv_tokens
        self._max_sequences = limits.sequences
        self._state = model.bounded_state
        self._snapshot_interval = limits.step_tokens  # any less would shorten the steps of a prompt
        self._handles = itertools.count()
        self._totals = totals

    @property
    def running_tokens(self) -> int:
        return sum(len(request.tokens) for request in self.running)

    @property
    def state_room(self) -> int:
        """The bytes of the bounded state's budget that the running requests leave."""
        if self.snapshots.cuts_anywhere:
            return 0
        return self._state.budget - sum(self._state.charge(len(request.tokens)) for request in self.running)

    def add(self, request: Request) -> None:
        insort(self._waiting.setdefault(request.user, []), request, key=attrgetter("number"))

    def remove(self, request: Request, keep_prefix: bool) -> None:
        sequence = self.running.pop(request, None)
        if sequence is None:
            self._stop_waiting(request)
        elif keep_prefix and self._uses_cache(request) and sequence.confirmed:
            self._keep(sequence)
        elif sequence.scheduled:
            self._emit(Free(sequence.handle))

    def requeue(self, request: Request) -> None:
        """Take a request's room. It will be computed again, except for what the prefix cache still holds by then."""
        self.remove(request, keep_prefix=True)
        self.add(request)

    def stop_admitting(self) -> None:
        """Admit no new request from now on. Those that have begun may still come back in."""
        self._admits_new_requests = False

    def take_operations(self) -> tuple[CacheOperation, ...]:
        operations = tuple(self.operations)
        self.operations.clear()
        return operations

    def balance(self, last_step: int) -> None:
        """Make room for what running requests have grown by, admit whoever is next, and take due snapshots."""
        while (room := self._kv_tokens - self.running_tokens) < 0 or self.state_room < 0:
            self._preempt(Shares(self.running).victim())
        self.cache.shrink(room, self._max_sequences - len(self.running))
        while self._waiting and self._admit_next(last_step):
            pass
        if self.snapshots.cuts_anywhere:
            return
        for sequence in self.running.values():
            due = sequence.snapshots_due
            if due and due[0].length == sequence.scheduled:
                self._take_snapshot(sequence, due.popleft().kind)
        # Last, since operations take no room until a step writes, and a newcomer may fork from what must go.
        self.cache.shrink_snapshots(self.state_room)

    def _admit_next(self, last_step: int) -> bool:
        """Admit the next request, or preempt another for its sake. Return whether either was done."""
        shares = Shares(self.running)
        newcomers = shares.next_of_each_user(filter(self._may_enter, queue) for queue in self._waiting.values())
        if not newcomers:
            return False
        request = newcomers[0]
        room = self._kv_tokens - self.running_tokens - len(request.tokens)
        has_room = room >= _HEADROOM_TOKENS * len(self.running) and self.state_room >= self._state_needed(request)
        if has_room and len(self.running) < self._max_sequences:
            self._admit(request, room, last_step)
            return True
        if victim := shares.victim_for(newcomers):
            self._preempt(victim)
            return True
        return False

    def _state_needed(self, request: Request) -> int:
        """A long prompt leaves room for a snapshot, or a busy pipeline would lose even a shared system prompt."""
        is_worth_a_snapshot = self._uses_cache(request) and request.prompt_length > self._snapshot_interval
        states = 2 if is_worth_a_snapshot else 1
        return states * self._state.charge(len(request.tokens) + _HEADROOM_TOKENS)

    def _may_enter(self, request: Request) -> bool:
        return not request.stream.is_full and (self._admits_new_requests or request.has_begun)

    def _admit(self, request: Request, room: int, last_step: int) -> None:
        self._stop_waiting(request)
        handle = next(self._handles)
        # The token before the next one to report is always computed, since its logits are needed.
        reusable = request.reported - 1 if self._uses_cache(request) else 0
        free_slots = self._max_sequences - len(self.running) - 1
        takes_snapshots = self._uses_cache(request) and not self.snapshots.cuts_anywhere
        # Where two prompts have parted, a third is likely to. Ask now, since the fork may evict the other one.
        branch_point = self.cache.branch_point(request.tokens[:reusable]) if takes_snapshots else 0
        cached = self.cache.fork(handle, request.tokens[:reusable], room, free_slots)
        request.record_admission(cached)
        sequence = KvSequence(request, handle, scheduled=cached, confirmed=cached, last_step=last_step)
        if takes_snapshots:
            boundaries = Boundaries(request.boundaries.stable, (*request.boundaries.lasting, branch_point))
            sequence.snapshots_due += due_snapshots(cached, request.max_length, boundaries, self._snapshot_interval)
        self.running[request] = sequence

    def _keep(self, sequence: KvSequence) -> None:
        """Give the prefix cache what is confirmed of a sequence, as far as it can be cut there."""
        handle = sequence.handle
        length = self.snapshots.last_cut(handle, sequence.confirmed)
        if length < sequence.confirmed == sequence.scheduled:
            self._take_snapshot(sequence, SnapshotKind.GUESS)  # the next prompt may go on from the answer as it is
            length = sequence.confirmed
        if not length:
            self._emit(Free(handle))
            return
        if length < sequence.scheduled:
            self._emit(Truncate(handle, length))
        self.cache.keep(handle, sequence.request.tokens[:length])

    def _take_snapshot(self, sequence: KvSequence, kind: SnapshotKind) -> None:
        self.snapshots.add(sequence.handle, sequence.scheduled, kind)
        self._emit(Snapshot(sequence.handle, sequence.scheduled))

    def _emit(self, operation: CacheOperation) -> None:
        self.operations.append(operation)
        self.snapshots.apply(operation)

    def _preempt(self, request: Request) -> None:
        self._totals.count_preemption()
        self.requeue(request)

    def _stop_waiting(self, request: Request) -> None:
        self._waiting[request.user].remove(request)
        if not self._waiting[request.user]:
            del self._waiting[request.user]

    def _uses_cache(self, request: Request) -> bool:
        return request.options.prefix_cache and request.options.kv_cache
