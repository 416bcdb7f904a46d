"""Models that are placed at their first request, in simulated time. Every token is checked."""

import pytest

from shardctl.shared.errors import CapacityError
from shardctl.shared.protocol.messages import GetPlan
from shardctl.shared.protocol.options import ServeOptions
from tests.broker.core.operating import call, empty_cluster, held, load, loads, model, restart_broker, states
from tests.exhaustive import matrix
from tests.simulator.directed import complete, generate, longest_pause, reach, seconds_taken
from tests.simulator.model import memory_to_share


def on_demand(names, *sizes, keep_alive=None, **keywords):
    cluster = empty_cluster(*sizes, **keywords)
    for name in names:
        load(cluster, name, on_demand=True, keep_alive=keep_alive)
    return cluster, cluster.clients[0]


def use(cluster, *names):
    for name in names:
        complete(cluster, generate(cluster.clients[0], 3, model=name))
        cluster.run_for(1)


def test_it_is_listed_and_tokenizes_without_a_place():
    cluster, client = on_demand("a", 1)
    counted = generate(client, 0, model="a")
    complete(cluster, counted)
    cluster.run_for(3)
    listed = model(cluster, "a")
    assert (listed.state, listed.problem, listed.layers, listed.expires_in) == ("idle", None, 6, None)
    assert loads(cluster) == 0


def test_the_first_request_waits_for_a_load_that_outlasts_the_capacity_wait_and_the_keep_alive():
    cluster, client = on_demand("a", 1, keep_alive=1, capacity_wait=2, load_seconds=20)
    cluster.run_for(5)
    first = generate(client, 5, model="a")
    complete(cluster, first)
    assert seconds_taken(first) > 19


def test_it_gives_its_memory_back_after_its_keep_alive_and_comes_again():
    cluster, client = on_demand("a", 1, keep_alive=3)
    complete(cluster, generate(client, 300, model="a", speculate=False))
    cluster.run_for(2)
    assert model(cluster, "a").expires_in == pytest.approx(1, abs=0.3)
    cluster.run_for(2)
    assert (states(cluster), held(cluster)) == ({"a": "idle"}, set())
    use(cluster, "a")


def test_a_request_sets_the_keep_alive_preloads_and_releases():
    cluster, client = on_demand("a", 1, keep_alive=2)
    complete(cluster, generate(client, 0, model="a", keep_alive=-1))
    assert states(cluster) == {"a": "ready"}
    use(cluster, "a")
    cluster.run_for(5)
    assert (states(cluster), model(cluster, "a").expires_in) == ({"a": "ready"}, None)
    complete(cluster, generate(client, 0, model="a", keep_alive=0))
    assert states(cluster) == {"a": "idle"}
    complete(cluster, generate(client, 0, model="a", keep_alive=0))
    assert states(cluster) == {"a": "idle"}
    use(cluster, "a")
    assert model(cluster, "a").expires_in == pytest.approx(1, abs=0.3)


def test_with_a_keep_alive_of_0_it_is_idle_as_soon_as_its_answer_has_ended():
    cluster, client = on_demand("a", 1, keep_alive=0)
    for tokens in (3, 4, 5):
        complete(cluster, generate(client, tokens, model="a"))
        assert states(cluster) == {"a": "idle"}


def test_a_release_waits_for_running_requests():
    cluster, client = on_demand("a", 1)
    stream = generate(client, 100, model="a")
    reach(cluster, 5, stream)
    complete(cluster, generate(client, 0, model="a", keep_alive=0), stream)
    cluster.run_for(1)
    assert (states(cluster), loads(cluster)) == ({"a": "idle"}, 1)


def test_keep_alive_changes_nothing_for_a_model_that_is_not_on_demand():
    cluster = empty_cluster(1)
    load(cluster, "a")
    complete(cluster, *(generate(cluster.clients[0], tokens, keep_alive=0) for tokens in (0, 3)))
    cluster.run_for(3)
    assert (states(cluster), model(cluster, "a").expires_in) == ({"a": "ready"}, None)


def test_only_the_least_recently_used_gives_way():
    cluster, _ = on_demand("abcd", 3)
    use(cluster, *"abca")
    assert call(cluster, GetPlan, ServeOptions("d")).plan.note == "b would give way to it."
    use(cluster, "d")
    assert states(cluster) == {"a": "ready", "b": "idle", "c": "ready", "d": "ready"}


def test_an_older_one_stays_if_its_memory_would_not_help():
    cluster, _ = on_demand(["small", "a", "b"], 1, 1)
    cluster.workers["w1"].kill()
    cluster.start_worker("w1", memory_to_share(cluster.model, 1) // 7)
    use(cluster, "a", "small", "a", "b")
    assert states(cluster) == {"small": "ready", "a": "idle", "b": "ready"}


def test_an_idle_one_gives_way_before_a_busy_one_that_began_earlier():
    cluster, client = on_demand("abc", 2)
    stream = generate(client, 400, model="a", speculate=False)
    use(cluster, "b", "c")
    assert (stream.is_over, states(cluster)) == (False, {"a": "ready", "b": "idle", "c": "ready"})


def test_it_gives_way_to_a_model_that_is_not_on_demand_and_then_says_what_takes_its_place():
    cluster, client = on_demand("a", 1, capacity_wait=2)
    use(cluster, "a")
    load(cluster, "b")
    assert states(cluster) == {"a": "idle", "b": "ready"}
    refused = generate(client, 3, model="a")
    cluster.finish(refused)
    assert isinstance(refused.error, CapacityError) and "shardctl unload" in str(refused.error)


def test_a_request_waits_past_the_capacity_wait_for_a_running_one_which_later_ones_do_not_overtake():
    cluster, client = on_demand("ab", 1, capacity_wait=1)
    stream = generate(client, 300, model="a", speculate=False)
    reach(cluster, 5, stream)
    waiting = generate(client, 3, model="b")
    cluster.run_for(3)
    assert (model(cluster, "b").problem, model(cluster, "b").note) == (None, "It waits for its turn after a.")
    later = generate(client, 3, model="a")
    complete(cluster, stream, waiting, later)
    assert stream.ended_at < waiting.ended_at < later.ended_at
    assert (longest_pause(stream) < 0.1, loads(cluster)) == (True, 3)


def test_held_requests_go_on_when_the_one_that_wanted_the_memory_is_cancelled():
    cluster, client = on_demand("ab", 1)
    stream = generate(client, 300, model="a", speculate=False)
    reach(cluster, 5, stream)
    waiting = generate(client, 3, model="b")
    cluster.run_for(1)
    later = generate(client, 3, model="a")
    cluster.run_for(1)
    assert not later.tokens
    client.cancel(waiting)
    complete(cluster, later, within=1)
    assert states(cluster) == {"a": "ready", "b": "idle"}


@matrix("seed", range(10), quick=[0])
def test_three_that_are_asked_without_a_pause_take_turns(seed):
    cluster, client = on_demand("abc", 1, capacity_wait=1, slow_jobs=0.05)
    cluster.random.seed(seed)
    asked = []
    entered = set()  # the log keeps only the latest transitions
    end = cluster.clock.now + 20
    while cluster.clock.now < end:  # each model always has a request open, though that may be slow to tokenize
        for name in "abc":
            if sum(not each.is_over for each in asked if each.options.model == name) < 2:
                asked.append(generate(client, 5 + len(asked) % 7, model=name))
        cluster.run_for(0.05)
        for each in cluster.status().models:
            entered |= {(step.time, step.to_state, each.id) for step in each.transitions}
    complete(cluster, *asked)
    served = [each.options.model for each in sorted(asked, key=lambda each: each.ended_at)]
    turns = [name for name, before in zip(served, ["", *served], strict=False) if name != before]
    assert len(turns) == loads(cluster) > 9, "each load served someone"
    queue = [name for _, state, name in sorted(entered) if state == "waiting"]
    assert set(turns[:3]) == set("abc")  # memory that is free goes to the one whose plan is made first
    assert turns[3 : len(queue)] == queue[3:], "one was overtaken"
    assert min(map(turns.count, "abc")) > len(turns) / 4


def test_one_that_can_never_fit_gives_the_planners_reason_and_displaces_nobody():
    cluster, client = on_demand(["a", "huge"], 1, capacity_wait=2)
    use(cluster, "a")
    refused = [generate(client, 3, model="huge"), generate(client, 0, model="huge", keep_alive=60)]
    cluster.finish(*refused)
    cluster.run_for(1)
    reason = call(cluster, GetPlan, ServeOptions("huge")).plan.problem
    assert [(type(each.error), str(each.error)) for each in refused] == [(CapacityError, reason)] * 2
    assert states(cluster) == {"a": "ready", "huge": "idle"}


def test_one_that_loses_its_worker_between_requests_is_idle_and_says_that_no_worker_is_there():
    cluster, _ = on_demand("a", 1)
    use(cluster, "a")
    cluster.workers["w0"].kill()
    cluster.run_for(1)
    assert (states(cluster), model(cluster, "a").problem.message[:18]) == ({"a": "idle"}, "No worker is there")
    cluster.start_worker("w0")
    cluster.run_for(1)
    assert (states(cluster), model(cluster, "a").problem, held(cluster)) == ({"a": "idle"}, None, set())


def test_after_a_restart_a_resumed_request_finds_its_shards_and_other_models_are_idle():
    cluster, client = on_demand("ab", 2, load_seconds=2)
    use(cluster, "b")
    stream = generate(client, 100, model="a", speculate=False)
    reach(cluster, 5, stream)
    restart_broker(cluster)
    complete(cluster, stream)
    assert (states(cluster), loads(cluster)) == ({"a": "ready", "b": "idle"}, 2)
    cluster.run_for(16)
    assert held(cluster) == {"a"}
