"""Workers and brokers that come and go, in simulated time. Every token is checked against a direct computation."""

import math

import pytest
from msgspec.structs import replace

from shardctl.shared.errors import BrokerError, CapacityError, WorkerError
from shardctl.shared.models.support import Limits
from shardctl.shared.protocol.codec import encode
from tests.simulator.directed import complete, generate, longest_pause, prompt, reach, ready, seconds_taken, start
from tests.simulator.model import POISON
from tests.simulator.verdict import check_nothing_is_left


def streaming(cluster, count=3, **options):
    """Requests that have come to their tenth token."""
    client = cluster.start_client()
    streams = [generate(client, 40, prompt(8, n), **options) for n in range(count)]
    reach(cluster, 10, *streams)
    return streams


def worker_names(cluster):
    return [worker.name for worker in cluster.status().workers]


def hang(worker):
    worker.extra_step_seconds = lambda: math.inf


def break_down():
    raise OSError("it broke down")


@pytest.mark.parametrize("stage", [0, 1, 2])
@pytest.mark.parametrize(
    ("harm", "pause"), [(lambda w: w.kill(), 1), (lambda w: w.freeze(), 6), (hang, 12)], ids=["kill", "freeze", "hang"]
)
def test_streams_outlive_a_worker(stage, harm, pause):
    cluster = ready(3)
    streams = streaming(cluster)
    harm(cluster.stages[stage])
    complete(cluster, *streams)
    assert max(map(longest_pause, streams)) < pause
    assert len(cluster.stages) == 2
    check_nothing_is_left(cluster)


def test_a_hang_is_noticed_even_if_the_pipeline_is_replaced_first():
    cluster = ready(3)
    streams = streaming(cluster)
    first, _, last = cluster.stages
    hang(last)
    cluster.run_until(lambda: last.is_stuck)
    first.kill()
    complete(cluster, *streams, within=15)


def test_a_slow_step_of_a_replaced_pipeline_is_not_taken_for_a_hang():
    cluster = ready(3, step_timeout=5.0)
    first, _, last = cluster.stages
    seconds = iter([4, 20])  # the first shows the pace
    first.extra_step_seconds = lambda: next(seconds, 0)
    request = generate(cluster.start_client(), 5)
    reach(cluster, 1, request)
    cluster.run_for(1)
    last.kill()
    complete(cluster, request)
    assert longest_pause(request) > 20 and cluster.status().totals.failovers == 1


def test_a_reset_of_a_data_link_moves_no_weights():
    cluster = ready(3)
    streams = streaming(cluster)
    stages = cluster.stages
    stages[1].data.reset()
    complete(cluster, *streams)
    assert cluster.stages == stages and [len(worker.loaded) for worker in stages] == [1, 1, 1]
    assert cluster.status().totals.failovers == 1


def test_a_worker_that_joins_changes_nothing_until_the_model_is_idle():
    cluster = ready(1, stages=2)
    streams = streaming(cluster)
    cluster.start_worker()
    complete(cluster, *streams)
    assert worker_names(cluster) == ["w0", "w1"] and max(map(longest_pause, streams)) < 0.1
    cluster.run_until(lambda: len(cluster.stages) == 2, within=1)


def test_a_worker_that_restarts_within_a_heartbeat_is_listed_once():
    cluster = ready(2, needed=2)
    streams = streaming(cluster)
    cluster.workers["w0"].freeze()
    cluster.start_worker("w0")
    complete(cluster, *streams, within=3)
    assert worker_names(cluster) == ["w0", "w1"]


def test_a_late_heartbeat_of_a_dead_worker_does_not_oust_its_successor():
    cluster = ready(1)
    old = cluster.workers["w0"]
    old.freeze()
    cluster.run_until(lambda: not worker_names(cluster))
    successor = cluster.start_worker("w0")
    streams = streaming(cluster)
    old.control.send(old.heartbeat())
    complete(cluster, *streams, within=3)
    assert successor.is_alive


def test_nor_does_one_that_is_read_after_its_connection_has_closed():
    cluster = ready(1)
    old, core = cluster.workers["w0"], cluster.broker.core
    old.kill()
    cluster.run_until(lambda: not worker_names(cluster))
    successor = cluster.start_worker("w0")
    streams = streaming(cluster)
    core.receive(old.control.peer, "cluster", encode(old.heartbeat()), [])
    complete(cluster, *streams, within=3)
    assert (successor.is_alive, cluster.status().totals.failovers) == (True, 1)


def test_requests_wait_for_capacity():
    cluster = ready(2, needed=2)
    streams = streaming(cluster)
    cluster.stages[0].kill()
    cluster.run_for(25)
    assert cluster.status().models[0].state == "waiting"
    cluster.start_worker()
    complete(cluster, *streams, within=3)


def test_requests_fail_with_the_shortfall_once_they_have_waited():
    cluster = ready(2, needed=2)
    [early] = streaming(cluster, 1)
    cluster.workers["w0"].kill()
    lost = cluster.clock.now
    cluster.run_for(10)
    late = generate(cluster.start_client(), 5)
    cluster.finish(early, late)
    assert 30 < early.ended_at - lost < 31 and 30 < seconds_taken(late) < 31
    assert isinstance(early.error, CapacityError)
    assert "'w0'" in str(early.error) and "needs" in str(early.error) and "Add a worker" in str(early.error)
    cluster.start_worker()
    complete(cluster, generate(cluster.start_client(), 5))


def test_a_model_that_no_engine_declares_names_what_is_missing():
    cluster = start(1)
    worker = cluster.workers["w0"]
    support = replace(worker.capabilities.support, blocks=frozenset({"mlp"}))
    worker.capabilities = replace(worker.capabilities, support=support)
    request = generate(cluster.start_client(), 5)
    cluster.finish(request)
    assert isinstance(request.error, CapacityError)
    assert "the workers that are there lack attention." in str(request.error)


def test_a_model_that_no_worker_can_load_fails_at_once():
    cluster = start(1)
    cluster.workers["w0"].before_load = break_down
    request = generate(cluster.start_client(), 5)
    cluster.finish(request, within=2)
    assert "it broke down" in str(request.error)


def test_a_failed_load_does_not_cut_short_the_wait_for_a_lost_worker():
    cluster = ready(2, stages=1)
    streams = streaming(cluster)
    [holder] = cluster.stages
    for worker in cluster.workers.values():
        worker.before_load = break_down
    holder.kill()
    cluster.run_for(5)
    cluster.start_worker(holder.name)
    complete(cluster, *streams)


@pytest.mark.parametrize("how", ["raises", "crashes"])
def test_a_load_that_keeps_failing_does_not_keep_requests_waiting_for_ever(how):
    cluster = ready(2, needed=2)
    [stream] = streaming(cluster, 1)

    def restart():
        cluster.workers["w0"].kill()
        cluster.clock.after(5, start_doomed)

    def start_doomed():
        cluster.start_worker("w0").before_load = break_down if how == "raises" else restart

    restart()
    cluster.finish(stream, within=40)
    assert stream.error


@pytest.mark.parametrize("workers", [1, 3])
def test_a_poison_request_is_failed_after_two_workers_and_its_batch_mates_are_not(workers):
    cluster = ready(workers)
    mates = streaming(cluster, 6)
    poison = generate(cluster.start_client(), 5, (1, POISON, 2))
    cluster.finish(poison)
    assert isinstance(poison.error, WorkerError) and "poisoned" in str(poison.error)
    complete(cluster, *mates)
    assert cluster.status().totals.failovers == 2
    assert any(mate.id in cluster.broker.watch.interruptions for mate in mates), "no mate shared its step"


def test_a_request_outlives_any_number_of_losses_while_it_makes_progress():
    cluster = ready(2)
    [stream] = streaming(cluster, 1)
    for tokens in (15, 20, 25, 30):
        cluster.stages[0].data.reset()
        reach(cluster, tokens, stream)
    complete(cluster, stream)


def test_a_long_prompt_outlives_any_number_of_losses_while_it_makes_progress():
    cluster = ready(2, chunk_tokens=32)
    long = generate(cluster.start_client(), 1, prompt(1000))
    for seconds in (0.1, 0.4, 0.7):
        cluster.run_for(seconds)
        cluster.stages[0].data.reset()
    complete(cluster, long)
    assert len(cluster.broker.watch.interruptions[long.id]) == 3


def test_the_steps_behind_a_failed_one_never_reach_the_engine():
    cluster = ready(1, latency=0.005, step_seconds=0.0, token_seconds=1e-6, limits=(Limits(step_tokens=80),))
    poison = generate(cluster.start_client(), 1, (POISON, *prompt(200)))
    cluster.finish(poison)  # or else the engine raises MisuseError
    assert isinstance(poison.error, WorkerError)


def test_a_load_may_outlast_every_timeout():
    cluster = start(2, load_seconds=120)
    client = cluster.start_client()
    request = generate(client, 5)
    cluster.run_for(100)
    status = client.status()
    cluster.finish(status, within=0.1)
    assert status.result().models[0].state == "loading"
    complete(cluster, request)
    assert cluster.status().totals.failovers == 0


@pytest.mark.parametrize("by", ["command", "signal"])
def test_a_drained_worker_hands_over_to_a_successor(by):
    cluster = ready(3, stages=2, needed=2)
    streams = streaming(cluster)
    leaver = cluster.stages[0]
    if by == "command":
        cluster.start_client().drain(leaver.name)
    else:
        leaver.terminate()
    cluster.run_until(lambda: leaver.dismissal, within=0.1)
    complete(cluster, *streams)
    assert leaver.dismissal.failure is None and cluster.status().totals.failovers == 0
    assert max(map(longest_pause, streams)) < 1


@pytest.mark.parametrize(
    ("kv_tokens", "options"), [(400, {}), (400, {"kv_cache": False}), (80, {})], ids=["plain", "no cache", "preempted"]
)
def test_a_drained_worker_without_a_successor_finishes_what_has_begun(kv_tokens, options):
    cluster = ready(1, context=50, kv_tokens=kv_tokens)
    streams = streaming(cluster, **options)
    leaver, client = cluster.stages[0], cluster.start_client()
    cluster.finish(client.drain(leaver.name))
    late = generate(client, 5)
    complete(cluster, *streams, within=10)
    cluster.run_until(lambda: leaver.dismissal, within=1)
    assert not late.tokens
    cluster.start_worker()
    complete(cluster, late)


@pytest.mark.parametrize("silently", [False, True], ids=["crash", "power cut"])
def test_a_restarted_broker_adopts_the_shards_that_workers_hold(silently):
    cluster = ready(3, min_workers=1, stages=3)
    cluster.run_until(lambda: len(cluster.stages) == 3 and cluster.pipeline.is_ready)
    streams = streaming(cluster, stop=("abc", "no such text"), frequency_penalty=1.0, echo=True)
    stages, loads = cluster.stages, [len(worker.loaded) for worker in cluster.stages]
    cluster.broker.kill(silently)
    cluster.run_for(1)
    cluster.start_broker()
    complete(cluster, *streams)
    assert cluster.stages == stages and [len(worker.loaded) for worker in stages] == loads
    check_nothing_is_left(cluster)


def test_a_client_gives_up_on_a_broker_that_stays_away():
    cluster = ready(1, reconnect_timeout=20.0)
    [stream] = streaming(cluster, 1)
    cluster.broker.kill()
    cluster.finish(stream)
    assert isinstance(stream.error, BrokerError) and 20 < stream.ended_at - stream.times[-1] < 21


def test_a_client_that_was_suspended_resumes():
    cluster = ready(1, reconnect_timeout=20.0)
    [stream] = streaming(cluster, 1)
    stream.client.freeze()
    cluster.network.partition(stream.client.name)  # so that it wakes with nothing to read
    cluster.run_for(100)
    stream.client.thaw()
    cluster.run_for(1)
    cluster.network.heal(stream.client.name)
    complete(cluster, stream)
