"""Things that go wrong, each timed by the progress of the work so that it lands on some."""

import math
from collections import Counter

# Beyond every timeout in a scenario, so that requests may fail.
_LONG_OUTAGE_SECONDS = 25.0
# For how long a broker keeps away from a worker that could not load.
_LOAD_FAILURE_SECONDS = 31.0

KINDS = {}


def fault(target):
    """Register a method as a fault of a "stage" of the pipeline, of a "client", or of the "cluster"."""

    def register(method):
        KINDS[method.__name__] = method, target
        return method

    return register


class Faults:
    def __init__(self, cluster, random, count):
        self.hits = Counter()  # by kind and by "prefill" or "decode"
        self.injuries = 0  # the faults that may each cost one failover
        self.unhealed = 0
        self.cancelled = set()
        self._cluster = cluster
        self._clock = cluster.clock
        self._random = random
        self._left = count
        self._steps_seen = 0
        self._due = random.randint(1, 12)
        self._unfit_until = {}  # by worker
        cluster.on_broker_event = self._count_steps

    def stop(self):
        self._left = 0
        for worker in self._cluster.workers.values():
            _disarm(worker)

    def is_fit(self, worker):
        """Whether the broker could use it, in truth."""
        is_away = not worker.is_alive or worker.is_frozen or self._cluster.network.is_cut_off(worker.name)
        is_unlinked = worker.data is not None and worker.data.is_dead
        is_unfit = worker.is_stuck or worker.is_leaving or self._clock.now < self._unfit_until.get(worker, 0)
        return not (is_away or is_unlinked or is_unfit)

    def _count_steps(self):
        stages = self._left and self._cluster.stages
        firsts = [self._cluster.workers[p.ranks[0].worker.name] for p in self._cluster.pipelines] if stages else []
        if stages and (steps := sum(len(worker.steps) for worker in firsts)) != self._steps_seen:
            self._steps_seen, self._due = steps, self._due - 1
            if self._due == 0:
                self._clock.after(self._random.uniform(0, self._cluster.setup.step_seconds), self._strike)

    def _strike(self):
        if not self._left:
            return
        self._left -= 1
        cluster, random = self._cluster, self._random
        kind = random.choice(list(KINDS))
        method, target = KINDS[kind]
        if target == "stage":
            victims = [worker for worker in cluster.stages or cluster.workers.values() if worker.is_alive]
        elif target == "client":
            victims = [client for client in cluster.clients if client.is_alive and client.session.pending]
        else:
            victims = [cluster.broker] if cluster.broker.is_alive else []
        if victims:
            victim = random.choice(victims)
            self._clock.note("FAULT", kind, victim.name)
            self.injuries += target == "stage"
            phases = self._phases(victim, target)
            if method(self, victim) is not _LATER:
                self.hits.update((kind, phase) for phase in phases)
        if random.random() < 0.4:  # while the last one is still being dealt with
            self._clock.after(random.choice([0.01, 0.3, 6.0]) * random.random(), self._strike)
        else:
            self._due = random.randint(1, 15)

    def _phases(self, victim, target):
        hit = [
            p
            for p in self._cluster.pipelines
            if target != "stage" or any(r.worker.name == victim.name for r in p.ranks)
        ]
        running = [request for pipeline in hit for request in pipeline.pool.running]
        return {_phase(r) for r in running if target != "client" or r.stream.id in victim.session.pending}

    def _bite(self, kind, worker):
        self._clock.note("FAULT", kind, "bites", worker.name)
        self.hits.update((kind, phase) for phase in self._phases(worker, "stage"))

    def _outage(self):
        """Shorter than a heartbeat, than the silence that counts as a loss, or than anyone's patience; or longer."""
        if self._random.random() < 0.03:
            return _LONG_OUTAGE_SECONDS
        return self._random.uniform(*self._random.choice([(0, 0.3), (0.3, 4), (4, 8)]))

    def _heal(self, seconds, action, *arguments):
        def heal():
            self._clock.note("HEAL", action.__name__, *arguments)
            self.unhealed -= 1
            action(*arguments)

        self.unhealed += 1
        self._clock.after(seconds, heal)

    @fault("stage")
    def kill_worker(self, worker):
        worker.kill()
        self._heal(self._outage(), self._cluster.start_worker, worker.name)

    @fault("stage")
    def replace_worker(self, worker):
        """It is back under its name before the broker has noticed that it went."""
        for wire in self._cluster.network.wires_of(worker):
            wire.is_dead = True
        worker.kill()
        self._heal(self._random.uniform(0, 0.5), self._cluster.start_worker, worker.name)

    @fault("stage")
    def freeze_worker(self, worker):
        worker.freeze()
        self._heal(self._outage(), worker.thaw)

    @fault("stage")
    def partition_worker(self, worker):
        self._partition(worker)

    @fault("stage")
    def reset_control_link(self, worker):
        worker.control.reset()

    @fault("stage")
    def reset_data_link(self, worker):
        if worker.data:
            worker.data.reset()

    @fault("stage")
    def kill_data_link(self, worker):
        if worker.data:
            worker.data.is_dead = True

    @fault("stage")
    def engine_raises(self, worker):
        def before_span():
            if self._random.random() < 0.6:
                worker.before_span = lambda: None
                self._bite("engine_raises", worker)
                raise RuntimeError("an injected fault")

        worker.before_span = before_span
        return _LATER

    @fault("stage")
    def engine_hangs(self, worker):
        def extra_step_seconds():
            worker.extra_step_seconds = lambda: 0.0
            self._bite("engine_hangs", worker)
            if self._random.random() < 0.5:
                return self._outage()
            self._heal(self._outage(), self._cluster.start_worker)
            return math.inf

        worker.extra_step_seconds = extra_step_seconds
        return _LATER

    @fault("stage")
    def load_fails(self, worker):
        """A stage is lost, and one of those that take over cannot load."""
        worker.kill()
        self._heal(self._random.uniform(0, 2), self._cluster.start_worker, worker.name)
        unlucky = self._cluster.start_worker()

        def before_load():
            unlucky.before_load = lambda: None
            self._unfit_until[unlucky] = self._clock.now + _LOAD_FAILURE_SECONDS
            self._clock.note("FAULT", "load_fails bites", unlucky.name)
            self.hits.update({("load_fails", _phase(request)) for request in self._cluster.broker.deployment.requests})
            raise OSError("an injected fault")

        unlucky.before_load = before_load
        return _LATER

    @fault("stage")
    def drain_worker(self, worker):
        self._unfit_until[worker] = math.inf
        self._cluster.start_client().drain(worker.name)
        self._heal(self._outage(), self._cluster.start_worker)

    @fault("stage")
    def terminate_worker(self, worker):
        worker.terminate()
        self._heal(self._outage(), self._cluster.start_worker)

    @fault("cluster")
    def worker_joins(self, _):
        self._cluster.start_worker()

    @fault("cluster")
    def kill_broker(self, broker):
        broker.kill()
        self._heal(self._outage(), self._cluster.start_broker)

    @fault("cluster")
    def broker_loses_power(self, broker):
        broker.kill(silently=True)
        self._heal(self._outage(), self._cluster.start_broker)

    @fault("client")
    def reset_client(self, client):
        self._random.choice([client.line, client.line, client.stream]).reset()

    @fault("client")
    def partition_client(self, client):
        self._partition(client)

    @fault("client")
    def freeze_client(self, client):
        client.freeze()
        self._heal(self._outage(), client.thaw)

    @fault("client")
    def client_leaves(self, client):
        client.kill()

    @fault("client")
    def client_vanishes(self, client):
        client.kill(silently=True)

    @fault("client")
    def client_stops_acknowledging(self, client):
        client.stop_acknowledging()
        self._heal(self._outage(), client.acknowledge_again)

    @fault("client")
    def cancel(self, client):
        generations = [
            generation for generation in self._cluster.generations if generation.id in client.session.pending
        ]
        if generations:
            generation = self._random.choice(generations)
            self.cancelled.add(generation.id)
            client.do(client.cancel, generation)
            running = self._cluster.running
            self.hits.update({("cancel", _phase(r)) for r in running if r.stream.id == generation.id})
        return _LATER

    def _partition(self, process):
        self._cluster.network.partition(process.name)
        self._heal(self._outage(), self._cluster.network.heal, process.name)


# Returned by a fault that counts its own hits, when it bites.
_LATER = object()


def _phase(request):
    return "decode" if len(request.tokens) > request.prompt_length else "prefill"


def _disarm(worker):
    worker.before_load = worker.before_span = lambda: None
    worker.extra_step_seconds = lambda: 0.0
