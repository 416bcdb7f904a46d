"""The workers that are present, and their connections."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator

from shardctl.broker.core.outbox import Outbox, Peer
from shardctl.broker.core.workers.worker import Worker
from shardctl.shared.errors import Failure, WorkerError
from shardctl.shared.net.heartbeat import SILENCE_SECONDS
from shardctl.shared.protocol.messages import Capabilities, Dismissed, Heartbeat, ShardReport

log = logging.getLogger(__name__)


class WorkerRegistry:
    """The workers that are present, by name and by connection. A heartbeat adds one, and silence removes it."""

    def __init__(self, outbox: Outbox, new_id: Callable[[], str]) -> None:
        self.version = 0  # goes up with every change that could alter a plan
        self._outbox = outbox
        self._new_id = new_id
        self._by_name: dict[str, Worker] = {}
        self._by_link: dict[str, Worker] = {}
        self._by_peer: dict[Peer, Worker] = {}  # by both of its connections
        self._dismissed: dict[Peer, Dismissed] = {}  # repeated at each heartbeat, until the worker has gone
        # Control connections that were given up, and until when old heartbeats may be read from them. That outlasts
        # their closing, which can be noticed first.
        self._former_peers: dict[Peer, float] = {}

    def __iter__(self) -> Iterator[Worker]:
        return iter(list(self._by_name.values()))

    def __len__(self) -> int:
        return len(self._by_name)

    def named(self, name: str) -> Worker | None:
        return self._by_name.get(name)

    def invalidate_plans(self) -> None:
        self.version += 1

    def heartbeat(self, peer: Peer, heartbeat: Heartbeat, now: float) -> bool:
        """Return whether it brought news. The answer to it is how the worker knows that the broker is there."""
        if peer in self._dismissed:
            self._outbox.send(peer, self._dismissed[peer])
            return False
        if peer in self._former_peers and heartbeat.capabilities.name in self._by_name:
            return False  # a late one, which must not oust the worker that has the name now
        worker = self._by_peer.get(peer) or self._register(peer, heartbeat.capabilities, now)
        is_news = worker.assignment is None or _without_progress(heartbeat.shards) != _without_progress(worker.shards)
        worker.record_heartbeat(heartbeat.shards, now)
        if heartbeat.draining and not worker.is_draining:
            self.drain(worker)
            is_news = True
        if worker.assignment:
            self._outbox.send(peer, worker.assignment)
        return is_news

    def attach(self, peer: Peer, link: str) -> None:
        """Take `peer` as the data connection of the worker that was offered `link`."""
        worker = self._by_link.get(link)
        if worker and worker.data is None and peer not in self._by_peer:
            worker.attach(peer)
            self._by_peer[peer] = worker
            self.invalidate_plans()

    def disconnected(self, peer: Peer, now: float) -> None:
        self._dismissed.pop(peer, None)
        worker = self._by_peer.get(peer)
        if worker and peer == worker.control:
            self._remove(worker, "disconnected")
        elif worker:
            self._relink(worker, "lost its connection", now)
        if peer in self._former_peers:
            self._former_peers[peer] = now + SILENCE_SECONDS

    def drain(self, worker: Worker) -> None:
        worker.start_draining()
        self.invalidate_plans()

    def blame(self, worker: Worker, reason: str, now: float) -> None:
        """Its engine raised or hung. It is of use again only once the thread that computes has attached anew."""
        log.warning("worker %r %s", worker.name, reason)
        worker.record_fault(now)
        self._relink(worker, reason, now)

    def dismiss(self, worker: Worker, failure: Failure | None = None) -> None:
        """Tell a worker to exit: it has been drained, or else `failure` says why."""
        dismissed = Dismissed(failure)
        self._dismissed[worker.control] = dismissed
        self._outbox.send(worker.control, dismissed)
        self._remove(worker, "was replaced" if failure else "was drained")

    def expire(self, now: float) -> None:
        """Remove the workers that have fallen silent, and offer a new link to those that have not attached."""
        self._former_peers = {peer: until for peer, until in self._former_peers.items() if now < until}
        for worker in self:
            if now - worker.last_heard_at > SILENCE_SECONDS:
                self._remove(worker, f"was silent for {SILENCE_SECONDS:.0f} s")
            elif worker.data is None and now - worker.link_offered_at > SILENCE_SECONDS:
                self._relink(worker, worker.unlink_reason, now)

    def _register(self, peer: Peer, capabilities: Capabilities, now: float) -> Worker:
        worker = Worker(capabilities, peer, now)
        earlier = self._by_name.get(worker.name)
        if earlier and earlier.capabilities.instance == capabilities.instance:
            if earlier.is_draining:
                worker.start_draining()
            self._remove(earlier, "reconnected")
        elif earlier:
            taken = WorkerError(f"Another worker joined under the name {worker.name!r}. Give each its own --name.")
            self.dismiss(earlier, Failure.of(taken))
        if capabilities.support.slicing:  # the others may be able to link up with this one
            for other in self._by_name.values():
                other.forget_rank_link_failure()
        self._former_peers.pop(peer, None)
        self._by_name[worker.name] = worker
        self._by_peer[peer] = worker
        self._relink(worker, "", now)
        log.info("worker %r joined", worker.name)
        return worker

    def _remove(self, worker: Worker, reason: str) -> None:
        log.info("worker %r %s", worker.name, reason)
        self._unlink(worker, reason)
        del self._by_name[worker.name]
        del self._by_peer[worker.control]
        self._former_peers[worker.control] = math.inf

    def _relink(self, worker: Worker, reason: str, now: float) -> None:
        self._unlink(worker, reason)
        worker.offer_link(self._new_id(), now)
        self._by_link[worker.link] = worker

    def _unlink(self, worker: Worker, reason: str) -> None:
        if worker.data is not None:
            del self._by_peer[worker.data]
        self._by_link.pop(worker.link, None)
        worker.unlink(reason)
        self.invalidate_plans()


def _without_progress(shards: Iterable[ShardReport]) -> list[tuple[str, str, str]]:
    """The parts of the reports that decisions depend on."""
    return [(shard.epoch, shard.state, shard.address) for shard in shards]
