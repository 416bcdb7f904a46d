"""Engines that sample on their device: a step gives the host sampler's tokens, and so do rounds in a row."""

import subprocess
import sys
from array import array
from contextlib import closing
from itertools import accumulate

import numpy as np
import pytest

from shardctl.shared.protocol.messages import Step
from shardctl.shared.protocol.steps import Free, SampleRequest, Sampling, SamplingSetup, Span
from shardctl.worker.core.sequences import SequenceLog
from shardctl.worker.core.shard import RoundsShard, SampleTask, StepInputs
from shardctl.worker.core.stage import run_step
from shardctl.worker.engines.common.shard import HostSampledShard
from tests.engines import need
from tests.exhaustive import exhaustive
from tests.models import REFERENCE, TINY, describe
from tests.worker.engines.pipeline import load, some_tokens

# The biases make tokens repeat, so that each penalty decides some of them.
FAVOURITES = ((7, 14.0), (8, 13.5), (9, 13.0))
STREAMS = [
    Sampling(temperature=0),
    Sampling(seed=1, top_k=30, top_p=0.9),
    Sampling(seed=2, temperature=0.5, repetition_penalty=1.6, logit_bias=FAVOURITES),
    Sampling(temperature=0, frequency_penalty=1.5, presence_penalty=0.5, logit_bias=FAVOURITES),
    Sampling(temperature=0, presence_penalty=20.0, penalty_window=2, logit_bias=FAVOURITES),
]
PROMPTS = [some_tokens(length, seed=length) for length in (1, 27, 3, 2, 4)]  # one soon needs another page


class OnTheHost(HostSampledShard):
    """Another shard's logits, sampled on the host and round by round, as those of any simple engine are."""

    def __init__(self, shard):
        super().__init__(shard.spec)
        self._shard = shard
        self.free = shard.free

    def forward(self, *arguments):
        return self._shard.forward(*arguments)


@pytest.fixture(scope="module", params=["mlx", "tinygrad"])
def engine(request):
    return need(request.param)


@pytest.fixture(scope="module")
def shard(engine):
    with closing(load(describe(TINY, "f32"), engine=engine)) as shard:
        yield shard


def first_step(rounds, prompts=PROMPTS, streams=STREAMS):
    ends = list(accumulate(map(len, prompts)))
    return Step(
        epoch=1,
        id=1,
        spans=tuple(Span(handle, 0, len(prompt)) for handle, prompt in enumerate(prompts)),
        tokens=array("i", [token for prompt in prompts for token in prompt]).tobytes(),
        sampling_setups=tuple(
            SamplingSetup(handle, sampling, len(prompts[handle]), top_logprobs=handle % 3)
            for handle, sampling in enumerate(streams)
        ),
        sample_requests=tuple(SampleRequest(handle, end - 1, len(prompts[handle])) for handle, end in enumerate(ends)),
        rounds=rounds,
    )


def decode(shard, rounds_of_steps):
    """The samples of all streams, round after round."""
    log, samples, step = SequenceLog(), [], first_step(rounds_of_steps[0])
    for rounds in (*rounds_of_steps[1:], 1):
        samples += run_step(shard, shard.spec, log, step, b"").samples
        lengths = [len(prompt) + len(samples) // len(PROMPTS) for prompt in PROMPTS]
        step = Step(
            epoch=1,
            id=2,
            spans=tuple(Span(handle, length - 1, 1) for handle, length in enumerate(lengths)),
            tokens=array("i", [sample.token for sample in samples[-len(PROMPTS) :]]).tobytes(),
            sample_requests=tuple(SampleRequest(handle, handle, length) for handle, length in enumerate(lengths)),
            rounds=rounds,
        )
    run_step(shard, shard.spec, log, Step(epoch=1, id=3, operations=tuple(map(Free, range(len(PROMPTS))))), b"")
    return samples


def assert_rounds_change_nothing(shard):
    assert isinstance(shard, RoundsShard)
    in_a_row = decode(shard, [10, 3])
    assert in_a_row == decode(shard, [1] * 13)
    for found, expected in zip(in_a_row, decode(OnTheHost(shard), [10, 3]), strict=True):
        assert (found.token, found.logprob) == (expected.token, pytest.approx(expected.logprob, abs=1e-5))
        assert dict(found.top) == pytest.approx(dict(expected.top), abs=1e-5)


def test_rounds_in_a_row_give_the_tokens_of_single_steps_and_of_the_host(shard):
    assert_rounds_change_nothing(shard)


@exhaustive
@pytest.mark.parametrize("family", ["gemma4_text", "qwen3_5_text"])
def test_rounds_with_bounded_state(engine, family):
    """As a draft model is given."""
    with closing(load(describe(REFERENCE / "tiny" / family, "f32"), engine=engine)) as shard:
        assert_rounds_change_nothing(shard)


def test_a_round_that_gives_no_token_fails_the_step(shard):
    hopeless = Sampling(logit_bias=tuple((token, -np.inf) for token in range(shard.spec.model.architecture.vocabulary)))
    with pytest.raises(ValueError, match="Every token is ruled out at position 2"):
        run_step(shard, shard.spec, SequenceLog(), first_step(3, [[1, 2]], [hopeless]), b"")
    shard.free(0)


@pytest.mark.parametrize("task", [SampleTask(0, 1, given=9999), SampleTask(0, 1, Sampling(logit_bias=((-1, 1.0),)))])
def test_a_token_outside_the_vocabulary_is_refused_before_anything_changes(shard, task):
    with pytest.raises(ValueError, match="outside the vocabulary"):
        shard.step(StepInputs([Span(0, 0, 1)], np.int32([1]), sample_tasks=[task]))
    assert not shard.lengths()


@exhaustive
def test_a_worker_samples_without_numba(engine, request):
    program = f"""
import sys
import shardctl.worker.server
from tests.worker.engines.test_rounds import TINY, decode, describe, load
print(len(decode(load(describe(TINY, "f32"), engine="{engine}"), [2])), "numba" in sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=request.config.rootpath, text=True)
    assert printed.split() == ["10", "False"]
