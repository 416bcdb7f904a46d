"""Random cases for a sampler on a device, and its comparison with the host's."""

import math
import re

import numpy as np
import pytest
from msgspec.structs import replace

from shardctl.shared.protocol.steps import Sampling
from shardctl.worker.core.shard import SampleTask
from shardctl.worker.sampling import host_sampler

LONGEST_HISTORY = 300
_ROUNDING = 1e-6  # eight units in the last place of a float32
_ROUNDING_OF_SUMS = 1e-5


def one_of(rng, *values):
    return values[int(rng.random() * len(values))]


def random_logits(rng, vocabulary):
    normal = rng.standard_normal(vocabulary)
    logits = normal * one_of(rng, 0.1, 1, 3, 8) + one_of(rng, 0, 0, -40, 25)
    match rng.integers(12):
        case 0:  # ties everywhere, also of 0.0 and -0.0
            logits = np.round(normal * one_of(rng, 0.3, 2))
        case 1:
            logits = np.full(vocabulary, logits[0])
        case 2:  # as a language model's
            logits[rng.integers(vocabulary, size=5)] += 12
        case 3:
            logits[1:][rng.random(vocabulary - 1) < one_of(rng, 0.5, 0.99)] = -np.inf
        case 4:
            logits = np.clip(normal * one_of(rng, 1e4, 1e30, 2e38), -3.4e38, 3.4e38)
        case 5:
            logits = np.sort(logits)[:: one_of(rng, 1, -1)]
    return logits.astype(np.float32)


def random_task(rng, logits, row):
    vocabulary = len(logits)
    likely = np.argsort(-logits)[:12]

    def sometimes(chance, *values, otherwise=None):
        return one_of(rng, *values) if rng.random() < chance else otherwise

    def tokens(count):
        anywhere = rng.integers(vocabulary, size=count)
        return np.where(rng.random(count) < 0.5, likely[anywhere % len(likely)], anywhere)

    biases = [(int(token), sometimes(0.2, -100.0, 100.0, otherwise=rng.normal() * 3)) for token in tokens(9)]
    sampling = Sampling(
        seed=int(rng.integers(-(2**63), 2**63)),
        temperature=sometimes(0.8, 0.0, 0.0, 5e-324, 1e-6, 0.3, 0.7, 0.7, 1.5, 100.0, otherwise=1.0),
        top_p=sometimes(0.5, 1e-9, 0.1, 0.5, 0.9, 0.95, rng.random(), otherwise=1.0),
        top_k=sometimes(0.5, 1, 2, 20, 40, 300, vocabulary - 1, 2**40, int(rng.integers(vocabulary)), otherwise=0),
        min_p=sometimes(0.3, 1e-4, 0.05, 0.5, 1.0, otherwise=0.0),
        repetition_penalty=sometimes(0.3, 0.01, 0.8, 1.1, 2.0, 100.0, otherwise=1.0),
        presence_penalty=sometimes(0.2, -2.0, 0.5, 2.0, otherwise=0.0),
        frequency_penalty=sometimes(0.2, -0.25, 0.37, 2.0, otherwise=0.0),
        penalty_window=sometimes(0.4, 0, 1, 5, 64, 2**31 - 1),
        logit_bias=sometimes(0.25, tuple(biases), otherwise=()),
    )
    allowed = rng.random(vocabulary) < one_of(rng, 0.001, 0.1, 0.9)
    allowed[one_of(rng, *likely[logits[likely] > -np.inf])] = True
    mask = np.packbits(allowed, bitorder="little").tobytes()
    length = int(rng.integers(one_of(rng, 8, LONGEST_HISTORY)))
    return SampleTask(
        row=row,
        position=int(rng.integers(2**17)),
        sampling=sampling,
        given=sometimes(0.05, int(rng.integers(vocabulary))),
        history=tokens(length).astype("<i4").tobytes() if sampling.needs_history else b"",
        prompt_length=int(rng.integers(length + 2)),
        top_logprobs=sometimes(0.2, 1, 5, 20, otherwise=0),
        mask=sometimes(0.2, mask, mask.rstrip(b"\0"), mask + b"\xff" * 300, otherwise=b""),
    )


def is_near_tie(logits, task, expected, token):
    """Whether the host's sampler itself gives `token`, once a single number is changed by a rounding error.

    That number is top-p, min-p, or the logit of one of the two tokens. Equal logits move together, so an exact tie
    that is broken the wrong way is no near tie.
    """
    sampling = task.sampling
    variants = []
    for factor in (1 - _ROUNDING_OF_SUMS, 1 + _ROUNDING_OF_SUMS):
        variants.append((logits, replace(sampling, min_p=sampling.min_p * factor)))
        if sampling.top_p < 1:
            variants.append((logits, replace(sampling, top_p=sampling.top_p * factor)))
    for moved in (token, expected):
        for sign in (1, -1):
            nudged = logits.copy()
            nudged[logits == logits[moved]] += (
                sign * _ROUNDING * max(abs(float(logits[moved])), sampling.temperature, 1)
            )
            variants.append((nudged, sampling))
    return any(
        host_sampler.sample(row[None], [task._replace(sampling=each)])[0].token == token for row, each in variants
    )


def count_near_ties(sample, vocabulary, cases, rows):
    """Fails at any other difference between `sample` and the host's sampler. Batches have up to so many rows."""
    rng = np.random.default_rng(vocabulary)
    near_ties = 0
    while cases:
        logits = np.array([random_logits(rng, vocabulary) for _ in range(min(rng.integers(rows) + 1, cases))])
        tasks = [random_task(rng, each, row) for row, each in enumerate(logits)]
        cases -= len(tasks)
        answers = zip(logits, tasks, host_sampler.sample(logits, tasks), sample(logits, tasks), strict=True)
        for row, task, expected, found in answers:
            if found.token != expected.token:
                assert is_near_tie(row, task, expected.token, found.token), (task, expected, found)
                near_ties += 1
                [expected] = host_sampler.sample(row[None], [task._replace(given=found.token)])
            assert [token for token, _ in found.top] == [token for token, _ in expected.top], task
            own, hosts = ([each.logprob, *(logprob for _, logprob in each.top)] for each in (found, expected))
            assert own == pytest.approx(hosts, rel=1e-6, abs=2e-5), task
    return near_ties


def assert_refuses_what_the_host_refuses(sample, vocabulary):
    """With the same words, whatever the options, and beside a row that is in order."""
    fine = np.linspace(-1, 1, vocabulary, dtype=np.float32)
    only_first = np.where(np.arange(vocabulary) == 0, fine, -np.inf)
    plain = SampleTask(1, 12)
    filtered = plain._replace(sampling=Sampling(top_k=3, top_p=0.5), top_logprobs=2)
    broken = [np.full(vocabulary, -np.inf), np.full(vocabulary, np.nan)]
    for place, value in ((0, np.nan), (vocabulary - 1, np.nan), (vocabulary // 2, np.inf), ([0, -1], [np.inf, np.nan])):
        broken.append(fine.copy())
        broken[-1][place] = value
    tasks = plain, filtered, plain._replace(sampling=Sampling(temperature=0), mask=b"\2"), plain._replace(given=1)
    cases = [(logits, task) for logits in broken for task in tasks] + [
        (fine, filtered._replace(mask=b"\0")),
        (only_first, plain._replace(mask=b"\2")),
        (only_first, plain._replace(sampling=Sampling(temperature=0, logit_bias=((0, -math.inf),)))),
    ]
    for logits, task in cases:
        arguments = np.array([fine, logits], np.float32), [SampleTask(0, 3), task]
        with pytest.raises(ValueError, match="position 12") as on_host:
            host_sampler.sample(*arguments)
        with pytest.raises(ValueError, match=re.escape(str(on_host.value))):
            sample(*arguments)
