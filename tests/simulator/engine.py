"""A shard of the toy model that holds its caller to every rule of the Shard protocol."""

from array import array

import numpy as np

from shardctl.shared.protocol.steps import Sample
from shardctl.worker.core.shard import StepOutputs
from tests.simulator.model import POISON, cross_layers, pick, score


class MisuseError(BaseException):
    """Not an Exception, which a worker would report as a fault of its engine and recover from."""


def _require(condition, rule):
    if not condition:
        raise MisuseError(rule)


class ToyShard:
    """`before_span` is called ahead of each span and may raise, which leaves the step half done."""

    def __init__(self, spec, before_span):
        self.spec = spec
        self.is_closed = False
        self._before_span = before_span
        self._layers = range(spec.start, spec.end)
        self._cache = {}  # by handle: for each position, the state of each layer
        self._must_free = None

    def step(self, inputs):
        self._check_usable()
        spans, limits, logit_rows = inputs.spans, self.spec.limits, [task.row for task in inputs.sample_tasks]
        given = inputs.tokens if self.spec.is_first else inputs.hidden
        values = [int(value) for value in given.ravel().tolist()]
        rows = sum(span.count for span in spans)
        _require(len(values) == len(inputs.tokens) == rows, "the inputs do not match the spans")
        _require(rows <= limits.step_tokens, f"{rows} tokens in a step")
        _require(len(logit_rows) <= limits.sampled_rows, f"{len(logit_rows)} rows of logits")
        _require(logit_rows == sorted(set(logit_rows)), "the logit rows do not ascend")
        _require(all(row < rows for row in logit_rows), "a logit row is outside the step")
        _require(len({span.handle for span in spans}) == len(spans), "a sequence has two spans in a step")
        outputs = []
        for span in spans:
            self._before_span()
            outputs += self._extend(span, values[len(outputs) : len(outputs) + span.count])
        _require(self._fits(), "the KV cache overflows")
        if self.spec.is_last:
            return StepOutputs(samples=[_sample(outputs[task.row], task) for task in inputs.sample_tasks])
        return StepOutputs(hidden=np.array(outputs, "<f4").reshape(-1, 1))

    def fork(self, handle, parent, length):
        self._check_usable()
        _require(handle not in self._cache, f"a fork onto {handle}, which exists")
        _require(0 < length <= len(self._held(parent)), f"a fork of {length} tokens, which {parent} does not have")
        self._cache[handle] = self._cache[parent][:length]
        if not self._fits():
            self._must_free = parent

    def truncate(self, handle, length):
        self._check_usable()
        _require(length <= len(self._held(handle)), f"{handle} is truncated to more than it has")
        del self._cache[handle][length:]

    def free(self, handle):
        if handle == self._must_free:
            self._must_free = None
        self._check_usable()
        self._held(handle)
        del self._cache[handle]

    def lengths(self):
        self._check_usable()
        return {handle: len(states) for handle, states in self._cache.items()}

    def close(self):
        self._check_usable()
        self.is_closed = True

    def _extend(self, span, values):
        if self.spec.is_first and POISON in values:
            raise FloatingPointError("poisoned")
        held = self._held(span.handle) if span.start else self._cache.setdefault(span.handle, [])
        _require(span.count and span.start == len(held), f"{span} does not continue {len(held)} tokens")
        _require(span.start + span.count <= self.spec.model.context, f"{span} passes the context")
        states = held[-1] if held else [0] * len(self._layers)
        for value in values:
            states = cross_layers(self._layers, states, value)
            held.append(states)
        return [states[-1] for states in held[span.start :]]

    def _held(self, handle):
        _require(handle in self._cache, f"there is no sequence {handle}")
        return self._cache[handle]

    def _fits(self):
        tokens = sum(map(len, self._cache.values()))
        return len(self._cache) <= self.spec.limits.sequences and tokens <= self.spec.model.kv_tokens

    def _check_usable(self):
        _require(not self.is_closed, "the shard is closed")
        _require(self._must_free is None, "a fork overflows the KV cache")


def _sample(state, task):
    token = task.given
    if token is None:
        token = pick(state, task.sampling.seed, task.position, array("i", task.history), task.prompt_length)
    return Sample(token, *score(state, token, task.top_logprobs))
