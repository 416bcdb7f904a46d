"""`run` and `up`: they answer, and however they end, no process of theirs is left."""

import contextlib
import json
import os
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from shardctl import Client
from tests.cli.checkpoints import make_endless
from tests.cli.outcomes import reply_of
from tests.exhaustive import exhaustive
from tests.hub import STALLING
from tests.models import TINY
from tests.processes import READY_SECONDS, SHARDCTL, wait_until

GREEDY = ("--temperature=0", "--max-tokens=12")
HI = [{"role": "user", "content": "Hi"}]


class Job:
    """A command in a process group of its own, as a shell starts it."""

    def __init__(self, processes, arguments, env, stdin):
        self.stdout, self.stderr = processes.folder / "stdout", processes.folder / "stderr"
        with self.stdout.open("wb") as stdout, self.stderr.open("wb") as stderr:
            self.process = subprocess.Popen(
                [*SHARDCTL, *map(str, arguments)],
                env=processes.env | env,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                process_group=0,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background pytest ignores it
            )
        self.children = {}
        self._is_up = arguments[0] == "up"
        self._workers = ["worker-1", "worker-2"] if self._is_up or "--workers=2" in arguments else ["worker-1"]

    def wait_for(self, condition):
        wait_until(lambda: condition() or self.process.poll() is not None, READY_SECONDS)
        assert self.process.poll() is None, self.stderr.read_text()
        found = psutil.Process(self.process.pid).children()
        self.children = {re.search(r"worker-\d|broker(?= )|gateway(?= )", " ".join(c.cmdline()))[0]: c for c in found}
        assert sorted(self.children) == ["broker", *(["gateway"] if self._is_up else []), *self._workers]

    def send(self, number):
        os.killpg(self.process.pid, number)

    def assert_ends(self, status):
        assert self.process.wait(60) == status
        wait_until(lambda: not any(map(_is_alive, self.children.values())))
        assert "Traceback" not in self.stderr.read_text()

    def errors(self):
        return re.findall(r"^Error: .*", self.stderr.read_text(), re.M)


def _is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.fixture
def start(processes):
    jobs = []

    def start_job(*arguments, env=None, stdin=subprocess.DEVNULL):
        jobs.append(Job(processes, arguments, env or {}, stdin))
        return jobs[-1]

    yield start_job
    for job in jobs:
        job.process.kill()
        job.process.wait()
        for child in filter(_is_alive, job.children.values()):
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()


@pytest.fixture
def answering(start, checkpoint):
    """A `run` in the middle of its answer."""
    make_endless(checkpoint)
    job = start("run", "Hi", "--model", checkpoint, "--workers=2", "--no-kv-cache", "--seed=1")
    job.wait_for(lambda: job.stdout.stat().st_size)
    return job


@pytest.fixture
def serving(start, processes):
    def serve(*options, model=TINY):
        job = start("up", "--model", model, "--port", processes.port, *options)
        job.wait_for(lambda: "Ctrl-C stops the cluster" in job.stderr.read_text())
        return job

    return serve


@exhaustive
def test_a_prompt_and_a_chat_run_side_by_side(processes, client):
    expected = client.generate(HI, temperature=0, max_tokens=12)
    options, utf8 = ("--model", TINY, *GREEDY), {"PYTHONIOENCODING": "utf-8"}
    with ThreadPoolExecutor() as pool:
        prompted = pool.submit(processes.run, "run", "Hi", "--workers=3", *options, text=False, env=utf8)
        chatted = pool.submit(processes.run, "run", "--workers=1", "--json", *options, input="Hi\n")
    assert reply_of(chatted.result())["tokens"] == expected.tokens
    result = prompted.result()
    assert (result.returncode, result.stdout.decode()) == (0, expected.text + "\n")
    notes = result.stderr.decode()
    assert sorted(re.findall(r"(worker-\d) +layers \d-\d", notes)) == ["worker-1", "worker-2", "worker-3"]
    assert "tokens/s" in notes
    assert not (processes.home / "state").exists()


@exhaustive
def test_ctrl_c_during_loading(start, hub):
    job = start("run", "Hi", "--model", STALLING, env=hub.env)
    job.wait_for(hub.has_stalled.is_set)
    job.send(signal.SIGINT)
    job.assert_ends(130)
    assert (job.stdout.read_bytes(), job.errors()) == (b"", [])


def test_ctrl_c_during_an_answer(answering):
    answering.send(signal.SIGINT)
    answering.assert_ends(130)
    assert answering.errors() == []


@exhaustive
def test_on_a_terminal_ctrl_c_stops_the_answer_and_the_chat_goes_on(start, checkpoint):
    make_endless(checkpoint)
    keyboard, terminal = (os.fdopen(end, "r+b", buffering=0) for end in os.openpty())
    with keyboard, terminal:
        job = start("run", "--model", checkpoint, "--no-kv-cache", "--seed=1", stdin=terminal)
        keyboard.write(b"Hi\n")
        job.wait_for(lambda: job.stdout.stat().st_size)
        job.send(signal.SIGINT)
        job.wait_for(lambda: "Stopped." in job.stderr.read_text())
        answered = job.stdout.stat().st_size
        keyboard.write(b"More\n/exit\n")
        job.wait_for(lambda: job.stdout.stat().st_size > answered)
        job.send(signal.SIGINT)
        job.assert_ends(0)


@exhaustive
def test_killing_run_ends_its_processes(answering):
    answering.process.kill()
    answering.assert_ends(-signal.SIGKILL)


@exhaustive
def test_run_says_so_when_its_broker_dies(answering):
    answering.children["broker"].kill()
    answering.assert_ends(1)
    (error,) = answering.errors()
    assert "broker was killed by signal 9" in error


@exhaustive
def test_run_says_so_when_its_workers_die(answering):
    for name in ("worker-1", "worker-2"):
        answering.children[name].kill()
    answering.assert_ends(1)
    (error,) = answering.errors()
    assert "worker-1 was killed by signal 9" in error


def test_up_serves_until_ctrl_c(serving, processes):
    job = serving()
    assert f"shardctl chat --broker {processes.address}" in job.stderr.read_text()
    assert (
        len(reply_of(processes.run("generate", "Hi", "--broker", processes.address, "--json", *GREEDY))["tokens"]) == 12
    )
    job.send(signal.SIGINT)
    job.assert_ends(0)
    assert job.stdout.read_bytes() == b""


@exhaustive
def test_up_with_keys_serves_until_sigterm_and_logs_no_key(serving, processes):
    job = serving("--require-key")
    keys = processes.keys()
    elsewhere = {"SHARDCTL_HOME": str(processes.folder / "elsewhere")}
    assert processes.run("status", "--broker", processes.address, env=elsewhere).returncode == 1
    admitted = processes.run("status", "--json", "--broker", processes.address, "--key", keys["client"])
    assert json.loads(admitted.stdout)["models"][0]["state"] == "ready"
    job.send(signal.SIGTERM)
    job.assert_ends(0)
    assert not any(key in job.stderr.read_text() for key in keys.values())


def stream_from(processes, max_tokens):
    request = {"prompt": "Hi", "max_tokens": max_tokens, "seed": 1, "stream": True}
    return httpx.stream("POST", f"{processes.url}/v1/completions", json=request, timeout=120, trust_env=False)


def events_of(lines):
    return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]


@exhaustive
def test_up_starts_a_killed_broker_again_with_its_models_and_an_http_stream_goes_on(serving, processes, checkpoint):
    make_endless(checkpoint)
    job = serving(model=checkpoint)
    assert processes.run("load", TINY, "--broker", processes.address).returncode == 0
    with stream_from(processes, 1500) as response:
        lines = response.iter_lines()
        seen = [next(lines)]
        job.children["broker"].kill()
        seen += lines
    with stream_from(processes, 1500) as response:
        undisturbed = list(response.iter_lines())
    texts = ["".join(event["choices"][0]["text"] for event in events_of(each)) for each in (seen, undisturbed)]
    assert texts[0] == texts[1] != ""
    job.wait_for(lambda: "killed by signal 9. Starting another." in job.stderr.read_text())
    status = reply_of(processes.run("status", "--json", "--broker", processes.address))
    assert [model["id"] for model in status["models"]] == [str(checkpoint), TINY]
    job.send(signal.SIGINT)
    job.assert_ends(0)


@exhaustive
def test_a_broker_that_is_stopped_ends_its_gateways_streams_with_an_event(processes, checkpoint):
    make_endless(checkpoint)
    broker = processes.broker("--http", "--model", checkpoint)
    processes.worker("a")
    with Client(processes.address) as client:
        client.wait_ready(READY_SECONDS)
    with stream_from(processes, 8000) as response:
        lines = response.iter_lines()
        next(lines)
        broker.terminate()
        assert events_of(lines)[-1]["error"]["message"] == "The server is stopping."
    assert broker.wait(60) == 0
