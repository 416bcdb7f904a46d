"""Virtual time, and processes that live in it."""

import heapq
import itertools
import re

_MOST_EVENTS = 100_000
_BOILERPLATE = re.compile(r"model=Model\(.*?widened=\(\)\), |support=Support\(.*?encoding_sizes=\(\)\), ")


class Clock:
    def __init__(self, trace=None):
        self.now = 0.0
        self.trace = trace  # a list of lines, if they are wanted
        self._events = []
        self._order = itertools.count()

    def at(self, time, action, *arguments):
        heapq.heappush(self._events, (time, next(self._order), action, arguments))

    def after(self, delay, action, *arguments):
        self.at(self.now + delay, action, *arguments)

    def run(self, until, is_done=lambda: False):
        """Return whether `is_done` came true in time."""
        events = self._events
        for _ in range(_MOST_EVENTS):
            if is_done():
                return True
            if not events or events[0][0] > until:
                self.now = until
                return False
            self.now, _, action, arguments = heapq.heappop(events)
            action(*arguments)
        raise AssertionError(f"{_MOST_EVENTS:,} events went by in one wait: something is spinning")

    def note(self, who, *what):
        if self.trace is not None:
            text = _BOILERPLATE.sub("", " ".join(map(str, what)))
            self.trace.append(f"{self.now:9.4f}  {who:<8} {text}")


class Process:
    """Nothing happens in a dead process. What happens to a frozen one waits until it thaws."""

    def __init__(self, clock, name):
        self.clock = clock
        self.name = name
        self.is_alive = True
        self.is_frozen = False
        self._postponed = []

    def do(self, action, *arguments):
        if self.is_frozen:
            self._postponed.append((action, arguments))
        elif self.is_alive:
            action(*arguments)

    def after(self, delay, action, *arguments):
        self.clock.after(delay, self.do, action, *arguments)

    def every(self, seconds, action):
        action()
        self.after(seconds, self.every, seconds, action)

    def freeze(self):
        self.is_frozen = True

    def thaw(self):
        self.is_frozen = False
        postponed, self._postponed = self._postponed, []
        for action, arguments in postponed:
            self.do(action, *arguments)
