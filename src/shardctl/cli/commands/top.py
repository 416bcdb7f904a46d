"""`top`: the cluster, live in a terminal."""

import asyncio
import contextlib
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from shardctl.cli.options import BrokerOptions
from shardctl.cli.views import Json, Utilization, plain_text, top_view
from shardctl.client.asynchronous import AsyncClient
from shardctl.shared.errors import ShardctlError

_POLL_SECONDS = 0.5
_READINGS_IN_A_RATE = 5
_RECONNECT_SECONDS = 2.0
_EVENTS_SHOWN = 8


def top(broker: BrokerOptions) -> None:
    """Watch a running cluster: its pipelines, how busy each worker is, and what happens. q leaves."""
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(_top(broker))


class Dashboard:
    """What no single status says: how busy each worker is, and what has changed."""

    def __init__(self, status: Json, now: float) -> None:
        self._readings = deque([(now, status)], maxlen=_READINGS_IN_A_RATE)
        self._events: deque[Text] = deque(maxlen=_EVENTS_SHOWN)
        self._outage: ShardctlError | None = None

    def see(self, status: Json, now: float) -> None:
        if self._outage:
            self._tell("The broker answers again.", "green")
        self._outage = None
        _, before = self._readings[-1]
        for text, style in _changes(before, status):
            self._tell(text, style)
        self._readings.append((now, status))

    def miss(self, error: ShardctlError) -> None:
        if not self._outage:
            self._tell("The broker does not answer.", "red")
        self._outage = error

    def view(self) -> RenderableType:
        _, status = self._readings[-1]
        picture = (
            plain_text(f"{self._outage} Trying again.", "red") if self._outage else top_view(status, self._paces())
        )
        return Group(picture, "", *self._events) if self._events else picture

    def _paces(self) -> dict[str, Utilization]:
        """For the workers that have made a step lately. One that has joined again counts from zero."""
        (then, before), (now, after) = self._readings[0], self._readings[-1]
        earlier = {worker["name"]: worker for worker in before["workers"]}
        paces = {}
        for worker in after["workers"]:
            old = earlier.get(worker["name"], worker)
            steps, seconds = worker["steps"] - old["steps"], worker["busy_seconds"] - old["busy_seconds"]
            if steps > 0 and seconds >= 0:
                paces[worker["name"]] = Utilization(busy=min(seconds / (now - then), 1), step_seconds=seconds / steps)
        return paces

    def _tell(self, text: str, style: str) -> None:
        self._events.appendleft(Text.assemble((time.strftime("%H:%M:%S  "), "dim"), plain_text(text, style)))


def _changes(before: Json, after: Json) -> Iterator[tuple[str, str]]:
    """Each as a sentence and its style."""
    was, now = ([worker["name"] for worker in status["workers"]] for status in (before, after))
    yield from ((f"{name} left.", "red") for name in was if name not in now)
    yield from ((f"{name} joined.", "green") for name in now if name not in was)
    if after["totals"]["failovers"] > before["totals"]["failovers"]:
        yield "Failover: the layers are being placed again.", "yellow"
    was, now = (list(map(_describe, status["models"])) for status in (before, after))
    yield from ((text, "") for text in now if text not in was)


def _describe(model: Json) -> str:
    state = "has failed" if model["state"] == "failed" else f"is {model['state']}"
    workers = ", ".join(dict.fromkeys(shard["worker"] for shard in model["shards"]))
    return f"{model['id']} {state} on {workers}." if workers else f"{model['id']} {state}."


async def _top(broker: BrokerOptions) -> None:
    console = Console(highlight=False)
    async with AsyncClient(broker.address, broker.read_key(), reconnect_timeout=_RECONNECT_SECONDS) as client:
        watch = Dashboard(await client.status(), time.monotonic())
        if sys.stdout.isatty():
            following = asyncio.create_task(_follow(client, watch, console))
            with _on_q(following.cancel), contextlib.suppress(asyncio.CancelledError):
                await following
        else:
            await asyncio.sleep(_POLL_SECONDS)  # a rate takes two readings
            watch.see(await client.status(), time.monotonic())
            console.print(watch.view())


async def _follow(client: AsyncClient, watch: Dashboard, console: Console) -> None:
    title = Text.assemble(("shardctl top", "bold"), ("  q leaves", "dim"))
    with Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            live.update(Group(title, "", watch.view()), refresh=True)
            await asyncio.sleep(_POLL_SECONDS)
            try:
                watch.see(await client.status(), time.monotonic())
            except ShardctlError as error:
                watch.miss(error)


@contextlib.contextmanager
def _on_q(leave: Callable[[], object]) -> Iterator[None]:
    """Read keys as they are pressed, unechoed. Where that cannot be done, there is still Ctrl-C."""
    if sys.platform == "win32" or not sys.stdin.isatty():
        yield
        return
    import termios
    import tty

    def read() -> None:
        keys = os.read(keyboard, 64)
        if not keys or b"q" in keys.lower():
            leave()

    keyboard, loop = sys.stdin.fileno(), asyncio.get_running_loop()
    settings = termios.tcgetattr(keyboard)
    tty.setcbreak(keyboard)
    loop.add_reader(keyboard, read)
    try:
        yield
    finally:
        loop.remove_reader(keyboard)
        termios.tcsetattr(keyboard, termios.TCSAFLUSH, settings)
