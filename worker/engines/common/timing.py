"""How an engine times itself."""

import time
from collections.abc import Callable

_REPEATS = 3


def rate(work: Callable[[], object], amount: float) -> float:
    """`amount` for each second, at the best of a few tries. The first also warms up."""
    seconds = []
    for _ in range(_REPEATS):
        started = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started)
    return amount / max(min(seconds), 1e-9)
