"""The sampler on the device, against the host's."""

from contextlib import closing

import numpy as np
import pytest

from shardctl.shared.models.support import Limits
from shardctl.shared.protocol.steps import Sampling, Span
from shardctl.worker.core.sequences import SequenceLog
from shardctl.worker.core.shard import SampleTask, StepInputs
from shardctl.worker.core.stage import run_step
from tests.exhaustive import exhaustive, matrix, needs_device
from tests.models import TINY, describe
from tests.worker.engines.pipeline import load
from tests.worker.engines.test_rounds import assert_rounds_change_nothing, first_step
from tests.worker.sampling.comparison import LONGEST_HISTORY, assert_refuses_what_the_host_refuses, count_near_ties

ROWS = 16


def sampler_on(device, vocabulary):
    """A function like the host's `sample`."""
    from shardctl.worker.engines.tinygrad.language import FLOAT, DeviceProgram, Scratch
    from shardctl.worker.engines.tinygrad.memory import Packet, allocate, write
    from shardctl.worker.engines.tinygrad.sampling.sampler import DeviceSampler, TaskTable

    sampler = DeviceSampler(device, vocabulary, ROWS, LONGEST_HISTORY)
    packet = Packet(device)
    table = TaskTable(sampler, packet, ROWS)
    on_device = allocate(device, FLOAT, ROWS, vocabulary)
    program = DeviceProgram(lambda: table.sample(on_device) or [], Scratch())

    def sample(logits, tasks):
        write(on_device, logits)
        started = table.fill(tasks, [])
        packet.send()
        program()
        return sampler.read([started])

    return sample


@matrix(
    ("device", "vocabulary", "cases"),
    [
        ("CPU", 1003, 1500),
        ("CPU", 7, 2000),
        ("CPU", 300, 6000),
        ("CPU", 5000, 500),
        ("CPU", 128_256, 12),
        ("CUDA", 300, 200),
        ("CUDA", 5000, 100),
        ("CUDA", 128_256, 6),
    ],
    indirect=["device"],
)
def test_it_picks_the_hosts_tokens(device, vocabulary, cases):
    assert count_near_ties(sampler_on(device, vocabulary), vocabulary, cases, ROWS) <= 1 + cases // 1000


@needs_device
@pytest.mark.parametrize("device", ["CUDA"], indirect=True)
@pytest.mark.parametrize(("vocabulary", "cases"), [(1003, 9000), (128_256, 1000)])
def test_it_picks_the_hosts_tokens_in_more_cases_than_can_be_simulated(device, vocabulary, cases):
    test_it_picks_the_hosts_tokens(device, vocabulary, cases)


@pytest.mark.parametrize(("device", "vocabulary"), [("CPU", 1003), ("CUDA", 300)], indirect=["device"])
def test_logits_that_are_no_distribution_give_no_token(device, vocabulary):
    assert_refuses_what_the_host_refuses(sampler_on(device, vocabulary), vocabulary)


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (SampleTask(0, 1, top_logprobs=21), "20 top logprobs, not 21"),
        (SampleTask(0, 1, Sampling(logit_bias=((1, 1.0),) * 1025)), "1024 biased tokens, not 1025"),
        (SampleTask(0, 1, history=bytes(4 * 9)), "8 tokens of history, not 9"),
    ],
)
def test_a_task_that_no_request_can_make_is_refused(task, message):
    from shardctl.worker.engines.tinygrad.sampling.sampler import DeviceSampler

    with pytest.raises(ValueError, match=message):
        DeviceSampler("CPU", vocabulary=10, rows=1, context=8).check(task)


@exhaustive
@pytest.mark.parametrize("device", ["CUDA"], indirect=True)
def test_what_crosses_to_a_card_and_back(device, card):
    def traffic(run):
        card.counts.clear()
        run()
        counts = card.counts
        assert counts["bytes_up"] < 4000 * counts["uploads"] and counts["bytes_down"] < 4000
        return counts["graphs"], counts["uploads"], counts["downloads"]

    def decode(streams, sampling):
        spans = [Span(handle, shard.lengths()[handle], 1) for handle in range(streams)]
        tasks = [SampleTask(row, span.start + 1, sampling, history=bytes(8)) for row, span in enumerate(spans)]
        return traffic(lambda: shard.step(StepInputs(spans, np.ones(streams, np.int32), sample_tasks=tasks)))

    model = describe(TINY, "f32", kv_tokens=2048)
    with closing(load(model, engine="tinygrad", device=device, limits=Limits(step_tokens=64))) as shard:
        assert_rounds_change_nothing(shard)
        step = first_step(8, [[1, 2]], [Sampling()])
        graphs, uploads, downloads = traffic(lambda: run_step(shard, shard.spec, SequenceLog(), step, b""))
        assert (graphs, downloads) == (8, 1) and uploads <= 8 + 1  # and the sequence's first page
        shard.forward([Span(handle, 0, 1) for handle in range(1, 32)], np.ones(31, np.int32), [])
        filtered = Sampling(temperature=0.7, top_k=40, top_p=0.9, min_p=0.05)
        assert decode(1, filtered) == decode(32, filtered) == (1, 1, 1)
        assert decode(1, Sampling(repetition_penalty=1.1)) == (1, 2, 1)
