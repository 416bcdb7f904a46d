"""On-demand models that compete for memory, under random faults and commands.

Workers check that they are never given more than their memory, generations check each token, and the broker's watch
checks that turns are kept.
"""

from random import Random

import pytest

from shardctl.broker.core.placement.catalogue import Catalogue
from shardctl.broker.core.placement.deployment import Deployment
from shardctl.broker.core.placement.placer import Placer
from shardctl.broker.core.placement.residency import Residency
from shardctl.shared.errors import RequestCancelledError, WorkerError
from shardctl.shared.protocol.messages import CancelRequest, Load
from shardctl.shared.protocol.options import ServeOptions
from tests.broker.core.operating import empty_cluster, held, load, restart_broker, send, states
from tests.exhaustive import matrix
from tests.simulator.directed import complete, generate, prompt
from tests.simulator.model import memory_to_share
from tests.simulator.test_planted_bugs import plant
from tests.simulator.verdict import check_answer

NAMES = ["a", "b", "c", "small"]
SEEDS = 100

BUGS = {
    "give way under a request": (Placer._may_displace, " and not demand.is_busy", ""),
    "go idle under a request": (Deployment.follow_usage, "if is_wanted:", "if is_wanted and not is_ready:"),
    "keep the memory when idle": (Deployment.become_idle, "self._stop_pipelines(reason, now)", "pass"),
    "forget held requests when giving way": (Deployment.become_idle, "self._wake_if_wanted(now)", "pass"),
    "count held requests as running": (Residency.is_busy, "has_unheld_requests", "routes != {}"),
    "close a replaced model under a request": (Catalogue.close_outgoing, "deployment not in wanted", "True"),
}


class Run:
    """One seed's cluster, and the things that can happen to it. Each fault heals well within the capacity wait."""

    def __init__(self, seed):
        self.random = random = Random(seed)
        self.sizes = random.choice([(1,), (2,), (1, 1), (1, 2)])
        self.cluster = empty_cluster(*self.sizes, slow_jobs=0.1, bunching=0.3, load_seconds=random.random())
        self.cluster.random.seed(seed)
        self.client = self.cluster.clients[0]
        self.asked = []
        self.cancelled = set()
        self.operator_cancels = 0
        for name in NAMES:
            load(self.cluster, name, on_demand=True)

    def ask(self):
        random = self.random
        options = {"model": random.choice(NAMES), "keep_alive": random.choice([None, None, 0, 1, -1])}
        self.asked.append(generate(self.client, random.choice([0, 5, 40]), prompt(6, random.randrange(3)), **options))

    def cancel(self):
        generation = self.random.choice(self.asked)
        self.cancelled.add(generation)
        self.client.cancel(generation)

    def operator_cancels_one(self):
        if submissions := list(self.cluster.broker.core.clients.open_submissions()):
            _, submission = self.random.choice(submissions)
            send(self.cluster, CancelRequest, submission.number)
            self.operator_cancels += 1

    def replace(self):
        options = ServeOptions(self.random.choice(NAMES), on_demand=True, keep_alive=self.random.random() * 3)
        send(self.cluster, Load, options)

    def kill_worker(self):
        worker = self._any_worker()
        worker.kill()
        self._outage()
        size = self.sizes[int(worker.name[1:])]
        self.cluster.start_worker(worker.name, size * memory_to_share(self.cluster.model, 1))

    def freeze_worker(self):
        worker = self._any_worker()
        worker.freeze()
        self._outage()
        worker.thaw()

    def partition(self):
        name = self.random.choice([self._any_worker(), self.client]).name
        self.cluster.network.partition(name)
        self._outage()
        self.cluster.network.heal(name)

    def reset_link(self):
        worker = self._any_worker()
        self.random.choice([worker.control, worker.data or worker.control, self.client.line]).reset()

    def _any_worker(self):
        return self.random.choice(list(self.cluster.workers.values()))

    def _outage(self):
        self.cluster.run_for(self.random.choice([0.1, 2, 7]))

    def play(self):
        commands = [self.ask, self.ask, self.cancel, self.operator_cancels_one, self.replace, self.replace]
        faults = [self.kill_worker, self.freeze_worker, self.partition, self.reset_link]
        restart_at = self.random.randrange(40)  # perhaps never
        for turn in range(25):
            self.ask()
            self.random.choice(3 * commands + faults)()
            self.cluster.run_for(self.random.choice([0, 0.1, 0.5]))
            if turn == restart_at:
                restart_broker(self.cluster)

    def check_answers(self):
        self.cluster.finish(*self.asked, within=120)
        errors = [each.error for each in self.asked if each.error]
        stopped = [error for error in errors if isinstance(error, RequestCancelledError)]
        assert len(stopped) <= self.operator_cancels
        for error in errors:
            assert error in stopped or (isinstance(error, WorkerError) and "in a row" in str(error)), repr(error)
        for generation in self.asked:
            if not generation.error and generation not in self.cancelled:
                check_answer(generation)

    def check_nothing_is_left(self):
        cluster = self.cluster
        complete(cluster, *(generate(self.client, 3, model=name, keep_alive=0) for name in NAMES), within=60)
        cluster.run_for(16)
        assert (set(states(cluster).values()), held(cluster)) == ({"idle"}, set())
        assert not cluster.broker.core.models.outgoing


def run_seed(seed):
    run = Run(seed)
    run.play()
    run.check_answers()
    run.check_nothing_is_left()


@matrix("seed", range(SEEDS), quick=[0, 1, 2])
def test_every_request_ends_whatever_comes_between(seed):
    run_seed(seed)


@matrix("bug", BUGS)
def test_these_runs_catch(bug, monkeypatch):
    plant(BUGS[bug], monkeypatch)
    with pytest.raises(AssertionError):
        for seed in range(SEEDS):
            run_seed(seed)
