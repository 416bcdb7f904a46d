"""The sampler on the device, against the host's."""

from contextlib import closing

import numpy as np
import pytest

from shardctl.shared.protocol.messages import Step
from shardctl.shared.protocol.steps import SampleRequest, Sampling, Span
from shardctl.worker.core.sequences import SequenceLog
from shardctl.worker.core.stage import run_step
from tests.exhaustive import exhaustive, matrix
from tests.models import TINY, describe
from tests.worker.engines.mlx.test_admitted_families import write_random
from tests.worker.engines.pipeline import load
from tests.worker.engines.test_rounds import assert_rounds_change_nothing, first_step
from tests.worker.sampling.comparison import assert_refuses_what_the_host_refuses, count_near_ties

mx = pytest.importorskip("mlx.core", exc_type=ImportError)
sampler = pytest.importorskip("shardctl.worker.engines.mlx.sampling.sampler", exc_type=ImportError)


def sample(logits, tasks):
    return sampler.Picks(mx.array(logits), tasks).read()


@matrix(("vocabulary", "cases"), [(1003, 1000), (7, 2000), (300, 6800), (5000, 200), (128_256, 6)])
def test_it_picks_the_hosts_tokens(vocabulary, cases):
    assert count_near_ties(sample, vocabulary, cases, rows=8) <= 1 + cases // 1000


def test_logits_that_are_no_distribution_give_no_token():
    assert_refuses_what_the_host_refuses(sample, 300)


@exhaustive
def test_rounds_of_a_delegated_family(tmp_path):
    write_random("cohere", tmp_path)
    with closing(load(describe(tmp_path, "f32"), engine="mlx")) as shard:
        assert_rounds_change_nothing(shard)


def test_rounds_write_their_tokens_in_place():
    """MLX would copy a cache that an unfinished round still reads."""

    def addresses():
        return [np.asarray(pages.array).ctypes.data for pages in shard._open().cache._states[0].pages.values()]

    with closing(load(describe(TINY, "f16"), engine="mlx")) as shard:
        log = SequenceLog()
        run_step(shard, shard.spec, log, first_step(1, [[1, 2]], [Sampling()]), b"")
        before = addresses()
        requests = (SampleRequest(0, 0, 3),)
        step = Step(epoch=1, id=2, spans=(Span(0, 2, 1),), tokens=bytes(4), sample_requests=requests, rounds=8)
        run_step(shard, shard.spec, log, step, b"")
        assert addresses() == before
