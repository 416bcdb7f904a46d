"""Which requests hold room in the KV cache: admission and preemption."""

import itertools
from array import array
from bisect import insort
from operator import attrgetter

from shardctl.broker.core.interfaces import Boundaries
from shardctl.broker.core.serving.kv_sequence import KvSequence
from shardctl.broker.core.serving.prefix_cache import PrefixCache, common_length
from shardctl.broker.core.serving.request import Request
from shardctl.broker.core.serving.shares import Shares
from shardctl.broker.core.serving.snapshots import DueSnapshot, SnapshotKind, SnapshotLedger, due_snapshots
from shardctl.shared.models.spec import Model
from shardctl.shared.models.support import Limits
from shardctl.shared.protocol.status import Totals
from shardctl.shared.protocol.steps import CacheOperation, DropSnapshot, Fork, Free, Snapshot, Truncate

# Room that admission leaves for each running request to grow, so that a newcomer is not preempted at once.
_HEADROOM_TOKENS = 8
# A prompt waits for a running one that begins alike only if that saves so many tokens more than the prefix cache.
_WORTH_FOLLOWING_TOKENS = 16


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
        return sum(sequence.length for sequence in self.running.values())

    @property
    def state_room(self) -> int:
        """The bytes of the bounded state's budget that the running requests leave."""
        if self.snapshots.cuts_anywhere:
            return 0
        return self._state.budget - sum(self._state.charge(sequence.length) for sequence in self.running.values())

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def add(self, request: Request) -> None:
        insort(self._waiting.setdefault(request.user, []), request, key=attrgetter("number"))

    def remove(self, request: Request, keep_prefix: bool) -> None:
        sequence = self.running.pop(request, None)
        if sequence is None:
            self._stop_waiting(request)
            return
        self.drop_wrong_guesses(sequence)
        if keep_prefix and request.uses_prefix_cache and sequence.confirmed:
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
        while self.running_tokens > self._kv_tokens or self.state_room < 0:
            self._preempt(Shares(self.running).victim())
        self._shrink_cache()
        while self._waiting and self._admit_next(last_step):
            pass
        for sequence in self.running.values():
            if sequence.snapshots_due:
                self._take_due_snapshot(sequence)
        for sequence in self.running.values():
            if sequence.leader and not self._is_on_its_way(sequence.leader, sequence.shared):
                self._start(sequence)
        # Last, since operations take no room until a step writes, and a newcomer may fork from what must go.
        self.cache.shrink_snapshots(self.state_room)

    # Rows beyond a request's tokens

    def has_room_ahead(self, rows: int, snapshots: int = 0) -> bool:
        """Whether so many more rows fit without taking room from any request, running or waiting."""
        if self._waiting or self.running_tokens + rows + _HEADROOM_TOKENS * len(self.running) > self._kv_tokens:
            return False
        if self.snapshots.cuts_anywhere:
            return True
        held = sum(len(self.snapshots.rollback_lengths(sequence.handle)) for sequence in self.running.values())
        # One more, for what the windows of sliding layers grow by.
        return self.state_room >= (held + snapshots + 1) * self._state.charge(self._kv_tokens)

    def prepare_rollback(self, sequence: KvSequence) -> None:
        """Guesses are about to follow its scheduled rows."""
        if self.snapshots.last_cut(sequence.handle, sequence.scheduled) < sequence.scheduled:
            self._take_snapshot(sequence, SnapshotKind.ROLLBACK)

    def make_room_ahead(self) -> None:
        """Let the prefix cache give way to the rows that have just been scheduled."""
        self._shrink_cache()
        self.cache.shrink_snapshots(self.state_room)

    def drop_wrong_guesses(self, sequence: KvSequence) -> None:
        """Make a sequence agree with its request, and give up the snapshots that no rollback needs any more."""
        if sequence.guesses and (wrong := sequence.first_wrong_row()) is not None:
            self.rewind(sequence, wrong)
        if lengths := self.snapshots.rollback_lengths(sequence.handle):
            known = len(sequence.request.tokens)
            needed = sequence.scheduled
            if needed >= known:
                needed = self.snapshots.last_cut(sequence.handle, known - 1)
            for length in lengths:
                if length < needed:
                    self._emit(DropSnapshot(sequence.handle, length))

    def rewind(self, sequence: KvSequence, at_most: int) -> None:
        length = self.snapshots.last_cut(sequence.handle, at_most)
        if length:
            self._emit(Truncate(sequence.handle, length))
        else:
            self._emit(Free(sequence.handle))
            sequence.restart_as(next(self._handles))
        sequence.rewind(length)

    # Admission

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
            self._admit(request, last_step)
            return True
        if victim := shares.victim_for(newcomers):
            self._preempt(victim)
            return True
        return False

    def _state_needed(self, request: Request) -> int:
        """A long prompt leaves room for a snapshot, or a busy pipeline would lose even a shared system prompt."""
        is_worth_a_snapshot = request.uses_prefix_cache and request.prompt_length > self._snapshot_interval
        states = 2 if is_worth_a_snapshot else 1
        return states * self._state.charge(len(request.tokens) + _HEADROOM_TOKENS)

    def _may_enter(self, request: Request) -> bool:
        return not request.stream.is_full and (self._admits_new_requests or request.has_begun)

    def _admit(self, request: Request, last_step: int) -> None:
        self._stop_waiting(request)
        self.running[request] = sequence = KvSequence(request, next(self._handles), last_step)
        self._start(sequence)

    def _start(self, sequence: KvSequence) -> None:
        """Begin from the longest prefix that the cache or a running sequence has, or wait for one that soon will."""
        request = sequence.request
        handle = sequence.handle
        # The token before the next one to report is always computed, since its logits are needed.
        reusable = request.cache_key(request.reported - 1 if request.uses_prefix_cache else 0)
        takes_snapshots = request.uses_prefix_cache and not self.snapshots.cuts_anywhere
        # Where two prompts have parted, a third is likely to. Ask now, since a fork may evict the other one.
        branch_point = self.cache.branch_point(reusable) if takes_snapshots else 0
        shared = self._shared_with_running(sequence, reusable)
        ready = {other: self.snapshots.last_cut(other.handle, min(shared[other], other.sound_rows)) for other in shared}
        in_cache = self.cache.longest_match(reusable)
        at_once = max([in_cache, *ready.values()])

        coming = [other for other in shared if self._is_on_its_way(other, shared[other])]
        leader = max(coming, key=shared.__getitem__, default=None)
        if leader and shared[leader] >= at_once + _WORTH_FOLLOWING_TOKENS:
            self._follow(sequence, leader, shared[leader])
            return
        if at_once > in_cache:
            self._shrink_cache()
            self._emit(Fork(handle, max(ready, key=ready.__getitem__).handle, at_once))
        else:
            self.cache.fork(handle, reusable, *self._cache_room())
        sequence.begin_at(at_once)
        request.record_admission(at_once)
        if takes_snapshots:
            lasting = *request.boundaries.lasting, max([branch_point, *shared.values()])
            boundaries = Boundaries(request.boundaries.stable, lasting)
            sequence.snapshots_due += due_snapshots(at_once, request.max_length, boundaries, self._snapshot_interval)

    def _shared_with_running(self, sequence: KvSequence, tokens: "array[int]") -> dict[KvSequence, int]:
        """How many of the tokens each other sequence has or will have, if that is worth a fork."""
        start = tokens[:_WORTH_FOLLOWING_TOKENS]
        if len(start) < _WORTH_FOLLOWING_TOKENS:
            return {}
        return {
            other: min(common_length(request.cache_key(len(tokens)), tokens), request.known)
            for request, other in self.running.items()
            if other is not sequence and request.uses_prefix_cache and request.cache_key(len(start)) == start
        }

    def _is_on_its_way(self, sequence: KvSequence, length: int) -> bool:
        """Whether it has yet to reach that length, and nothing holds it up."""
        request = sequence.request
        is_moving = not (sequence.leader or request.stream.is_full or request.worker_failures)
        return is_moving and sequence.scheduled < length and self.running.get(request) is sequence

    def _follow(self, sequence: KvSequence, leader: KvSequence, shared: int) -> None:
        sequence.follow(leader, shared)
        self._shrink_cache()
        if not self.snapshots.cuts_anywhere:
            leader.add_due_snapshot(DueSnapshot(shared, SnapshotKind.LASTING))

    def _cache_room(self) -> tuple[int, int]:
        """The tokens and the sequences that the running requests leave."""
        return self._kv_tokens - self.running_tokens, self._max_sequences - len(self.running)

    def _shrink_cache(self) -> None:
        self.cache.shrink(*self._cache_room())

    def _keep(self, sequence: KvSequence) -> None:
        """Give the prefix cache what is confirmed of a sequence, as far as it can be cut there."""
        handle = sequence.handle
        sound = min(sequence.confirmed, sequence.sound_rows)
        length = self.snapshots.last_cut(handle, sound)
        if length < sound == sequence.scheduled:
            self._take_snapshot(sequence, SnapshotKind.GUESS)  # the next prompt may go on from the answer as it is
            length = sound
        if not length:
            self._emit(Free(handle))
            return
        if length < sequence.scheduled:
            self._emit(Truncate(handle, length))
        self.cache.keep(handle, sequence.request.cache_key(length))

    def _take_due_snapshot(self, sequence: KvSequence) -> None:
        due = sequence.snapshots_due
        while due and due[0].length <= sequence.scheduled:
            length, kind = due.popleft()
            if self.snapshots.last_cut(sequence.handle, length) < length == sequence.scheduled:
                self._take_snapshot(sequence, kind)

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
