"""A deployment's states, and the log of its transitions as the status shows it. In simulated time."""

import re
from pathlib import Path

import pytest

from shardctl.broker.core.interfaces import PinnedModel
from shardctl.broker.core.placement.lifecycle import LOGGED_TRANSITIONS, TRANSITIONS, DeploymentState, Lifecycle
from shardctl.shared.errors import ModelNotFoundError
from shardctl.shared.models.spec import Source
from shardctl.shared.protocol.options import ServeOptions
from tests.simulator.broker_node import BrokerNode
from tests.simulator.directed import complete, generate, planned, ready, start


def log_of(cluster, index=0):
    return cluster.status().models[index].transitions


def states(cluster, index=0):
    log = log_of(cluster, index)
    return [log[0].from_state, *(entry.to_state for entry in log)]


def test_a_first_start_is_logged_with_times_and_reasons():
    cluster = ready(2, load_seconds=5)
    assert [(entry.from_state, entry.to_state, entry.reason) for entry in log_of(cluster)] == [
        ("opening", "waiting", "Its config was read."),
        ("waiting", "loading", "Placed layers 0-2 on 'w0', 3-5 on 'w1'."),
        ("loading", "ready", "Its shards are loaded."),
    ]
    opened, placed, loaded = (entry.time for entry in log_of(cluster))
    assert 0 <= opened <= placed < loaded == pytest.approx(cluster.clock.now, abs=0.001)


def test_a_lost_worker_is_logged_from_the_loss_through_the_failure_to_the_recovery():
    cluster = ready(2, needed=2, capacity_wait=5)
    shown = []
    for event, seconds in ((cluster.workers["w0"].kill, 1), (lambda: None, 10), (cluster.start_worker, 3)):
        event()
        cluster.run_for(seconds)
        shown.append(cluster.status().models[0].state)
    assert shown == ["waiting", "failed", "ready"]
    assert states(cluster)[3:] == ["ready", "recovering", "failed", "loading", "ready"]
    lost, given_up = log_of(cluster)[3:5]
    assert re.fullmatch(r"Worker 'w0' (disconnected|lost its connection)\.", lost.reason)
    assert "Add a worker" in given_up.reason
    assert 5 < given_up.time - lost.time < 5.5


def test_losing_one_of_two_replicas_is_no_transition():
    cluster = planned(2)
    before = log_of(cluster)
    cluster.workers["w0"].kill()
    cluster.run_for(3)
    assert (cluster.status().totals.failovers, log_of(cluster)) == (1, before)


def test_a_model_that_no_worker_can_load_has_failed_with_the_workers_error_cut_short():
    def break_down():
        raise OSError("it broke down " + "x" * 1000)

    cluster = start(1)
    cluster.workers["w0"].before_load = break_down
    cluster.run_for(3)
    assert states(cluster) == ["opening", "waiting", "loading", "waiting", "failed"]
    for entry in log_of(cluster)[-2:]:
        assert "it broke down" in entry.reason and len(entry.reason) <= 500


def test_a_restarted_broker_adopts_the_shards():
    cluster = ready(2)
    cluster.broker.kill()
    cluster.start_broker()
    assert cluster.status().models[0].state == "opening"
    cluster.run_for(5)
    assert states(cluster) == ["reopening", "recovering", "adopting", "loading", "ready"]


def test_workers_keep_their_shards_however_long_a_restarted_broker_takes_to_read_the_config(monkeypatch):
    cluster = ready(2)
    cluster.broker.kill()
    monkeypatch.setattr(BrokerNode, "extra_job_seconds", lambda _, job: 20 if job.is_transfer else 0)
    cluster.start_broker()
    complete(cluster, generate(cluster.start_client(), 5))
    assert log_of(cluster)[0].time > 20
    assert [len(worker.loaded) for worker in cluster.workers.values()] == [1, 1]


def test_a_remembered_model_whose_config_never_comes_holds_up_a_new_one_for_a_limited_time():
    cluster = start(1, capacity_wait=5)
    cluster.run_for(0.1)
    models = cluster.broker.core.models
    cluster.broker.extra_job_seconds = lambda job: 1000
    models.load(ServeOptions("remembered"), PinnedModel(Source("remembered", "v1"), "f32", 1024, 4096))
    cluster.run_for(0.5)
    cluster.broker.extra_job_seconds = lambda job: 0
    models.unload("toy")
    models.load(ServeOptions("second"))
    cluster.run_for(3)
    assert [model.state for model in cluster.status().models] == ["opening", "waiting"]
    cluster.run_for(5)
    assert [model.state for model in cluster.status().models] == ["opening", "ready"]


def test_a_model_is_shown_as_loading_until_its_tokenizer_is_open(monkeypatch):
    delays = iter([0, 10])  # the jobs that read the config and open the tokenizer
    monkeypatch.setattr(BrokerNode, "extra_job_seconds", lambda _, job: next(delays, 0))
    cluster = start(1)
    cluster.run_for(5)
    assert cluster.status().models[0].state == "loading"
    cluster.run_for(10)
    assert states(cluster) == ["opening", "waiting", "loading", "awaiting_tokenizer", "ready"]


def test_a_model_that_is_unloaded_while_it_is_opened_stays_closed():
    cluster = start(1)
    deployment = cluster.broker.deployment
    cluster.broker.core.models.unload("toy")
    cluster.run_for(3)
    (entry,) = deployment.lifecycle.transitions
    assert (entry.from_state, entry.to_state, entry.reason) == ("opening", "closed", "toy was unloaded.")
    assert isinstance(deployment.closed_by.error(), ModelNotFoundError)
    assert cluster.workers["w0"].loaded == []


def test_the_log_keeps_the_latest_transitions():
    cluster = ready(1)
    for _ in range(LOGGED_TRANSITIONS):
        last_reset = cluster.clock.now
        cluster.workers["w0"].data.reset()
        cluster.run_for(3)
    log = log_of(cluster)
    assert len(log) == LOGGED_TRANSITIONS == 20
    assert states(cluster)[-4:] == ["ready", "recovering", "loading", "ready"]
    assert log[-4].time < last_reset < log[-1].time


def test_a_transition_that_is_not_in_the_table_is_refused():
    lifecycle = Lifecycle("toy", DeploymentState.OPENING, capacity_wait_seconds=30, now=0)
    with pytest.raises(AssertionError, match="toy cannot go from opening to ready"):
        lifecycle.transition(DeploymentState.READY, "For no reason.", now=1)
    assert (lifecycle.state, list(lifecycle.transitions)) == (DeploymentState.OPENING, [])


def test_the_docs_list_every_state_with_its_transitions(pytestconfig):
    text = Path(pytestconfig.rootpath, "docs", "operations.md").read_text("utf-8")
    section = text.partition("## A model's states")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| `(\w+)` \|.*\|([^|]*)\|$", section, re.MULTILINE)
    documented = {state: set(re.findall(r"`(\w+)`", targets)) for state, targets in rows}
    assert documented == {state: targets - {DeploymentState.CLOSED} for state, targets in TRANSITIONS.items()}
