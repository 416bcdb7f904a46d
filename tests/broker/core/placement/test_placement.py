"""Replicas and changing speeds, in simulated time. Every token is checked."""

from itertools import pairwise

import pytest

from tests.exhaustive import exhaustive
from tests.simulator.directed import complete, generate, longest_pause, placement, planned, prompt, reach, ready


def steps(cluster):
    return {name: len(worker.steps) for name, worker in cluster.workers.items()}


def served_by(cluster, *arguments, **options):
    before = steps(cluster)
    generation = generate(cluster.clients[0], *arguments, **options)
    complete(cluster, generation)
    return {name for name, count in steps(cluster).items() if count > before[name] + 1}, generation


def test_a_lone_stream_goes_to_the_fastest_replica_and_a_crowd_to_all():
    cluster = planned(1)
    cluster.start_worker("slow", slowness=2)
    client = cluster.start_client()
    cluster.run_for(3)
    assert placement(cluster) == [("w0", 0), ("slow", 1)]
    assert served_by(cluster, 20)[0] == {"w0"}
    crowd = [generate(client, 50, prompt(4, n)) for n in range(100)]
    reach(cluster, 1, *crowd[:64])
    fast, slow = (len(pipeline.requests) for pipeline in cluster.pipelines)
    assert fast > slow > 10
    complete(cluster, *crowd)


def test_a_second_replica_nearly_doubles_the_throughput():
    def seconds(workers):
        cluster = planned(workers, optimize="throughput")
        client, start = cluster.start_client(), cluster.clock.now
        complete(cluster, *(generate(client, 20, prompt(4, n)) for n in range(128)))
        return cluster.clock.now - start

    assert seconds(1) > 1.8 * seconds(2)


def test_a_conversation_returns_to_the_replica_that_has_it_cached():
    cluster = planned(3)
    client = cluster.start_client()
    complete(cluster, *(generate(client, 5, prompt(300, n)) for n in range(3)))
    homes = []
    for n in range(3):
        workers, generation = served_by(cluster, 5, (*prompt(300, n), 1, 2))
        assert generation.reply().usage.cached_tokens == 300
        homes += workers
    assert sorted(homes) == ["w0", "w1", "w2"]


def test_the_streams_of_a_lost_replica_go_on_at_once_on_another():
    cluster = planned(2, load_seconds=2)
    stream = generate(cluster.start_client(), 40)
    reach(cluster, 10, stream)
    (busy,) = (pipeline for pipeline in cluster.pipelines if pipeline.requests)
    cluster.workers[busy.ranks[0].worker.name].kill()
    complete(cluster, stream)
    assert (cluster.status().totals.failovers, longest_pause(stream) < 0.2) == (1, True)


def test_losing_a_pipeline_that_is_still_loading_is_no_further_failover():
    cluster = ready(3, stages=1, replicas=1, load_seconds=2)
    stream = generate(cluster.start_client(), 40)
    reach(cluster, 10, stream)
    for _ in range(2):
        ((name, _),) = placement(cluster)
        cluster.workers[name].kill()
        cluster.run_for(0.5)
    complete(cluster, stream)
    assert cluster.status().totals.failovers == 1


def test_a_worker_that_would_slow_the_model_is_left_idle():
    cluster = planned(2, needed=2)
    before = placement(cluster)
    slow = cluster.start_worker("slow", slowness=5)
    cluster.run_for(100)
    assert (placement(cluster), slow.loaded) == (before, [])


def test_a_much_faster_worker_takes_over_but_not_in_the_middle_of_an_answer():
    cluster = ready(1, stages=None, load_seconds=1)
    stream = generate(cluster.start_client(), 200)
    reach(cluster, 5, stream)
    cluster.start_worker("fast", slowness=0.25)
    complete(cluster, stream)
    assert longest_pause(stream) < 0.1
    cluster.run_for(3)
    assert placement(cluster) == [("fast", 0)]


def test_speeds_follow_real_steps_and_so_does_the_plan():
    cluster = ready(2, stages=None)
    client, (first,) = cluster.start_client(), cluster.stages
    first.slowness = 6  # something else has started on that machine
    stream = generate(client, 100)
    complete(cluster, stream)
    measured = 20 / (stream.times[-1] - stream.times[-21])
    assert cluster.status().models[0].predicted_tokens_per_second == pytest.approx(measured, rel=0.1)
    cluster.run_for(40)
    assert first not in cluster.stages


def test_speeds_that_wobble_move_no_weights():
    cluster = ready(2, stages=None)
    client = cluster.start_client()
    for _ in range(20):
        for worker in cluster.workers.values():
            worker.slowness = cluster.random.uniform(0.9, 1.15)
        complete(cluster, generate(client, 30))
        cluster.run_for(31)
    assert sum(len(worker.loaded) for worker in cluster.workers.values()) == 1


@exhaustive
def test_a_cluster_where_whoever_works_slows_down_moves_ever_more_rarely():
    cluster = ready(8, stages=None)
    client, moves = cluster.start_client(), []
    for _ in range(40):
        (worker,) = cluster.stages
        worker.slowness = 6
        complete(cluster, generate(client, 40))
        cluster.run_for(15)
        moves += [cluster.clock.now] * (cluster.stages != [worker])
    gaps = [later - earlier for earlier, later in pairwise(moves)]
    assert 2 <= len(gaps) <= 3
    assert all(gap > 55 * 2**number for number, gap in enumerate(gaps))


def test_a_drain_waits_for_the_replica_that_is_loading_and_overfills_no_worker():
    cluster = planned(2, needed=2)
    stream = generate(cluster.start_client(), 900)
    reach(cluster, 5, stream)
    for name in ("a", "b", "spare"):
        cluster.start_worker(name).load_seconds = 10
    cluster.run_for(2)
    cluster.clients[0].drain("w0")
    complete(cluster, stream)
    assert (cluster.status().totals.failovers, longest_pause(stream) < 1) == (0, True)


def test_a_worker_that_cannot_load_disturbs_a_working_pipeline_ever_more_rarely():
    cluster = ready(1, stages=2)
    cluster.start_worker("full disk").before_load = lambda: 1 / 0
    cluster.run_for(1000)
    assert 3 <= len(cluster.workers["w0"].loaded) <= 11


@exhaustive
def test_a_thousand_workers_are_placed_while_a_stream_runs():
    cluster = planned(2, needed=2, is_watched=False)
    stream = generate(cluster.start_client(), 150)
    reach(cluster, 5, stream)
    for _ in range(998):
        cluster.start_worker(slowness=cluster.random.uniform(1, 3))
    cluster.run_until(lambda: len(cluster.pipelines) == 500 and cluster.pipelines[-1].is_ready)
    assert not stream.is_over
    complete(cluster, stream)
    assert longest_pause(stream) < 0.05
