"""Faults other than a lost process, on real processes and the tiny model."""

import random
import time

import psutil
import pytest

from shardctl import BrokerError, CapacityError, Client, WorkerError
from shardctl.shared.net.heartbeat import SILENCE_SECONDS
from tests.cluster.proxy import Proxy
from tests.cluster.streams import STREAMS, answer, is_empty, stages, totals, wait_for_stages
from tests.exhaustive import exhaustive, matrix
from tests.models import TINY
from tests.processes import READY_SECONDS, wait_until


@pytest.fixture(scope="module")
def undisturbed(tiny_cluster):
    with Client(tiny_cluster.address) as client:
        return answer(client)


def names(client):
    return [worker["name"] for worker in client.status()["workers"]]


def watch_past_the_silence_limit(condition):
    end = time.monotonic() + SILENCE_SECONDS + 1

    def has_held_long_enough():
        assert condition()
        return time.monotonic() > end

    wait_until(has_held_long_enough)


@matrix("kind", ["raise", "hang"])
def test_an_engine_that_fails_while_heartbeats_go_on_is_routed_around(rig, undisturbed, kind):
    rig.start("ab", "--step-timeout", 1)
    assert rig.answer_despite(lambda: rig.set_fault("b", kind)) == undisturbed
    assert (stages(rig.client), names(rig.client)) == (["a"], ["a", "b"])


@exhaustive
def test_a_worker_killed_in_prefill(rig, client):
    rig.start("abc", "--step-timeout", 100)
    prompt, options = list(range(200)), {"seed": 1, "max_tokens": 8, "ignore_eos": True}
    middle = stages(rig.client)[1]
    rig.set_fault(middle, "hang")
    id = rig.client.submit(prompt, **options)
    rig.wait_until_stuck(middle)
    assert rig.client.result(id).tokens == []
    rig.workers[middle].kill()
    wait_until(lambda: rig.client.result(id).finished)
    assert rig.client.result(id).logprobs == client.generate(prompt, **options).logprobs


@exhaustive
def test_with_no_other_worker_the_engines_error_is_reported_and_the_next_request_works(rig, undisturbed):
    rig.start("a")
    rig.set_fault("a", "raise")
    with pytest.raises(WorkerError, match=r"'a' failed.*fell off the bus"):
        rig.client.generate("Hello")
    rig.set_fault("a", "")
    assert answer(rig.client) == undisturbed


@exhaustive
def test_a_link_that_resets_in_the_middle_of_a_tensor(rig, undisturbed):
    rig.broker = rig.processes.broker("--model", TINY, "--min-workers", 2, "--stages", 2)
    with Proxy(rig.processes.port) as proxy:
        rig.add("a", "--broker", proxy.address)
        rig.add("b")
        wait_for_stages(rig.client, 2)
        proxy.cut_inside = 4000  # only a prefill chunk's hidden states are so large
        assert answer(rig.client) == undisturbed
        assert (proxy.cuts, totals(rig.client)["failovers"]) == (1, 1)
        wait_for_stages(rig.client, 2)


@exhaustive
def test_a_clients_link_that_resets_is_resumed(rig, undisturbed):
    rig.start("a")
    with Proxy(rig.processes.port) as proxy, Client(proxy.address) as client:
        assert rig.answer_despite(proxy.reset_all, client) == undisturbed
    assert totals(rig.client)["requests"] > STREAMS, "they should have been submitted again"


@exhaustive
def test_a_worker_that_joins_in_the_middle_changes_nothing_and_is_used_afterwards(rig, undisturbed):
    rig.start("a", "--stages", 2, "--step-timeout", 100)

    def join():
        rig.set_fault("a", "hang")
        rig.add("b")
        wait_until(lambda: [worker["state"] for worker in rig.client.status()["workers"]] == ["ready"] * 2)
        assert (stages(rig.client), rig.client.status()["requests"]["running"]) == (["a"], 4)
        rig.set_fault("a", "")

    assert rig.answer_despite(join) == undisturbed
    wait_for_stages(rig.client, 2)
    assert answer(rig.client) == undisturbed


@exhaustive
def test_a_worker_that_restarts_before_it_is_missed_is_listed_once(rig, undisturbed):
    rig.start("a")
    earlier = rig.workers["a"]
    rig.add("a", "--memory", "3GB")
    assert earlier.wait(60) == 1
    assert "Another worker joined under the name 'a'" in earlier.log.read_text()
    assert [(w["name"], w["memory_bytes"]) for w in rig.client.status()["workers"]] == [("a", 3_000_000_000)]
    assert answer(rig.client) == undisturbed


@exhaustive
def test_a_load_or_a_step_that_outlasts_the_heartbeat_timeout_loses_nobody(rig, undisturbed):
    rig.set_fault("a", "slow load")
    rig.processes.broker("--model", TINY, "--step-timeout", 100)
    rig.add("a")
    rig.wait_until_stuck("a")
    watch_past_the_silence_limit(lambda: stages(rig.client) == ["a"])
    rig.set_fault("a", "")

    def stall():
        rig.set_fault("a", "hang")
        rig.wait_until_stuck("a")
        watch_past_the_silence_limit(lambda: stages(rig.client) == ["a"])
        rig.set_fault("a", "")

    assert rig.answer_despite(stall) == undisturbed
    assert totals(rig.client)["failovers"] == 0


@exhaustive
def test_without_capacity_requests_wait_and_then_fail_with_the_shortfall(rig, undisturbed):
    rig.broker = rig.processes.broker("--model", TINY, "--min-workers", 2, "--stages", 2, "--capacity-wait", 1)
    for name in "ab":
        rig.add(name, "--memory", "2.2MB")
    wait_for_stages(rig.client, 2)
    with pytest.raises(CapacityError, match=r"Worker 'b' .* needs [\d.]+ MB .* its one worker has 2.20 MB"):
        rig.answer_despite(rig.workers["b"].kill)
    rig.add("c", "--memory", "2.2MB")
    wait_until(lambda: len(stages(rig.client)) == 2)
    assert answer(rig.client) == undisturbed


@exhaustive
def test_a_replacement_that_comes_in_time_carries_on(rig, undisturbed):
    rig.start("a", "--capacity-wait", READY_SECONDS)
    assert rig.answer_despite(lambda: (rig.workers["a"].kill(), rig.add("b"))) == undisturbed


@exhaustive
def test_start_order_does_not_matter(rig, undisturbed):
    rig.add("a")
    wait_until(lambda: "looking for the broker" in rig.workers["a"].log.read_text())
    with Client(rig.processes.address, connect_timeout=READY_SECONDS) as client:
        early = client.submit("Hello", max_tokens=3, ignore_eos=True, request_id="early-bird")
        broker = rig.processes.broker("--model", TINY)
        wait_until(lambda: client.result(early).finished, READY_SECONDS)
        assert len(client.result(early).tokens) == 3
    assert "early-bird" in broker.log.read_text()


@exhaustive
def test_a_broker_that_stays_away_is_reported(rig):
    rig.start("a")
    with Client(rig.processes.address, reconnect_timeout=0.5) as client, pytest.raises(BrokerError, match="was lost"):
        rig.answer_despite(rig.broker.kill, client)


@exhaustive
def test_the_only_worker_is_drained_after_its_answers_end(rig, undisturbed):
    rig.start("a")
    assert rig.answer_despite(lambda: rig.client.drain("a")) == undisturbed
    assert rig.workers["a"].wait(30) == 0
    refused = rig.processes.run("drain", "a", "--broker", rig.processes.address)
    assert (refused.returncode, "no worker 'a'" in refused.stderr) == (2, True)


@exhaustive
def test_a_client_that_leaves_while_queued_in_prefill_and_in_decode_is_freed_everywhere(rig):
    rig.start("ab", "--kv-tokens", 256, "--step-timeout", 100)
    last = stages(rig.client)[1]
    with Client(rig.processes.address) as leaver:
        (rig.processes.folder / "linger").touch()
        decoding = leaver.submit([1] * 64, max_tokens=100, ignore_eos=True)
        wait_until(lambda: leaver.result(decoding).tokens and all(w["sequences"] for w in leaver.status()["workers"]))
        rig.set_fault(last, "hang")
        rig.wait_until_stuck(last)
        prefilling, _queued = leaver.submit([2] * 130), leaver.submit([3] * 130)
        wait_until(lambda: rig.client.status()["requests"] == {"running": 2, "queued": 1})
        assert leaver.result(prefilling).tokens == []
    wait_until(lambda: rig.client.status()["requests"] == {"running": 0, "queued": 0})
    made = totals(rig.client)["generated_tokens"]
    rig.set_fault(last, "")
    wait_until(lambda: is_empty(rig.client))
    assert totals(rig.client)["generated_tokens"] == made


@exhaustive
def test_hundreds_of_requests_a_third_cancelled_leave_nothing_behind(processes):
    members = [
        processes.broker("--model", TINY, "--min-workers", 2, "--stages", 2),
        processes.worker("a"),
        processes.worker("b"),
    ]
    choices = random.Random(0)

    def five_hundred(client):
        options = {"ignore_eos": True, "prefix_cache": False}
        ids = [
            client.submit([7] * choices.randint(1, 150), max_tokens=choices.randint(1, 30), **options)
            for _ in range(500)
        ]
        for index in range(0, 500, 3):
            wait_until(lambda index=index: index < 12 or client.result(ids[index - 11]).tokens)
            client.cancel(ids[index])
        wait_until(lambda: all(client.result(id).finished for id in ids) and is_empty(client))
        assert {client.result(id).finish_reason for id in ids} == {"length", "cancelled"}
        return [psutil.Process(member.pid).memory_info().rss for member in members]

    with Client(processes.address) as client:
        wait_for_stages(client, 2)
        warm, _, later = (five_hundred(client) for _ in range(3))
    assert all(after - before < 3_000_000 for before, after in zip(warm, later, strict=True)), (warm, later)
