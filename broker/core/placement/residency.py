"""Whether an on-demand model is in use, and how long it stays once it is not."""

import math

from shardctl.broker.core.serving.request import Request
from shardctl.broker.core.serving.routing import RequestRouter
from shardctl.shared.protocol.options import ServeOptions

# A training job asks again and again until its model is ready. Each time keeps the model for so long.
_RESERVATION_SECONDS = 5.0


class Residency:
    """What keeps an on-demand model placed: its requests, and then its keep-alive."""

    def __init__(self, options: ServeOptions, router: RequestRouter, now: float) -> None:
        self.last_used_at = now
        self._options = options
        self._router = router
        self._keep_alive = options.keep_alive_seconds  # a request's holds until the model is idle again
        self._reserved_until = -math.inf
        self._was_in_use = False

    def note_request(self, request: Request) -> None:
        if request.options.keep_alive is not None:
            self._keep_alive = request.options.keep_alive
        self._was_in_use = self._was_in_use or not request.stream.is_closed

    def reserve(self, now: float) -> None:
        self._reserved_until = now + _RESERVATION_SECONDS

    def is_wanted(self, now: float) -> bool:
        return bool(self._router.routes) or now < self._reserved_until

    def is_busy(self, now: float) -> bool:
        """Whether it owes an answer in this turn. Requests that are held for its next do not count."""
        return self._router.has_unheld_requests or now < self._reserved_until

    def record(self, is_in_use: bool, now: float) -> None:
        """To be called at each review."""
        if is_in_use or self._was_in_use:
            self.last_used_at = now
        self._was_in_use = is_in_use

    def seconds_left(self, now: float) -> float:
        """While it is in use, that is its whole keep-alive."""
        if self._keep_alive < 0:
            return math.inf
        return self._keep_alive if self._was_in_use else max(self.last_used_at + self._keep_alive - now, 0.0)

    def begin_stay(self) -> None:
        """It is about to be placed. Only the requests that wait for that have a say in its keep-alive."""
        self._keep_alive = self._options.keep_alive_seconds
        for request in self._router.routes:
            self.note_request(request)
