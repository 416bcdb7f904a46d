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
from shardctl.cli.terminal import plain_text
from shardctl.cli.views import Json, Utilization, top_view
from shardctl.client.asynchronous import AsyncClient
from shardctl.shared.errors import AuthenticationError, ShardctlError
from shardctl.shared.protocol.status import RequestStatus

_POLL_SECONDS = 0.5
_READINGS_KEPT = 5
_RECONNECT_SECONDS = 2.0
_EVENTS_SHOWN = 8


def top(broker: BrokerOptions) -> None:
    """Watch a running cluster: its pipelines, how busy each worker is, and what happens. q leaves."""
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(_top(broker))


class Dashboard:
    """The screen of `top`. It keeps the last few statuses, to show how busy each worker is and what has changed."""

    def __init__(self, status: Json, now: float) -> None:
        self._readings = deque([(now, status)], maxlen=_READINGS_KEPT)
        self._events: deque[Text] = deque(maxlen=_EVENTS_SHOWN)
        self.requests: list[RequestStatus] = []  # the open ones, as of the latest status
        self._outage: ShardctlError | None = None

    def update(self, status: Json, now: float) -> None:
        if self._outage:
            self._add_event("The broker answers again.", "green")
        self._outage = None
        _, before = self._readings[-1]
        for text, style in _changes(before, status):
            self._add_event(text, style)
        self._readings.append((now, status))

    def record_outage(self, error: ShardctlError) -> None:
        if not self._outage:
            self._add_event("The broker does not answer.", "red")
        self._outage = error

    def view(self) -> RenderableType:
        picture: RenderableType
        if self._outage:
            picture = plain_text(f"{self._outage} Trying again.", "red")
        else:
            _, status = self._readings[-1]
            picture = top_view(status, self._utilization(), self.requests)
        return Group(picture, "", *self._events) if self._events else picture

    def _utilization(self) -> dict[str, Utilization]:
        """Measure the workers that have made a step since the oldest reading."""
        then, before = self._readings[0]
        now, after = self._readings[-1]
        earlier = {worker["name"]: worker for worker in before["workers"]}
        measured = {}
        for worker in after["workers"]:
            old = earlier.get(worker["name"], worker)
            steps = worker["steps"] - old["steps"]
            seconds = worker["busy_seconds"] - old["busy_seconds"]
            if steps > 0 and seconds >= 0:  # a worker that has joined again counts from zero
                busy = min(seconds / (now - then), 1)
                measured[worker["name"]] = Utilization(busy=busy, step_seconds=seconds / steps)
        return measured

    def _add_event(self, text: str, style: str) -> None:
        self._events.appendleft(Text.assemble((time.strftime("%H:%M:%S  "), "dim"), plain_text(text, style)))


def _changes(before: Json, after: Json) -> Iterator[tuple[str, str]]:
    """Yield a sentence and its style for each difference between two statuses."""
    old_workers = [worker["name"] for worker in before["workers"]]
    new_workers = [worker["name"] for worker in after["workers"]]
    yield from ((f"{name} left.", "red") for name in old_workers if name not in new_workers)
    yield from ((f"{name} joined.", "green") for name in new_workers if name not in old_workers)
    if after["totals"]["failovers"] > before["totals"]["failovers"]:
        yield "Failover: the layers are being placed again.", "yellow"
    old_models = [_describe(model) for model in before["models"]]
    new_models = [_describe(model) for model in after["models"]]
    yield from ((text, "") for text in new_models if text not in old_models)


def _describe(model: Json) -> str:
    state = "has failed" if model["state"] == "failed" else f"is {model['state']}"
    workers = ", ".join(dict.fromkeys(shard["worker"] for shard in model["shards"]))
    return f"{model['id']} {state} on {workers}." if workers else f"{model['id']} {state}."


async def _top(broker: BrokerOptions) -> None:
    console = Console(highlight=False)
    async with AsyncClient(broker.address, broker.read_key(), reconnect_timeout=_RECONNECT_SECONDS) as client:
        dashboard = Dashboard(await client.status(), time.monotonic())
        if sys.stdout.isatty():
            refreshing = asyncio.create_task(_refresh_forever(client, dashboard, console))
            with _on_q(refreshing.cancel), contextlib.suppress(asyncio.CancelledError):
                await refreshing
        else:
            await asyncio.sleep(_POLL_SECONDS)  # a rate takes two readings
            await _read(client, dashboard)
            console.print(dashboard.view())


async def _read(client: AsyncClient, dashboard: Dashboard) -> None:
    status = await client.status()
    dashboard.update(status, time.monotonic())
    dashboard.requests = []
    if any(status["requests"].values()):
        with contextlib.suppress(AuthenticationError):  # a client key sees no one's requests
            dashboard.requests = await client.requests()


async def _refresh_forever(client: AsyncClient, dashboard: Dashboard, console: Console) -> None:
    title = Text.assemble(("shardctl top", "bold"), ("  q leaves", "dim"))
    with Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            live.update(Group(title, "", dashboard.view()), refresh=True)
            await asyncio.sleep(_POLL_SECONDS)
            try:
                await _read(client, dashboard)
            except ShardctlError as error:
                dashboard.record_outage(error)


@contextlib.contextmanager
def _on_q(leave: Callable[[], object]) -> Iterator[None]:
    """Call `leave` when q is pressed. Where keys cannot be read one by one, there is still Ctrl-C."""
    if sys.platform == "win32" or not sys.stdin.isatty():
        yield
        return
    import termios
    import tty

    def read() -> None:
        keys = os.read(keyboard, 64)
        if not keys or b"q" in keys.lower():
            leave()

    keyboard = sys.stdin.fileno()
    loop = asyncio.get_running_loop()
    settings = termios.tcgetattr(keyboard)
    tty.setcbreak(keyboard)
    loop.add_reader(keyboard, read)
    try:
        yield
    finally:
        loop.remove_reader(keyboard)
        termios.tcsetattr(keyboard, termios.TCSAFLUSH, settings)
