"""Models that share workers, in simulated time. Every token is checked."""

import math
from random import Random

import pytest

from shardctl.shared.errors import CapacityError, InvalidRequestError, ModelNotFoundError, WorkerError
from shardctl.shared.protocol.options import ServeOptions
from tests.exhaustive import exhaustive, matrix
from tests.simulator.directed import (
    complete,
    generate,
    longest_pause,
    placement,
    planned,
    prompt,
    reach,
    seconds_taken,
    start,
)
from tests.simulator.model import POISON, memory_to_share


def load(cluster, name, **order):
    cluster.broker.core.models.load(ServeOptions(name, **order))
    cluster.run_for(3)


def two_on_one_worker(**keywords):
    cluster = start(0, stages=None, **keywords)
    cluster.start_worker("big", 2 * memory_to_share(cluster.model, 1))
    load(cluster, "second")
    return cluster


def held(cluster):
    return {shard.spec.model.source.location for worker in cluster.workers.values() for shard in worker.shards}


def test_two_models_share_a_worker_that_has_room_for_both():
    cluster = two_on_one_worker()
    client = cluster.start_client()
    complete(cluster, generate(client, 20), generate(client, 20, model="second"))
    assert placement(cluster) == placement(cluster, "second") == [("big", 0)]


def test_the_default_is_the_default_again_when_it_is_loaded_again():
    cluster = two_on_one_worker()
    models = cluster.broker.core.models
    models.unload("toy")
    assert models.find(None).name == "second"
    load(cluster, "toy")
    assert models.find(None).name == "toy"
    assert [model.id for model in cluster.status().models] == ["toy", "second"]
    complete(cluster, generate(cluster.start_client(), 5))


def test_a_name_that_was_not_found_does_not_stay_the_default():
    cluster = planned(1)
    cluster.broker.core.models.unload("toy")
    load(cluster, "absent")
    load(cluster, "second")
    assert [(model.id, model.state) for model in cluster.status().models] == [("second", "ready"), ("absent", "failed")]
    complete(cluster, generate(cluster.start_client(), 5))


def test_a_new_model_takes_the_place_of_a_spare_replica_and_gives_it_back():
    cluster = planned(2)
    client = cluster.start_client()
    streams = [generate(client, 200, prompt(4, n)) for n in range(8)]
    reach(cluster, 5, *streams)
    assert all(pipeline.requests for pipeline in cluster.pipelines)
    load(cluster, "second")
    assert (placement(cluster), placement(cluster, "second")) == ([("w0", 0)], [("w1", 0)])
    complete(cluster, generate(client, 20, model="second"), *streams)
    cluster.broker.core.models.unload("second")
    cluster.run_for(3)
    assert placement(cluster) == [("w0", 0), ("w1", 1)]


def test_a_model_without_room_says_what_takes_it_and_harms_no_other():
    cluster = planned(1, capacity_wait=2)
    load(cluster, "second")
    client = cluster.start_client()
    refused, answered = generate(client, 5, model="second"), generate(client, 5)
    cluster.finish(refused)
    complete(cluster, answered)
    assert isinstance(refused.error, CapacityError)
    assert "shardctl unload" in str(refused.error)
    cluster.broker.core.models.unload("toy")
    cluster.run_for(3)
    complete(cluster, generate(client, 5, model="second"))


def test_unloading_fails_the_models_requests_and_frees_its_memory():
    cluster = planned(2)
    load(cluster, "second")
    stream = generate(cluster.start_client(), 500, model="second")
    reach(cluster, 5, stream)
    with pytest.raises(InvalidRequestError, match="Unload it first"):
        load(cluster, "second", stages=2)
    cluster.broker.core.models.unload("second")
    cluster.finish(stream)
    assert isinstance(stream.error, ModelNotFoundError)
    cluster.run_for(3)
    assert held(cluster) == {"toy"}


def test_memory_is_freed_even_while_another_model_waits_for_room():
    cluster = two_on_one_worker()
    load(cluster, "huge")
    cluster.broker.core.models.unload("second")
    cluster.run_for(3)
    assert held(cluster) == {"toy"}


def test_one_checkpoint_is_not_served_under_two_names():
    cluster = two_on_one_worker()
    load(cluster, "alias of toy")
    assert cluster.status().models[-1].problem.message == "alias of toy is served already, as toy."
    complete(cluster, generate(cluster.start_client(), 5), within=1)


def test_a_model_is_moved_aside_if_it_has_somewhere_else_to_go():
    cluster = planned(2, needed=2)
    load(cluster, "small", replicas=1)
    for worker in list(cluster.workers.values()):
        worker.kill()
    cluster.run_for(40)
    cluster.start_worker("w0")
    cluster.run_for(3)
    assert placement(cluster, "small") == [("w0", 0)]
    stream = generate(cluster.start_client(), 400, model="small")
    cluster.start_worker("w1")
    cluster.run_for(3)
    assert placement(cluster) == []
    cluster.start_worker("little", memory_to_share(cluster.model, 1) // 7, slowness=2)
    cluster.run_for(3)
    assert (sorted(placement(cluster)), placement(cluster, "small")) == ([("w0", 0), ("w1", 0)], [("little", 0)])
    complete(cluster, stream)


def test_a_replica_that_is_still_loading_is_given_up_before_the_one_that_serves():
    cluster = start(0, stages=None, replicas=None)
    cluster.start_worker("slow download").load_seconds = 100
    cluster.run_for(1)
    cluster.start_worker("quick")
    stream = generate(cluster.start_client(), 300)
    reach(cluster, 5, stream)
    load(cluster, "second")
    complete(cluster, stream)
    assert (placement(cluster), longest_pause(stream) < 0.1) == ([("quick", 0)], True)


@pytest.mark.parametrize("seed", range(5))
def test_a_broken_link_does_not_hand_a_models_memory_to_one_that_did_not_fit(seed):
    cluster = planned(1)
    load(cluster, "second")
    cluster.random.seed(seed)
    stream = generate(cluster.start_client(), 100)
    reach(cluster, 5, stream)
    cluster.workers["w0"].data.reset()
    complete(cluster, stream, within=5)


def test_a_request_that_brings_a_worker_down_fails_no_request_of_another_model():
    cluster = two_on_one_worker()
    innocent = generate(cluster.start_client(), 100, prompt(400))
    reach(cluster, 10, innocent)
    poison = generate(cluster.start_client(), 2, (1, POISON, 2), model="second")
    complete(cluster, innocent)
    assert isinstance(poison.error, WorkerError)


def test_waiting_behind_another_models_long_step_is_no_fault_but_a_hang_still_is():
    cluster = two_on_one_worker(token_seconds=0.08)
    client = cluster.start_client()
    stream = generate(client, 100)
    reach(cluster, 30, stream)
    complete(cluster, stream, generate(client, 2, prompt(600), model="second"))
    assert (cluster.status().totals.failovers, longest_pause(stream) > 15) == (0, True)
    cluster.workers["big"].extra_step_seconds = lambda: math.inf
    generate(client, 5), generate(client, 5, model="second")
    cluster.run_until(lambda: cluster.status().totals.failovers == 2)


def test_a_hang_is_noticed_on_a_worker_that_is_loading_another_model():
    cluster = planned(1, draft="draft", load_seconds=20)
    assert not cluster.broker.deployment.draft.find()
    cluster.workers["w0"].extra_step_seconds = lambda: math.inf
    generate(cluster.start_client(), 5)
    cluster.run_until(lambda: cluster.status().totals.failovers == 1, within=150)


@exhaustive
def test_a_model_that_never_loads_evicts_others_ever_more_rarely_and_says_why():
    cluster = planned(2)
    for worker in cluster.workers.values():
        worker.before_load = lambda worker=worker: 1 / (worker.heartbeat().shards[0].spec.model == cluster.model)
    load(cluster, "second")
    cluster.run_for(1000)
    assert 2 <= max(len(worker.loaded) for worker in cluster.workers.values()) <= 6
    assert "ZeroDivisionError" in cluster.status().models[1].problem.message


def test_min_workers_holds_up_only_the_first_placement():
    cluster = planned(3)
    cluster.start_client().drain("w2")
    cluster.run_for(3)
    load(cluster, "second")
    complete(cluster, generate(cluster.clients[0], 5, model="second"), within=1)


def test_a_request_for_a_model_that_is_being_opened_holds_up_no_other():
    cluster = planned(2)
    cluster.broker.extra_job_seconds = lambda job: 20 * job.is_transfer
    load(cluster, "second")
    client = cluster.start_client()
    waiting, other = generate(client, 5, model="second"), generate(client, 5)
    complete(cluster, waiting, other)
    assert seconds_taken(other) < 1 < seconds_taken(waiting)


def test_a_shortfall_is_reported_however_long_planning_takes():
    cluster = planned(1, capacity_wait=5)
    cluster.broker.extra_job_seconds = lambda job: 2
    load(cluster, "second")
    refused = generate(cluster.start_client(), 5, model="second")
    cluster.finish(refused, within=30)
    assert isinstance(refused.error, CapacityError)


@matrix("seed", [*range(30), 42, 129], quick=[0, 42, 129])
def test_after_any_upheaval_every_model_is_served_again_and_stays_put(seed):
    """Workers check that they are never given more than their memory."""
    random, names = Random(seed), ("toy", "second", "small")
    cluster = start(0, stages=None, replicas=random.choice([1, None]), slow_jobs=0.1, load_seconds=random.random())
    cluster.random.seed(seed)
    client, requests = cluster.start_client(), []
    sizes = {f"w{n}": random.choice([1, 1, 2]) * memory_to_share(cluster.model, 1) for n in range(3)}

    def mend():
        for name, size in sizes.items():
            if name not in cluster.workers or not cluster.workers[name].is_alive:
                cluster.start_worker(name, size, slowness=random.uniform(1, 3))
        for name in names[1:]:
            cluster.broker.core.models.load(ServeOptions(name, optimize=("latency", "throughput")[seed % 2]))

    def restart_broker():
        cluster.broker.kill()
        cluster.start_broker()
        mend()

    def reload():
        cluster.broker.core.models.unload(random.choice(names[1:]))
        mend()

    mend()
    for _ in range(12):
        requests += [generate(client, 30, prompt(9, seed), model=name) for name in names]
        worker = random.choice(list(cluster.workers.values()))
        cluster.run_for(random.choice([0.1, 0.5, 4]))
        reset = worker.data.reset if worker.data else mend
        random.choice([worker.kill, worker.terminate, reset, mend, mend, restart_broker, reload])()
    for _ in range(2):
        cluster.run_for(10)
        mend()
    cluster.finish(*requests)
    given_up = [request for request in requests if "died twice in a row" in str(request.error)]
    for request in given_up:
        assert [broker.died_at <= request.ended_at for broker in request.brokers_met] == [True, True]
    assert {type(request.error) for request in requests if request.error and request not in given_up} <= {
        CapacityError,
        ModelNotFoundError,
        WorkerError,
    }
    complete(cluster, *(generate(client, 5, model=name) for name in names))
    cluster.run_for(70)
    loads = [len(worker.loaded) for worker in cluster.workers.values()]
    cluster.run_for(70)
    assert [len(worker.loaded) for worker in cluster.workers.values()] == loads
