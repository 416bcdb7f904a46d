"""A shard of the toy model that holds its caller to every rule of the Shard protocol."""

from array import array
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np

from shardctl.shared.protocol.steps import Sample
from shardctl.worker.core.shard import StepOutputs
from shardctl.worker.engines.common.page_table import PageTable
from tests.simulator.model import POISON, cross_layers, draft_pick, pick, score
from tests.simulator.pictures import step_inputs


class MisuseError(BaseException):
    """Not an Exception, which a worker would report as a fault of its engine and recover from."""


def _require(condition, rule):
    if not condition:
        raise MisuseError(rule)


@dataclass(eq=False)
class _Snapshot:
    length: int
    states: list  # of each layer


@dataclass
class _Sequence:
    states: list  # of each layer, after the last token
    history: list = field(default_factory=list)  # `states` as it was after each token
    snapshots: dict = field(default_factory=dict)  # by length


class ToyShard:
    """`before_span` is called ahead of each span and may raise, which leaves the step half done.

    Only a full attention layer goes back in its history. Cut where there is no snapshot, any other keeps its latest
    state, and gives wrong tokens. Such a model also gets the real engines' page table, which must have room.
    """

    def __init__(self, spec, before_span):
        self.spec = spec
        self.is_closed = False
        self._before_span = before_span
        self._layers = range(spec.start, spec.end)
        self._can_go_back = [not (layer.state_per_sequence or layer.held_window) for layer in spec.layer_sizes]
        self._cache = {}  # by handle
        self._must_free = None
        self._bounded_state = spec.model.bounded_state
        self._pages = PageTable(spec, _copy_nothing, _copy_nothing) if self._bounded_state.exists else None

    def step(self, inputs):
        self._check_usable()
        spans, limits, logit_rows = inputs.spans, self.spec.limits, [task.row for task in inputs.sample_tasks]
        given = inputs.tokens if self.spec.is_first else inputs.hidden
        values = [int(value) for value in given.ravel().tolist()]
        if self.spec.tower:
            values = step_inputs(inputs, self.spec.tower)
        rows = sum(span.count for span in spans)
        _require(len(values) == len(inputs.tokens) == rows, "the inputs do not match the spans")
        _require(rows <= limits.step_tokens, f"{rows} tokens in a step")
        _require(len(logit_rows) <= limits.sampled_rows, f"{len(logit_rows)} rows of logits")
        _require(logit_rows == sorted(set(logit_rows)), "the logit rows do not ascend")
        _require(all(row < rows for row in logit_rows), "a logit row is outside the step")
        _require(len({span.handle for span in spans}) == len(spans), "a sequence has two spans in a step")
        _require(len(inputs.pool_requests) <= limits.sampled_rows, f"{len(inputs.pool_requests)} vectors")
        if self.spec.model.architecture.is_encoder:
            pooled = [request.span for request in inputs.pool_requests]
            _require(pooled == list(range(len(spans))) and not any(span.start for span in spans), "a text is cut")
        outputs = []
        for span in spans:
            self._before_span()
            outputs += self._extend(span, values[len(outputs) : len(outputs) + span.count])
        _require(self._fits(), "the KV cache overflows")
        if self._bounded_state.exists:
            _require(self._bounded_bytes() <= self._bounded_state.budget, "the bounded state is over its budget")
        self._on_pages(PageTable.extend, spans)
        if self.spec.is_last and self.spec.model.architecture.pooling:
            ends = list(accumulate(span.count for span in spans))
            return StepOutputs(np.array([outputs[ends[each.span] - 1] for each in inputs.pool_requests], "<f4"))
        if self.spec.is_last:
            is_draft = bool(self.spec.model.drafts_for)
            return StepOutputs(samples=[_sample(outputs[task.row], task, is_draft) for task in inputs.sample_tasks])
        return StepOutputs(hidden=np.array(outputs, "<f4").reshape(-1, 1))

    def fork(self, handle, parent, length):
        self._check_usable()
        _require(handle not in self._cache, f"a fork onto {handle}, which exists")
        _require(length > 0, "a fork of no tokens")
        self._cache[handle] = self._prefix(parent, length)
        self._on_pages(PageTable.fork, handle, parent, length)
        if not self._fits():
            self._must_free = parent

    def truncate(self, handle, length):
        self._check_usable()
        self._cache[handle] = self._prefix(handle, length)
        self._on_pages(PageTable.truncate, handle, length)

    def free(self, handle):
        if handle == self._must_free:
            self._must_free = None
        self._check_usable()
        self._held(handle)
        del self._cache[handle]
        if self._pages and handle in self._pages.lengths:  # a step that was left half done gave it none
            self._on_pages(PageTable.free, handle)

    def snapshot(self, handle, length):
        self._check_usable()
        _require(self._bounded_state.exists, "a snapshot of a model that needs none")
        sequence = self._held(handle)
        sequence.snapshots[length] = _Snapshot(length, sequence.states)
        self._on_pages(PageTable.snapshot, handle, length)

    def drop_snapshot(self, handle, length):
        self._check_usable()
        _require(self._held(handle).snapshots.pop(length, None), f"{handle} has no snapshot at {length}")
        self._on_pages(PageTable.drop_snapshot, handle, length)

    def lengths(self):
        self._check_usable()
        return {handle: len(sequence.history) for handle, sequence in self._cache.items()}

    def snapshot_lengths(self, handle):
        return sorted(self._held(handle).snapshots)

    def close(self):
        self._check_usable()
        self.is_closed = True

    def _extend(self, span, values):
        if self.spec.is_first and POISON in values:
            raise FloatingPointError("poisoned")
        if not span.start:
            self._cache.setdefault(span.handle, _Sequence([0] * len(self._layers)))
        sequence = self._held(span.handle)
        history = sequence.history
        _require(span.count and span.start == len(history), f"{span} does not continue {len(history)} tokens")
        _require(span.start + span.count <= self.spec.model.context, f"{span} passes the context")
        for value in values:
            sequence.states = cross_layers(self._layers, sequence.states, value)
            history.append(sequence.states)
        return [states[-1] for states in history[span.start :]]

    def _prefix(self, handle, length):
        sequence = self._held(handle)
        _require(length <= len(sequence.history), f"{handle} does not have {length} tokens")
        if not length:
            return _Sequence([0] * len(self._layers))
        snapshots = {at: snapshot for at, snapshot in sequence.snapshots.items() if at <= length}
        restored = snapshots.get(length, sequence).states
        layers = zip(self._can_go_back, sequence.history[length - 1], restored, strict=True)
        states = [earlier if can_go_back else bounded for can_go_back, earlier, bounded in layers]
        return _Sequence(states, sequence.history[:length], snapshots)

    def _on_pages(self, method, *arguments):
        if self._pages:
            try:
                method(self._pages, *arguments)
            except ValueError as error:
                raise MisuseError(str(error)) from None

    def _bounded_bytes(self):
        sequences = self._cache.values()
        snapshots = {snapshot for sequence in sequences for snapshot in sequence.snapshots.values()}
        own_states = [len(each.history) for each in sequences if len(each.history) not in each.snapshots]
        return sum(map(self._bounded_state.charge, [*own_states, *(snapshot.length for snapshot in snapshots)]))

    def _held(self, handle):
        _require(handle in self._cache, f"there is no sequence {handle}")
        return self._cache[handle]

    def _fits(self):
        tokens = sum(len(sequence.history) for sequence in self._cache.values())
        return len(self._cache) <= self.spec.limits.sequences and tokens <= self.spec.model.kv_tokens

    def _check_usable(self):
        _require(not self.is_closed, "the shard is closed")
        _require(self._must_free is None, "a fork overflows the KV cache")


def _copy_nothing(*_):
    pass


def _sample(state, task, is_draft):
    token = task.given
    if token is None:
        mask = int.from_bytes(task.mask, "little")
        allowed = [token for token in range(mask.bit_length()) if mask >> token & 1]
        token = pick(state, task.sampling.seed, task.position, array("i", task.history), task.prompt_length, allowed)
    if is_draft:
        token = draft_pick(state, token)
    return Sample(token, *score(state, token, task.top_logprobs))
