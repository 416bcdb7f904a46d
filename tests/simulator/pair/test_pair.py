"""A failure of a seed names it; `python -m tests.simulator --pair --start SEED --seeds 1` shows the trace."""

from collections import Counter

import pytest

from shardctl.broker.core.standby.election import Election
from shardctl.shared.protocol.options import ServeOptions
from tests.broker.core.operating import load, loads, states
from tests.exhaustive import exhaustive
from tests.simulator.cluster import Setup
from tests.simulator.directed import complete, generate, longest_pause, prompt, reach
from tests.simulator.pair.cluster import PairCluster
from tests.simulator.pair.nodes import FIRST, SECOND
from tests.simulator.pair.run import KINDS, run_pair_seed
from tests.simulator.run import SeedError


def ready_pair(**keywords):
    cluster = PairCluster(Setup(**keywords))
    cluster.finish(cluster.start_client().status())
    cluster.run_until(lambda: cluster.pipeline and cluster.pipeline.is_ready, what="the model")
    cluster.wait_for_standby()
    return cluster


def four_streams(cluster, **options):
    streams = [generate(cluster.clients[0], 30, prompt(20, variant), **options) for variant in range(4)]
    reach(cluster, 10, *streams)
    return streams


def test_a_few_seeds_break_no_invariant():
    assert sum(run_pair_seed(seed)["takeovers"] for seed in range(6))


@exhaustive
def test_many_seeds_break_no_invariant_and_bring_every_event_about():
    counts = sum(map(run_pair_seed, range(6, 60)), Counter())
    assert [event for event in (*KINDS, "lost for good", "loads that lost") if not counts[event]] == []


@exhaustive
@pytest.mark.parametrize(
    "yields",
    [lambda own, _: not own.is_active, lambda own, other: not own.is_active or other.term < own.pairing.term],
    ids=["never", "to the lower"],
)
def test_the_seeds_notice_a_broker_that_does_not_yield_to_the_higher_term(monkeypatch, yields):
    monkeypatch.setattr(Election, "_yields_to", yields)
    with pytest.raises(SeedError):
        for seed in range(20):
            run_pair_seed(seed)


@pytest.mark.parametrize(
    ("fault", "seconds"),
    [(lambda broker: broker.kill(), 3), (lambda broker: broker.kill(silently=True), 8), (lambda b: b.freeze(), 8)],
    ids=["kill", "power cut", "freeze"],
)
def test_the_timers_allow_a_short_pause_and_no_shard_is_loaded_again(fault, seconds):
    cluster = ready_pair()
    streams = four_streams(cluster)
    fault(cluster.broker)
    complete(cluster, *streams)
    assert max(map(longest_pause, streams)) < seconds
    assert (cluster.broker.name, loads(cluster)) == (SECOND, 2)


def test_a_report_that_is_read_after_its_senders_death_delays_the_takeover_only_briefly():
    cluster = ready_pair()
    streams = four_streams(cluster)
    active, standby = cluster.pair
    active.kill()
    cluster.run_for(0.02)
    standby.core.receive_answer(active.core._report())
    complete(cluster, *streams)
    assert max(map(longest_pause, streams)) < 3


def test_a_cut_between_the_brokers_alone_changes_nothing():
    cluster = ready_pair()
    cluster.network.cuts.append(({FIRST}, {SECOND}))
    cluster.run_for(20)
    assert cluster.status().standby.state == "lost"
    complete(cluster, *four_streams(cluster))
    assert [broker.is_serving for broker in cluster.pair] == [True, False]


def test_on_demand_models_their_names_and_the_default_are_inherited():
    """The default has another model's second name as its id, and comes before that one in the list."""
    cluster = ready_pair(spare_bytes=10**9)
    load(cluster, "a", names=("first", "taken", "spare"), on_demand=True)
    load(cluster, "b", names=("taken",), on_demand=True, keep_alive=-1, is_default=True)
    streams = four_streams(cluster)
    before = states(cluster), loads(cluster)
    cluster.broker.kill()
    complete(cluster, *streams)
    assert (states(cluster), loads(cluster)) == before
    models = cluster.broker.core.core.models
    assert models.find(None).options == ServeOptions("b", names=("taken",), on_demand=True, keep_alive=-1)
    assert (models.find("spare").name, states(cluster)["first"]) == ("first", "idle")
