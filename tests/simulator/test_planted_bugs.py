"""The simulator must catch each of these. A bug is an edit to the source of one function of the real cores."""

import inspect
import textwrap

import pytest

from shardctl.broker.core.broker import Broker
from shardctl.broker.core.pictures.prompt_pictures import PromptPictures
from shardctl.broker.core.placement.lifecycle import Lifecycle
from shardctl.broker.core.placement.replica_set import ReplicaSet
from shardctl.broker.core.serving.clients import ClientRegistry
from shardctl.broker.core.serving.draft_scheduler import DraftScheduler
from shardctl.broker.core.serving.kv_pool import KvPool
from shardctl.broker.core.serving.kv_sequence import KvSequence
from shardctl.broker.core.serving.pipeline import Pipeline
from shardctl.broker.core.serving.prefix_cache import PrefixCache
from shardctl.broker.core.serving.request import EventStream, Request
from shardctl.broker.core.serving.routing import RequestRouter
from shardctl.broker.core.serving.scheduler import Scheduler
from shardctl.broker.core.serving.snapshots import SnapshotLedger
from shardctl.broker.core.serving.step import ScheduledStep
from shardctl.broker.core.speculation.guide import Guide
from shardctl.broker.core.workers import watchdog
from shardctl.broker.core.workers.registry import WorkerRegistry
from shardctl.broker.text.prompts import PromptReader
from shardctl.client.core.generation import Generation
from shardctl.client.core.session import Session
from shardctl.worker.core.sequences import SequenceLog
from shardctl.worker.core.slots import ShardSlots
from shardctl.worker.core.stage import apply_operation
from tests.exhaustive import matrix
from tests.simulator.engine import ToyShard
from tests.simulator.run import SeedError, run_seed
from tests.simulator.test_seeds import SEEDS

BUGS = {
    "accept a result from a stale epoch": (
        Broker._on_step_done,
        "self._cluster.pipelines.get(done.epoch)",
        "next((p for p in self._cluster.pipelines.values() if p.find_rank(peer)), None)",
    ),
    "leave a request in the pool that it moves from": (
        RequestRouter.route,
        "earlier.remove(request)",
        "del earlier.requests[request]",
    ),
    "stay ready without a pipeline": (ReplicaSet.stop, "self._on_change(reason, now)", "pass"),
    "leave a failover out of the log": (
        Lifecycle.transition,
        "self.transitions.append(entry)",
        "to == 'recovering' or self.transitions.append(entry)",
    ),
    "accept a result for an old handle": (Scheduler.record, "pool.running.get(request) is not sequence", "False"),
    "cache above confirmed": (KvPool._keep, "request.cache_key(length)", "request.tokens[:]"),
    "skip the Free of a cancelled request": (KvPool.remove, "self._emit(Free(sequence.handle))", "pass"),
    "skip the Truncate of a preempted request": (KvPool._keep, "length < sequence.scheduled:", "False:"),
    "use a handle again": (KvPool._admit, "next(self._handles)", "next(self._handles) % 4"),
    "leave no token to compute after a cache hit": (KvPool._start, "request.reported - 1", "request.reported"),
    "forget that a fork's parent takes room": (PrefixCache.fork, "room - len(held)", "room"),
    "leave generated tokens out of the history": (
        SequenceLog.task_for,
        "[: request.position]",
        "[: setup.prompt_length]",
    ),
    "fork a sequence without its history": (SequenceLog.apply, "self._tokens[parent][:length]", "array('i')"),
    "go by the limits of the first stage alone": (
        Pipeline.__init__,
        "for stage in planned for",
        "for stage in planned[:1] for",
    ),
    "drop an event that is not acknowledged": (EventStream.acknowledge, "index < received", "index <= received"),
    "drop replay": (ClientRegistry.acknowledge, "Acked(tuple(replayed))", "Acked()"),
    "never end a lease": (ClientRegistry.expire_leases, "self.disconnected(client.peer)", "pass"),
    "set no deadline for a step": (watchdog.blame_overdue_workers, "now > pipeline.deadline(stage)", "False"),
    "keep a replaced worker's connection": (
        WorkerRegistry._register,
        "self.dismiss(earlier, Failure.of(taken))",
        "pass",
    ),
    "resume without the stop state": (PromptReader.prepare, "text.push(token)", "pass"),
    "resume without the seed": (Generation.submission, ", seed=started.seed", ""),
    "take a replayed event twice": (Session._on_event, " or event.index < generation.received", ""),
    "keep the cache into a new epoch": (ShardSlots._slot_for, "slot.begin_epoch(epoch)", "slot.epoch = epoch"),
}
# Only a model with recurrent or sliding layers shows these.
SNAPSHOT_BUGS = {
    "match a prefix between snapshots": (
        PrefixCache._matches,
        "self._snapshots.last_cut(handle, common_length(held, tokens))",
        "common_length(held, tokens)",
    ),
    "shorten a cached sequence between snapshots": (
        PrefixCache._shorten,
        "self._snapshots.last_cut(handle, at_most)",
        "at_most",
    ),
    "keep a sequence whose end has lost its snapshot": (
        PrefixCache.shrink_snapshots,
        "len(self._entries.get(handle, ())) == snapshot.length",
        "False",
    ),
    "take a preempted request's state for that of its confirmed tokens": (
        KvPool._keep,
        "sound == sequence.scheduled",
        "sound",
    ),
    "evict no snapshot": (KvPool.balance, "self.cache.shrink_snapshots(self.state_room)", "pass"),
    "give snapshots the running requests' room": (
        KvPool.balance,
        "snapshots(self.state_room)",
        "snapshots(self._state.budget)",
    ),
    "admit beyond the budget": (KvPool._admit_next, " and self.state_room >= self._state_needed(request)", ""),
    "forget that a fork inherits snapshots": (SnapshotLedger._inherit, "self._hold(handle, snapshot)", "pass"),
    "forget a snapshot that a fork still holds": (SnapshotLedger._release, "not snapshot.holders", "True"),
    "drop no snapshot on the workers": (apply_operation, "shard.drop_snapshot(handle, length)", "pass"),
    "fork from the latest state, and not the snapshot's": (
        ToyShard._prefix,
        "snapshots.get(length, sequence)",
        "sequence",
    ),
}
# These need drafts: wrong ones, and windows that have gone stale behind them.
DRAFT_BUGS = {
    "take the samples after a wrong draft": (Request.accept, " and (was_guessed or not is_drafted)", ""),
    "take the samples of a stale window": (ScheduledStep.confirm, "not part.is_stale", "True"),
    "leave a wrong draft in the cache": (KvPool.rewind, "self._emit(Truncate(sequence.handle, length))", "pass"),
    "cut back one row too few": (KvSequence.first_wrong_row, "return start + agreed", "return start + agreed + 1"),
    "lose count of the guesses after a right one": (KvSequence.note_guesses, "del self.guesses[:]", "pass"),
    "drop the rows of a window that is not stale": (Pipeline.advance, "step.is_stale and ", "step.id % 7 == 6 and "),
    "draft past the end of an answer": (Request.horizon.fget, "self.max_length - 1", "self.max_length + 2"),
    "keep the masks after a wrong draft": (Guide.advance, "self.masks.clear()", "pass"),
    "try drafts on the answer's own grammar": (Guide._follow, "self._matcher.copy()", "self._matcher"),
    "keep the draft model's sequence of an ended answer": (
        DraftScheduler._follow_requests,
        "pool.remove(request, keep_prefix=True)",
        "pass",
    ),
}
ROLLBACK_BUGS = {
    "cut a state back between snapshots": (
        KvPool.rewind,
        "self.snapshots.last_cut(sequence.handle, at_most)",
        "at_most",
    ),
    "spare later stages rows that a snapshot needs": (Pipeline.advance, " and self.pool.snapshots.cuts_anywhere", ""),
}

# With the kind of model that shows each.
ENCODER_BUGS = {
    "let two pictures share a cache": ("causal tower", Request.cache_key, "self.pictures.put_keys(key)", "pass"),
    "rotate an answer by its position": ("causal tower", PromptPictures.rope_positions, " + self._rope_shift", ""),
    "cut a tile whose rows see each other": (
        "bidirectional tower",
        Request.whole_around,
        "model.tower and",
        "None and",
    ),
    "cut an encoder's text": ("embedding encoder", Request.whole_around, "0 < cut < self.prompt_length", "False"),
}


def plant(bug, monkeypatch):
    function, right, wrong = bug
    source, edited = inspect.getsource(function), {}
    assert source.count(right) == 1, "the code has changed: plant this bug anew"
    exec(textwrap.dedent(source.replace(right, wrong).replace("@property", "")), function.__globals__, edited)
    monkeypatch.setattr(function, "__code__", edited[function.__name__].__code__)


def assert_caught(bug, monkeypatch, **scenario):
    plant(bug, monkeypatch)
    with pytest.raises(SeedError) as caught:
        for seed in range(SEEDS):
            run_seed(seed, **scenario)
    assert not isinstance(caught.value.__cause__, NameError), "the bug was badly planted"


@matrix("bug", BUGS, quick=list(BUGS)[::3])
def test_the_simulator_catches(bug, monkeypatch):
    assert_caught(BUGS[bug], monkeypatch)


@matrix("bug", SNAPSHOT_BUGS, quick=list(SNAPSHOT_BUGS)[::3])
def test_with_bounded_state_the_simulator_catches(bug, monkeypatch):
    assert_caught(SNAPSHOT_BUGS[bug], monkeypatch, has_bounded_state=True)


@matrix("bug", DRAFT_BUGS, quick=list(DRAFT_BUGS)[::3])
def test_with_a_draft_model_the_simulator_catches(bug, monkeypatch):
    assert_caught(DRAFT_BUGS[bug], monkeypatch, has_draft_model=True)


@matrix("bug", ROLLBACK_BUGS)
def test_with_drafts_and_bounded_state_the_simulator_catches(bug, monkeypatch):
    assert_caught(ROLLBACK_BUGS[bug], monkeypatch, has_bounded_state=True, has_draft_model=True)


@matrix("bug", ENCODER_BUGS)
def test_with_pictures_or_embeddings_the_simulator_catches(bug, monkeypatch):
    kind, *edit = ENCODER_BUGS[bug]
    assert_caught(edit, monkeypatch, kind=kind)
