"""The default context, which falls back where memory is short, in simulated time. Every token is checked."""

from collections import Counter
from random import Random

import pytest
from msgspec.structs import replace

from shardctl.shared.errors import ContextLengthError
from shardctl.shared.protocol.options import ServeOptions
from tests.exhaustive import matrix
from tests.models import with_layers
from tests.simulator import cluster as simulated
from tests.simulator.directed import complete, generate, placement, prompt, reach, start
from tests.simulator.model import LAYERS, memory_to_share, toy_model

FULL, HALF, LEAST = CONTEXTS = 512, 256, 128
_TOY = toy_model(FULL, 2 * FULL)
# With heads so wide that the KV cache decides what fits.
_LAYER = replace(_TOY.architecture.layers[0], mixer=replace(_TOY.architecture.layers[0].mixer, head_dim=1024))
MODEL = replace(with_layers(_TOY, [_LAYER] * LAYERS), contexts=CONTEXTS)


def room(context, workers=1):
    return memory_to_share(MODEL.with_context(context), workers)


@pytest.fixture
def cluster_of(monkeypatch):
    def make(*memories, **keywords):
        monkeypatch.setattr(simulated, "toy_model", lambda *_: MODEL)
        cluster = start(0, **{"stages": None, "context": FULL, "min_workers": len(memories)} | keywords)
        for memory in memories:
            cluster.start_worker(memory_bytes=memory)
        cluster.run_for(3)
        return cluster

    return make


def contexts(cluster):
    """Of the models that are ready."""
    return {model.id: model.context for model in cluster.status().models if model.state == "ready"}


def load(cluster, name):
    cluster.broker.core.models.load(ServeOptions(name, replicas=1))
    cluster.run_for(5)


@pytest.mark.parametrize("context", CONTEXTS)
def test_a_model_gets_the_longest_context_that_fits_and_status_says_if_it_fell_back(cluster_of, context):
    cluster = cluster_of(room(context))
    (status,) = cluster.status().models
    assert (status.state, status.context, status.kv_tokens, status.full_context) == (
        "ready",
        context,
        2 * context,
        FULL,
    )
    assert status.note is None if context == FULL else f"from {FULL} to {context} tokens" in status.note
    client = cluster.start_client()
    fitting, too_long = generate(client, 2, prompt(context - 2)), generate(client, 2, prompt(context + 1))
    complete(cluster, fitting)
    cluster.finish(too_long)
    assert isinstance(too_long.error, ContextLengthError) and f"holds {context}" in str(too_long.error)


def test_a_model_that_does_not_fit_with_the_least_context_says_what_that_needs(cluster_of):
    (status,) = cluster_of(room(LEAST) - 1).status().models
    assert f"even with a context of {LEAST}" in status.problem.message


def test_the_context_falls_back_rather_than_spread_the_model_unless_it_is_split_anyway(cluster_of):
    assert room(FULL, 2) <= room(LEAST)
    whole, split = cluster_of(room(LEAST), room(LEAST)), cluster_of(room(LEAST), room(LEAST), stages=2)
    assert (contexts(whole), len(placement(whole))) == ({"toy": LEAST}, 1)
    assert (contexts(split), len(placement(split))) == ({"toy": FULL}, 2)


def test_the_context_rises_when_a_larger_worker_has_joined_and_no_request_runs(cluster_of):
    cluster = cluster_of(room(LEAST))
    stream = generate(cluster.start_client(), 120)
    reach(cluster, 5, stream)
    cluster.start_worker("large", room(FULL))
    reach(cluster, 110, stream)
    assert contexts(cluster) == {"toy": LEAST}
    complete(cluster, stream)
    cluster.run_for(3)
    assert (contexts(cluster), placement(cluster)) == ({"toy": FULL}, [("large", 0)])


def test_the_context_does_not_rise_onto_a_much_slower_worker(cluster_of):
    cluster = cluster_of(room(LEAST))
    cluster.start_worker("slow", room(FULL), slowness=3)
    cluster.run_for(40)
    assert (contexts(cluster), placement(cluster)) == ({"toy": LEAST}, [("w0", 0)])


def test_models_make_room_for_later_ones_and_get_their_context_back(cluster_of):
    cluster = cluster_of(4 * room(LEAST) + 10_000)
    assert contexts(cluster) == {"toy": FULL}
    stream = generate(cluster.start_client(), 100)
    reach(cluster, 5, stream)
    names = ["second", "third", "fourth"]
    for name in names:
        load(cluster, name)
    complete(cluster, stream)
    assert contexts(cluster) == dict.fromkeys(["toy", *names], LEAST)
    loads = len(cluster.workers["w0"].loaded)
    cluster.run_for(70)
    assert len(cluster.workers["w0"].loaded) == loads
    for name in names:
        cluster.broker.core.models.unload(name)
    cluster.run_for(3)
    assert contexts(cluster) == {"toy": FULL}


def test_a_later_model_does_not_take_the_context_that_an_answer_needs(cluster_of):
    cluster = cluster_of(2 * room(LEAST))
    stream = generate(cluster.start_client(), 200, prompt(300))
    reach(cluster, 5, stream)
    cluster.broker.core.models.load(ServeOptions("second"))
    complete(cluster, stream)
    cluster.run_for(5)
    assert contexts(cluster) == {"toy": LEAST, "second": LEAST}


def long_answer_loses_a_worker(cluster, length):
    stream = generate(cluster.start_client(), 40, prompt(length))
    reach(cluster, 5, stream)
    cluster.workers["w0"].kill()
    return stream


def test_an_answer_past_the_fallback_survives_in_the_whole_kv_cache(cluster_of):
    cluster = cluster_of(room(FULL), room(LEAST))
    complete(cluster, long_answer_loses_a_worker(cluster, LEAST + 20))
    assert (contexts(cluster), placement(cluster)) == ({"toy": HALF}, [("w1", 0)])


def test_an_answer_past_the_fallback_survives_on_more_workers(cluster_of):
    cluster = cluster_of(room(FULL), room(LEAST), room(LEAST))
    complete(cluster, long_answer_loses_a_worker(cluster, HALF + 20))
    assert len(placement(cluster)) == 2


@pytest.mark.parametrize("comes_back", [True, False])
def test_an_answer_that_fits_nowhere_waits_for_memory_while_short_ones_run(cluster_of, comes_back):
    cluster = cluster_of(room(FULL), room(LEAST), capacity_wait=10)
    stream = long_answer_loses_a_worker(cluster, HALF + 20)
    complete(cluster, generate(cluster.start_client(), 20))
    assert not stream.is_over
    if comes_back:
        cluster.start_worker("w0", room(FULL))
        complete(cluster, stream)
    else:
        cluster.finish(stream, within=11)
        assert isinstance(stream.error, ContextLengthError) and "fallen back" in str(stream.error)


def test_a_restarted_broker_adopts_shards_whose_context_has_fallen_back(cluster_of):
    cluster = cluster_of(room(HALF, 2), room(HALF, 2))
    stream = generate(cluster.start_client(), 60, prompt(LEAST + 20))
    reach(cluster, 5, stream)
    cluster.broker.kill()
    cluster.start_broker()
    complete(cluster, stream)
    cluster.run_for(5)
    assert contexts(cluster) == {"toy": HALF}
    assert [len(worker.loaded) for worker in cluster.workers.values()] == [1, 1]


@matrix("seed", range(40), quick=range(4))
def test_whatever_comes_and_goes_answers_survive_memory_suffices_and_the_placement_settles(cluster_of, seed):
    """The first worker stays, and can hold all three models with their least contexts."""
    random = Random(seed)
    cluster = cluster_of(3 * room(LEAST) + random.randrange(room(FULL)), replicas=random.choice([1, None]))
    models, client, streams = cluster.broker.core.models, cluster.start_client(), []
    for turn in range(12):
        streams.append(generate(client, 30, prompt(random.randint(2, LEAST - 30), turn)))
        name, other = random.choice(["w1", "w2"]), random.choice(["second", "third"])
        if random.random() < 0.5 and name in cluster.workers and cluster.workers[name].is_alive:
            cluster.workers[name].kill()
        elif random.random() < 0.5 and name not in cluster.workers:
            cluster.start_worker(name, random.randint(room(LEAST, 3), 2 * room(FULL)))
        elif any(deployment.name == other for deployment in models):
            models.unload(other)
        else:
            models.load(ServeOptions(other))
        cluster.run_for(random.choice([0.001, 0.1, 1]))
        taken = Counter()
        for rank in (rank for deployment in models for pipeline in deployment.pipelines for rank in pipeline.ranks):
            taken[rank.worker] += rank.memory_bytes
        assert all(size <= worker.capabilities.memory_bytes for worker, size in taken.items())
    complete(cluster, *streams)
    cluster.run_for(5)
    assert contexts(cluster).keys() == {deployment.name for deployment in models}
    loads = [len(worker.loaded) for worker in cluster.workers.values()]
    cluster.run_for(35)
    assert [len(worker.loaded) for worker in cluster.workers.values()] == loads
