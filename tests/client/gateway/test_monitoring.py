"""A gateway while its cluster is starting, busy or broken, and what it tells an operator."""

import json

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from shardctl import Client
from tests.client.gateway.waiting import connect
from tests.cluster.conftest import Rig
from tests.cluster.in_process import broker_thread
from tests.cluster.streams import is_empty, totals
from tests.exhaustive import exhaustive
from tests.models import TINY
from tests.processes import READY_SECONDS, wait_until

LONG = {"prompt": "Hi", "max_tokens": 200, "ignore_eos": True, "seed": 1, "cache_prompt": False}


def start_gateway(processes, *options):
    return processes.start("gateway", "--broker", processes.address, "--http-port", processes.port + 2, *options)


def text_of(lines):
    return "".join(json.loads(line[6:])["choices"][0]["text"] for line in lines if line.startswith("data: {"))


@pytest.fixture
def slow(processes):
    """Two workers that linger at every step from the tenth token on, while there is a file `linger`."""
    with Client(processes.address) as client:
        rig = Rig(processes, client)
        rig.start("ab")
        (processes.folder / "linger").touch()
        yield rig


@exhaustive
def test_from_no_broker_to_ready_to_a_full_queue(processes):
    start_gateway(processes)
    with connect(processes.url) as http:
        assert (http.get("/ready").status_code, "broker" in http.get("/status").json()["error"]["message"]) == (
            503,
            True,
        )
        with broker_thread(processes.port, TINY, max_requests=3), Client(processes.address) as client:
            wait_until(lambda: "waiting for workers" in http.get("/ready").text)
            waiting = http.post("/v1/completions", json=LONG | {"stream": True})
            assert (waiting.status_code, waiting.headers["retry-after"], "workers" in waiting.text) == (503, "5", True)
            processes.worker("a")
            wait_until(lambda: http.get("/ready").is_success, READY_SECONDS)
            full = http.post("/v1/completions", json=LONG | {"n": 50, "stream": True})
            assert (full.status_code, full.json()["error"]["type"]) == (429, "rate_limit_error")
            wait_until(lambda: is_empty(client))
            assert http.post("/v1/completions", json=LONG | {"n": 3}).is_success


def test_a_client_that_leaves_stops_its_request(processes, slow):
    start_gateway(processes)
    with connect(processes.url) as http:
        with http.stream("POST", "/v1/completions", json=LONG | {"stream": True}) as reply:
            next(reply.iter_lines())
        wait_until(lambda: is_empty(slow.client))
        with pytest.raises(httpx.ReadTimeout):
            http.post("/v1/completions", json=LONG, timeout=2)
        wait_until(lambda: is_empty(slow.client))
    assert (totals(slow.client)["requests"], totals(slow.client)["generated_tokens"] < 200) == (2, True)


@exhaustive
def test_the_response_timeout(processes, slow):
    start_gateway(processes, "--response-timeout", 1)
    with connect(processes.url) as http:
        late = http.post("/v1/completions", json=LONG)
        assert (late.status_code, "timeout of 1 s" in late.text) == (504, True)
        last = http.post("/v1/completions", json=LONG | {"stream": True}).text.split("\n\n")[-2]
        assert "timeout of 1 s" in json.loads(last.removeprefix("data: "))["error"]["message"]
    wait_until(lambda: is_empty(slow.client))


@exhaustive
def test_a_stream_outlives_a_worker_and_the_broker(processes, slow):
    start_gateway(processes)
    with connect(processes.url) as http, http.stream("POST", "/v1/completions", json=LONG | {"stream": True}) as reply:
        lines = reply.iter_lines()
        seen = [next(lines)]
        slow.workers["a"].kill()
        wait_until(lambda: totals(slow.client)["failovers"] == slow.client.status()["requests"]["running"] == 1)
        slow.broker.kill()
        slow.broker.wait()
        (processes.folder / "linger").unlink()
        processes.broker()
        seen += lines
    assert text_of(seen) == slow.client.generate("Hi", max_tokens=200, ignore_eos=True, seed=1).text


@exhaustive
def test_a_brokers_own_gateway_is_started_again_and_ends_with_it(processes):
    broker = processes.broker("--http")
    with connect(processes.url):
        (first,) = psutil.Process(broker.pid).children()
    first.kill()
    (second,) = wait_until(lambda: [child for child in psutil.Process(broker.pid).children() if child != first])
    with connect(processes.url) as http:
        assert http.get("/status").json()["models"] == []
    broker.kill()
    wait_until(lambda: not second.is_running() or second.status() == psutil.STATUS_ZOMBIE)


def test_metrics_count_every_client(tiny, client):
    def read():
        samples = [s for family in text_string_to_metric_families(tiny.get("/metrics").text) for s in family.samples]
        return {(sample.name.removeprefix("shardctl_"), *sample.labels.values()): sample.value for sample in samples}

    wait_until(lambda: read()[("generated_tokens_total",)] == totals(client)["generated_tokens"])
    before = read()
    client.generate("Hello", max_tokens=7, ignore_eos=True)
    after = wait_until(
        lambda: (now := read())[("generated_tokens_total",)] == totals(client)["generated_tokens"] and now
    )
    grown = {name: after[name] - before[name] for name in after}
    expected = {"requests_total": 1, "prompt_tokens_total": 5, "generated_tokens_total": 7, "failovers_total": 0}
    expected |= {"first_token_seconds_count": 1, "inter_token_seconds_count": 6, "requests_queued": 0}
    assert {name: grown[(name,)] for name in expected} == expected
    assert grown["inter_token_seconds_bucket", "+Inf"] == 6
    assert grown["stage_busy_seconds_total", "worker-1"] > 0
    assert after["kv_tokens", TINY, "cached"] > 0
    assert sum(after["kv_tokens", TINY, use] for use in ("running", "cached", "free")) == 4096
