"""Shards of one model, chained in this process."""

import itertools
from functools import partial

import numpy as np

from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.models.support import Limits
from shardctl.shared.protocol.steps import Span
from shardctl.worker.engines import create_engine
from shardctl.worker.engines.common.pictures import NO_PICTURES
from shardctl.worker.weights.checkpoint import Checkpoint
from tests.worker.engines.ranks import Ranks


def load(model, start=0, end=None, engine="cpu", threads=1, on_progress=lambda _: None, limits=Limits(), device=None):
    spec = ShardSpec(model, start, model.architecture.layer_count if end is None else end, limits=limits)
    return create_engine(engine, device, threads).load(spec, Checkpoint(model.source, on_progress), on_progress, None)


def some_tokens(count, seed=0):
    return [(seed * 101 + index * index * 7 + index * 31 + 5) % 256 for index in range(count)]


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


def follow(pipeline, *cases):
    """Feed the references' own tokens. Return the errors in logprob, and the margins where another token would win."""
    errors, overturned = [], []
    for handle, case in enumerate(cases):
        *earlier, token = case["prompt_ids"]
        pipeline.prefill(handle, earlier)
        for expected, logprob, margin in zip(case["tokens"], case["logprobs"], case["margins"], strict=True):
            logprobs = log_softmax(pipeline.step({handle: [token]})[0])
            errors.append(abs(logprobs[expected] - logprob))
            overturned.append(0 if logprobs.argmax() == expected else margin)
            token = expected
    return errors, overturned


class Pipeline:
    def __init__(self, model, cuts=(), ranks=1, **options):
        edges = [0, *cuts, model.architecture.layer_count]
        make = load if ranks == 1 else partial(Ranks, ranks=ranks)
        self.shards = [make(model, start, end, **options) for start, end in itertools.pairwise(edges)]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.each("close")

    def each(self, method, *arguments):
        for shard in self.shards:
            getattr(shard, method)(*arguments)

    def step(self, tokens, logit_rows=None, pictures=NO_PICTURES):
        """Append `tokens[handle]` to each sequence. Return the logits of every row, unless told which."""
        lengths = self.shards[0].lengths()
        spans = [Span(handle, lengths.get(handle, 0), len(ids)) for handle, ids in tokens.items()]
        values = all_ids = np.array([token for ids in tokens.values() for token in ids], np.int32)
        logit_rows = range(len(values)) if logit_rows is None else logit_rows
        for shard in self.shards:
            values = shard.forward(spans, values, logit_rows, all_ids, pictures)
        return values.copy()

    def feed(self, handle, tokens, chunk=64):
        """Return the logits after each token."""
        return np.concatenate([self.step({handle: tokens[at : at + chunk]}) for at in range(0, len(tokens), chunk)])

    def prefill(self, handle, tokens):
        most = Limits().step_tokens
        for at in range(0, len(tokens), most):
            self.step({handle: tokens[at : at + most]}, [])
