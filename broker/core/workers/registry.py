"""The workers that are present, and what is known of each."""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from shardctl.broker.core.outbox import Outbox, Peer
from shardctl.broker.core.workers.speed_estimate import SpeedEstimate
from shardctl.shared.errors import Failure, WorkerError
from shardctl.shared.models.spec import Model, ShardSpec
from shardctl.shared.net.heartbeat import SILENCE_SECONDS
from shardctl.shared.protocol.messages import Assign, Capabilities, Dismissed, Heartbeat, ShardReport
from shardctl.shared.protocol.speeds import Speeds

log = logging.getLogger(__name__)

_SHUN_SECONDS = 30.0
_ATTACH_SECONDS = 1.0
_MOST_DOUBLINGS = 5


class _LoadFailure(NamedTuple):
    failure: Failure
    time: float
    times: int


@dataclass(eq=False)
class Worker:
    """`link` names its data connection. A new name undoes whatever was placed on the old one."""

    capabilities: Capabilities
    control: Peer
    heard: float
    link: str = ""
    link_offered: float = 0.0
    data: Peer | None = None
    shards: tuple[ShardReport, ...] = ()
    assignment: Assign | None = None
    is_draining: bool = False
    # The last reason that a link of its was given up.
    trouble: str = ""
    faults: int = 0
    # Until when it has reason to be late: it is loading, or in a step of an old epoch.
    busy_until: float = -math.inf
    shunned_until: float = -math.inf
    load_failures: dict[Model, _LoadFailure] = field(default_factory=dict)
    steps: int = 0
    busy_seconds: float = 0.0
    answered: float = -math.inf
    gauges: dict[Model, SpeedEstimate] = field(default_factory=dict)
    # Why it could not link up with other ranks. Forgotten when another worker joins.
    rank_trouble: str = ""

    @property
    def name(self) -> str:
        return self.capabilities.name

    @property
    def patience(self) -> int:
        """Doubles with each fault: a worker that is only slow gets longer, and a broken one is tried less often."""
        return 1 << min(self.faults, _MOST_DOUBLINGS)

    def is_attaching(self, now: float) -> bool:
        """Whether its data connection is expected any moment."""
        return self.data is None and self.shunned_until <= now < self.link_offered + _ATTACH_SECONDS

    def gauge(self, model: Model, estimate: Speeds) -> SpeedEstimate:
        if model not in self.gauges:
            self.gauges[model] = SpeedEstimate.starting_at(estimate)
        return self.gauges[model]

    def report(self, epoch: str) -> ShardReport | None:
        return next((shard for shard in self.shards if shard.epoch == epoch), None)

    def held(self, model: Model) -> ShardSpec | None:
        return next((s.spec for s in self.shards if s.spec.model == model and s.state != "failed"), None)

    def supports(self, model: Model) -> bool:
        return model.architecture.family in self.capabilities.families and model.dtype in self.capabilities.dtypes

    def failed_to_load(self, model: Model, failure: Failure, now: float) -> None:
        count = self.load_failures[model].times if model in self.load_failures else 0
        self.load_failures[model] = _LoadFailure(failure, now, count + 1)

    def load_failure(self, model: Model, now: float) -> Failure | None:
        """Forgiven after a while, since a download or a full disk may have been the cause."""
        last = self.load_failures.get(model)
        return last.failure if last and now < last.time + _SHUN_SECONDS else None

    def may_fail_to_load(self, model: Model, now: float) -> bool:
        """For twice as long after each failure, nothing that works is given up for another try."""
        last = self.load_failures.get(model)
        return last is not None and now < last.time + _SHUN_SECONDS * 2 ** min(last.times, 2 * _MOST_DOUBLINGS)

    def is_trusted(self, model: Model, now: float) -> bool:
        return now >= self.shunned_until and not self.may_fail_to_load(model, now)

    def forget(self, model: Model) -> None:
        self.load_failures.pop(model, None)
        self.gauges.pop(model, None)


class WorkerRegistry:
    def __init__(self, outbox: Outbox, new_id: Callable[[], str]) -> None:
        self._outbox = outbox
        self._new_id = new_id
        # Goes up with every change that could alter a plan.
        self.version = 0
        self._by_name: dict[str, Worker] = {}
        self._by_link: dict[str, Worker] = {}
        self._by_peer: dict[Peer, Worker] = {}
        self._dismissed: dict[Peer, Dismissed] = {}
        # Control connections that were given up, and until when old heartbeats may be read from them. That outlasts
        # their closing, which can be noticed first.
        self._former: dict[Peer, float] = {}

    def __iter__(self) -> Iterator[Worker]:
        return iter(list(self._by_name.values()))

    def __len__(self) -> int:
        return len(self._by_name)

    def changed(self) -> None:
        self.version += 1

    def named(self, name: str) -> Worker | None:
        return self._by_name.get(name)

    def heartbeat(self, peer: Peer, beat: Heartbeat, now: float) -> bool:
        """Say whether it brought news. Its answer is how the worker knows that the broker is there."""
        if peer in self._dismissed:
            self._outbox.send(peer, self._dismissed[peer])
            return False
        if peer in self._former and beat.capabilities.name in self._by_name:
            return False
        worker = self._by_peer.get(peer) or self._register(peer, beat.capabilities, now)
        is_news = worker.assignment is None or list(map(_gist, beat.shards)) != list(map(_gist, worker.shards))
        worker.heard, worker.shards = now, beat.shards
        if beat.draining and not worker.is_draining:
            worker.is_draining = is_news = True
            self.changed()
        if any(shard.state == "loading" for shard in beat.shards):
            worker.busy_until = now + SILENCE_SECONDS
        if worker.assignment:
            self._outbox.send(peer, worker.assignment)
        return is_news

    def attach(self, peer: Peer, link: str) -> None:
        worker = self._by_link.get(link)
        if worker and worker.data is None and peer not in self._by_peer:
            self.changed()
            worker.data = peer
            self._by_peer[peer] = worker

    def disconnected(self, peer: Peer, now: float) -> None:
        self._dismissed.pop(peer, None)
        worker = self._by_peer.get(peer)
        if worker and peer == worker.control:
            self._remove(worker, "disconnected")
        elif worker:
            self._relink(worker, "lost its connection", now)
        if peer in self._former:
            self._former[peer] = now + SILENCE_SECONDS

    def blame(self, worker: Worker, trouble: str, now: float) -> None:
        """Its engine raised or hung. It is of use again only once the thread that computes has attached anew."""
        log.warning("worker %r %s", worker.name, trouble)
        worker.shunned_until = now + _SHUN_SECONDS * worker.patience
        worker.faults += 1
        self._relink(worker, trouble, now)

    def dismiss(self, worker: Worker, failure: Failure | None = None) -> None:
        self._dismissed[worker.control] = Dismissed(failure)
        self._outbox.send(worker.control, Dismissed(failure))
        self._remove(worker, "was replaced" if failure else "was drained")

    def expire(self, now: float) -> None:
        self._former = {peer: until for peer, until in self._former.items() if now < until}
        for worker in self:
            if now - worker.heard > SILENCE_SECONDS:
                self._remove(worker, f"was silent for {SILENCE_SECONDS:.0f} s")
            elif worker.data is None and now - worker.link_offered > SILENCE_SECONDS:
                self._relink(worker, worker.trouble, now)

    def _register(self, peer: Peer, capabilities: Capabilities, now: float) -> Worker:
        worker = Worker(capabilities, peer, now)
        earlier = self._by_name.get(worker.name)
        if earlier and earlier.capabilities.instance == capabilities.instance:
            worker.is_draining = earlier.is_draining
            self._remove(earlier, "reconnected")
        elif earlier:
            taken = WorkerError(f"Another worker joined under the name {worker.name!r}. Give each its own --name.")
            self.dismiss(earlier, Failure.of(taken))
        for other in self._by_name.values() if capabilities.can_rank else ():
            other.rank_trouble = ""
        self._former.pop(peer, None)
        self._by_name[worker.name] = self._by_peer[peer] = worker
        self._relink(worker, "", now)
        log.info("worker %r joined", worker.name)
        return worker

    def _remove(self, worker: Worker, trouble: str) -> None:
        log.info("worker %r %s", worker.name, trouble)
        self._detach(worker, trouble)
        del self._by_name[worker.name], self._by_peer[worker.control]
        self._former[worker.control] = math.inf

    def _relink(self, worker: Worker, trouble: str, now: float) -> None:
        self._detach(worker, trouble)
        worker.link, worker.link_offered = self._new_id(), now
        self._by_link[worker.link], worker.assignment = worker, None

    def _detach(self, worker: Worker, trouble: str) -> None:
        if worker.data is not None:
            del self._by_peer[worker.data]
        self._by_link.pop(worker.link, None)
        self.changed()
        worker.data, worker.link, worker.trouble = None, "", trouble


def _gist(shard: ShardReport) -> tuple[str, str, str]:
    return shard.epoch, shard.state, shard.address
