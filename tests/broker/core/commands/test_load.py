"""Names, the default model, and replacing a served model, in simulated time."""

import pytest

from shardctl.shared.errors import CapacityError, InvalidRequestError, ModelError, ModelNotFoundError
from shardctl.shared.protocol.messages import Load, Unload
from shardctl.shared.protocol.options import ServeOptions
from tests.broker.core.operating import call, empty_cluster, held, load, loads, model, restart_broker, send, states
from tests.simulator.directed import complete, generate, longest_pause, reach


def streaming(*sizes, **keywords):
    cluster = empty_cluster(*sizes, **keywords)
    load(cluster, "a", names=("chat", "gpt"), replicas=1)
    stream = generate(cluster.clients[0], 300, model="chat", speculate=False)
    reach(cluster, 5, stream)
    return cluster, cluster.clients[0], stream


def test_the_old_model_finishes_its_requests_and_new_ones_wait_for_the_new_however_long():
    cluster, client, stream = streaming(1, capacity_wait=1)
    load(cluster, "b", names=("chat",))
    new = generate(client, 5, model="chat")
    cluster.run_for(2)
    status = cluster.status()
    assert [(each.base, each.is_replacing, each.problem, each.other_names) for each in status.models] == [
        ("b", True, None, ())
    ]
    assert (status.requests.running, status.requests.queued) == (1, 1)
    complete(cluster, stream, new)
    assert (stream.ended_at < new.ended_at, longest_pause(stream) < 0.1, held(cluster)) == (True, True, {"b"})
    assert not model(cluster, "chat").is_replacing


def test_a_replaced_model_still_fails_over_for_its_last_requests():
    cluster, client, stream = streaming(1, 1)
    (shard,) = model(cluster, "chat").shards
    load(cluster, "b", names=("chat",))
    cluster.workers[shard.worker].kill()
    complete(cluster, stream, generate(client, 5, model="chat"))


@pytest.mark.parametrize(("name", "error"), [("absent", ModelError), ("huge", CapacityError)])
def test_the_old_model_stays_if_the_new_one_cannot_be_opened_or_cannot_fit(name, error):
    cluster, client, stream = streaming(1)
    with pytest.raises(error):
        load(cluster, name, names=("chat",))
    complete(cluster, stream, generate(client, 5, model="gpt"))
    assert (model(cluster, "chat").base, loads(cluster)) == ("a", 1)


def test_a_model_that_does_not_fit_can_be_replaced_by_another_that_does_not_either():
    cluster = empty_cluster()
    load(cluster, "a")
    load(cluster, "a", stages=2)
    assert model(cluster, "a").options.stages == 2


def test_other_options_take_effect_and_the_same_shards_are_not_loaded_again():
    cluster = empty_cluster(1, 1)
    load(cluster, "a", stages=1, replicas=1)
    load(cluster, "a", stages=1, replicas=1, draft="off")
    assert (states(cluster), model(cluster, "a").draft, loads(cluster)) == ({"a": "ready"}, "off", 1)
    call(cluster, Load, ServeOptions("a", stages=2))
    cluster.run_until(lambda: states(cluster) == {"a": "ready"})
    assert [shard.layers for shard in model(cluster, "a").shards] == [(0, 3), (3, 6)]


def test_each_of_several_replacements_serves_the_requests_that_came_in_its_time():
    cluster, client, stream = streaming(1)
    asked = [stream]
    for name in "bc":
        load(cluster, name, names=("chat",))
        asked.append(generate(client, 5, model="chat"))
    complete(cluster, *asked)
    assert (loads(cluster), held(cluster)) == (3, {"c"})


def test_of_two_loads_at_once_the_later_wins():
    cluster, _, _ = streaming(1)
    first, second = (send(cluster, Load, ServeOptions(name, names=("chat",))) for name in "bc")
    cluster.finish(first, second)
    assert (type(first.error), second.error, model(cluster, "chat").base) == (InvalidRequestError, None, "c")


def test_unloading_ends_the_old_model_and_the_new():
    cluster, client, stream = streaming(1)
    load(cluster, "b", names=("chat",))
    new = generate(client, 5, model="chat")
    cluster.run_for(1)
    call(cluster, Unload, "chat")
    cluster.run_for(1)
    assert ([type(stream.error), type(new.error)], held(cluster)) == ([ModelNotFoundError] * 2, set())


def test_one_more_name_for_the_same_model_is_a_model_of_its_own_even_on_the_same_worker():
    cluster = empty_cluster(3)
    for names in [(), ("staging",), ("live",)]:
        load(cluster, "a", names=names)
    complete(cluster, *(generate(cluster.clients[0], 20, model=name) for name in ("a", "staging", "live")))
    load(cluster, "b", names=("staging",))
    assert [each.base for each in cluster.status().models] == [None, "b", "a"]


def test_the_default_is_chosen_at_loading_or_later_and_outlasts_a_replacement():
    cluster = empty_cluster(2)
    models = cluster.broker.core.models
    load(cluster, "a")
    load(cluster, "b", is_default=True)
    load(cluster, "b", draft="off")
    assert models.find(None).name == "b"
    load(cluster, "a", is_default=True)
    assert (models.find(None).name, models.chosen_default, loads(cluster)) == ("a", "a", 2)


def test_a_further_name_moves_to_the_model_that_was_last_loaded_with_it():
    cluster = empty_cluster(2)
    for name in "aba":
        load(cluster, name, names=(name, "live"))
        assert [each.id for each in cluster.status().models if "live" in each.other_names] == [name]
    assert loads(cluster) == 2


@pytest.mark.parametrize("is_default", [False, True], ids=["listed last", "listed first"])
def test_a_further_name_can_become_another_models_id_also_for_a_restart(is_default):
    def names():
        return {each.id: each.other_names for each in cluster.status().models}

    cluster = empty_cluster(2)
    load(cluster, "a", names=("chat", "live"))
    load(cluster, "b", names=("live",), is_default=is_default)
    assert names() == {"chat": (), "live": ()}
    with pytest.raises(InvalidRequestError, match="Another model is served as live"):
        load(cluster, "c", names=("other", "live"))
    restart_broker(cluster)
    assert names() == {"chat": (), "live": ()}
