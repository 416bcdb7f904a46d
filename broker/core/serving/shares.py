"""Fairness in the KV cache: first between users, then between the groups of one user."""

from collections import Counter
from collections.abc import Collection, Iterable

from shardctl.broker.core.serving.request import Request


class Shares:
    """How many requests each user and each group is running, and who should therefore come in or give way."""

    def __init__(self, running: Collection[Request]) -> None:
        self._running = running
        self._by_user = Counter(request.user for request in running)
        self._by_group = Counter(request.group for request in running)

    def next_of_each_user(self, queues: Iterable[Iterable[Request]]) -> list[Request]:
        """Each user's next request to admit, the most deserving first. A queue is one user's, oldest first."""
        return sorted(filter(None, map(self._next_of_user, queues)), key=self._rank)

    def victim(self) -> Request:
        """A request whose client has stopped reading, or else the newest of the user and group with the most."""
        return max(self._running, key=lambda request: (request.stream.is_full, self._rank(request)))

    def victim_for(self, newcomers: list[Request]) -> Request | None:
        """Who should give way to `next_of_each_user`, if any. With a lead of only one, the two would swap back."""
        victim = self.victim()
        if victim.stream.is_full or self._by_user[victim.user] > self._by_user[newcomers[0].user] + 1:
            return victim
        last_of_user = {request.user: request for request in sorted(self._running, key=self._rank)}
        for newcomer in newcomers:
            own = last_of_user.get(newcomer.user)
            if own and self._by_group[own.group] > self._by_group[newcomer.group] + 1:
                return own
        return None

    def _next_of_user(self, queue: Iterable[Request]) -> Request | None:
        best = None
        for request in queue:
            share = self._by_group.get(request.group)
            if share is None:  # none can be lower, so a long queue is seldom read to its end
                return request
            if best is None or share < self._by_group[best.group]:
                best = request
        return best

    def _rank(self, request: Request) -> tuple[int, int, int]:
        return self._by_user[request.user], self._by_group[request.group], request.number
