import contextlib
import io
import os
import re
import signal
import subprocess
import termios
from functools import partial

import pytest
from rich.console import Console

from shardctl import Client
from shardctl.cli.commands.top import Dashboard
from shardctl.shared.errors import BrokerError
from tests.cli.outcomes import assert_fails
from tests.client.gateway.web.statuses import model, shard, status, worker
from tests.cluster.streams import wait_for_stages
from tests.exhaustive import exhaustive
from tests.models import TINY
from tests.processes import SHARDCTL, wait_until

FRAME_START = "\x1b[H"
BACK_TO_THE_SHELL = "\x1b[?1049l"


class Terminal:
    """`shardctl top` on a terminal of its own."""

    def __init__(self, processes, address):
        self._outside, self._inside = os.openpty()
        os.set_blocking(self._outside, False)
        self._settings = termios.tcgetattr(self._inside)
        self._output = b""
        env = processes.env | {"TERM": "xterm", "COLUMNS": "200", "LINES": "30"}
        ends = dict.fromkeys(("stdin", "stdout", "stderr"), self._inside)
        # A test run in the background passes on that it ignores Ctrl-C.
        interruptible = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        command = [*SHARDCTL, "top", "--broker", address]
        self.process = subprocess.Popen(command, env=env, preexec_fn=interruptible, **ends)

    def output(self):
        with contextlib.suppress(BlockingIOError):
            while chunk := os.read(self._outside, 65536):
                self._output += chunk
        return self._output.decode(errors="replace")

    def wait_for(self, pattern):
        wait_until(lambda: re.search(pattern, self.output().rpartition(FRAME_START)[2]))

    def press(self, key):
        os.write(self._outside, key.encode())

    def assert_ends_cleanly(self):
        wait_until(lambda: self.output() and self.process.poll() is not None)
        assert self.process.returncode == 0
        assert BACK_TO_THE_SHELL in self.output()
        assert "Traceback" not in self.output()
        assert termios.tcgetattr(self._inside) == self._settings

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._outside)
        os.close(self._inside)


@pytest.fixture
def watch_on_terminal(processes):
    with contextlib.ExitStack() as stack:
        yield lambda address: stack.enter_context(contextlib.closing(Terminal(processes, address)))


def drawn(dashboard):
    console = Console(file=io.StringIO(), width=120)
    console.print(dashboard.view())
    return re.sub(" +", " ", console.file.getvalue())


def test_without_a_terminal_it_prints_one_frame(ask):
    result = ask("top")
    assert (result.returncode, result.stderr) == (0, "")
    assert re.findall(r"layers \d-\d", result.stdout) == ["layers 0-1", "layers 2-3"]
    assert result.stdout.count("tokens/s") == 1
    assert "\x1b" not in result.stdout


def test_a_wrong_address_is_an_error(processes):
    assert_fails(processes.run("top", "--broker", "127.0.0.1:port"), 2, "127.0.0.1:port")


def test_ctrl_c_leaves(watch_on_terminal, tiny_cluster):
    terminal = watch_on_terminal(tiny_cluster.address)
    terminal.wait_for("layers 2-3")
    terminal.process.send_signal(signal.SIGINT)
    terminal.assert_ends_cleanly()


@exhaustive
def test_it_outlives_the_broker_and_q_leaves(processes, watch_on_terminal):
    broker = processes.broker("--model", TINY)
    processes.worker("a")
    with Client(processes.address) as client:
        wait_for_stages(client, 1)
    terminal = watch_on_terminal(processes.address)
    terminal.wait_for("layers 0-3")
    broker.kill()
    terminal.wait_for("The broker does not answer")
    processes.broker("--model", TINY)
    terminal.wait_for("(?s)layers 0-3.*The broker answers again")
    terminal.press("q")
    terminal.assert_ends_cleanly()


def test_utilization_is_measured_between_readings():
    def reading(a, b):
        return status(
            [worker("a", **a), worker("b", **b), worker("spare")], [model(shard("a", 0, 2), shard("b", 2, 4))]
        )

    dashboard = Dashboard(reading({"steps": 100, "busy_seconds": 50}, {"steps": 100, "busy_seconds": 50}), now=10)
    dashboard.update(reading({"steps": 150, "busy_seconds": 51.2}, {"steps": 3, "busy_seconds": 0.1}), now=12)
    rows = {line.split()[0]: line.split() for line in drawn(dashboard).splitlines() if "%" in line}
    assert rows["a"][-2:] == ["60%", "24.0"]
    assert rows["b"][-2:] == ["0%", "-"]  # it has joined again
    assert rows["spare"][1] == "idle"


def test_a_failover_is_told_newest_first():
    dashboard = Dashboard(status([worker("a"), worker("b")], [model(shard("a", 0, 2), shard("b", 2, 4))]), now=0)
    for now in (1, 2):
        dashboard.update(status([worker("a")], [model(shard("a", 0, 4))], failovers=1), now)
    assert re.findall(r"\d\d:\d\d:\d\d (.*)", drawn(dashboard)) == [
        "acme/small is ready on a.",
        "Failover: the layers are being placed again.",
        "b left.",
    ]


def test_replicas_and_ranks_are_named():
    shards = shard("c", 0, 4, replica=1), shard("b", 0, 4, rank=1), shard("a", 0, 4)
    dashboard = Dashboard(status(map(worker, "abc"), [model(*shards)]), now=0)
    assert re.findall(r"\w replica \d rank \d", drawn(dashboard)) == [
        "a replica 0 rank 0",
        "b replica 0 rank 1",
        "c replica 1 rank 0",
    ]


def test_names_and_messages_are_neither_escape_codes_nor_markup():
    name = "\x1b]0;x\x07\x9b2J[/bold]"
    models = model(shard(name, 0, 4), id=name), model(id="other", state="failed", problem=name)
    dashboard = Dashboard(status([], []), now=0)
    dashboard.update(status([worker(name, engine=name, device=name + "0")], models), now=1)
    picture = drawn(dashboard)
    dashboard.record_outage(BrokerError(name))
    for frame in (picture, drawn(dashboard)):
        assert "]0;x2J[/bold]" in frame
        assert frame.replace("\n", "").isprintable()
