"""Which requests hold room in the KV cache: admission, fairness between clients, and preemption."""

import itertools
from bisect import insort
from collections import Counter
from dataclasses import dataclass
from operator import attrgetter

from shardctl.broker.core.serving.prefix_cache import PrefixCache
from shardctl.broker.core.serving.request import Request
from shardctl.shared.models.spec import MAX_SEQUENCES
from shardctl.shared.protocol.status import Totals
from shardctl.shared.protocol.steps import CacheOperation, Free, Truncate

# Room that admission leaves for each running request to grow, so that a newcomer is not preempted at once.
_HEADROOM_TOKENS = 8


@dataclass(eq=False, slots=True)
class Sequence:
    """A request's place in the KV cache. Of its known tokens, some are scheduled, and of those some are confirmed."""

    request: Request
    handle: int
    scheduled: int
    confirmed: int
    # The last step that it was in, or that came before its admission. Whoever has the lowest goes first.
    last_step: int


class KvPool:
    """A running request is charged for all its known tokens, so a prompt that has begun has room to end."""

    def __init__(self, kv_tokens: int, totals: Totals) -> None:
        self.running: dict[Request, Sequence] = {}
        self.operations: list[CacheOperation] = []
        self.cache = PrefixCache(self.operations)
        self.is_admitting = True  # requests that have begun come back in regardless
        self._waiting: dict[object, list[Request]] = {}  # by client, oldest first
        self._kv_tokens = kv_tokens
        self._handles = itertools.count()
        self.totals = totals

    @property
    def running_tokens(self) -> int:
        return sum(len(request.tokens) for request in self.running)

    def add(self, request: Request) -> None:
        insort(self._waiting.setdefault(request.client, []), request, key=attrgetter("number"))

    def remove(self, request: Request, keep_prefix: bool) -> None:
        sequence = self.running.pop(request, None)
        if sequence is None:
            self._stop_waiting(request)
        elif keep_prefix and _uses_cache(request) and sequence.confirmed:
            if sequence.scheduled > sequence.confirmed:
                self.operations.append(Truncate(sequence.handle, sequence.confirmed))
            self.cache.keep(sequence.handle, request.tokens[: sequence.confirmed])
        elif sequence.scheduled:
            self.operations.append(Free(sequence.handle))

    def requeue(self, request: Request) -> None:
        """Take a request's room. It will be computed again, but for what the prefix cache still holds by then."""
        self.remove(request, keep_prefix=True)
        self.add(request)

    def balance(self, last_step: int) -> None:
        """Make room for what running requests have grown by, then admit whoever is next."""
        while (room := self._kv_tokens - self.running_tokens) < 0:
            self._preempt(self._most_expendable())
        self.cache.shrink(room, MAX_SEQUENCES - len(self.running))
        while self._waiting and self._admit_next(last_step):
            pass

    def _admit_next(self, last_step: int) -> bool:
        shares = Counter(request.client for request in self.running)
        firsts = (next(filter(self._may_enter, queue), None) for queue in self._waiting.values())
        request = min(filter(None, firsts), key=lambda r: (shares[r.client], r.number), default=None)
        if request is None:
            return False
        room = self._kv_tokens - self.running_tokens - len(request.tokens)
        if room >= _HEADROOM_TOKENS * len(self.running) and len(self.running) < MAX_SEQUENCES:
            self._admit(request, room, last_step)
            return True
        victim = self._most_expendable()
        if victim.stream.is_full or shares[victim.client] > shares[request.client] + 1:
            self._preempt(victim)
            return True
        return False

    def _may_enter(self, request: Request) -> bool:
        return not request.stream.is_full and (self.is_admitting or request.has_begun)

    def _admit(self, request: Request, room: int, last_step: int) -> None:
        self._stop_waiting(request)
        handle = next(self._handles)
        # The token before the next one to report is always computed, since its logits are needed.
        reusable = request.tokens[: request.reported - 1 if _uses_cache(request) else 0]
        cached = self.cache.fork(handle, reusable, room, MAX_SEQUENCES - len(self.running) - 1)
        if not request.has_begun:
            request.cached_tokens = min(cached, request.prompt_length)
        self.running[request] = Sequence(request, handle, cached, cached, last_step)

    def _most_expendable(self) -> Request:
        """One that nobody is reading, or else the newest of the client with the most."""
        shares = Counter(request.client for request in self.running)
        return max(self.running, key=lambda r: (r.stream.is_full, shares[r.client], r.number))

    def _preempt(self, request: Request) -> None:
        self.totals.preemptions += 1
        self.requeue(request)

    def _stop_waiting(self, request: Request) -> None:
        self._waiting[request.client].remove(request)
        if not self._waiting[request.client]:
            del self._waiting[request.client]


def _uses_cache(request: Request) -> bool:
    return request.options.prefix_cache and request.options.kv_cache
