"""What drafts gain, in simulated time, with a draft model that is right 5 times in 6. Every token is checked."""

from itertools import pairwise

import pytest

from tests.simulator.directed import complete, generate, prompt, reach, ready, seconds_taken, start
from tests.simulator.verdict import check_nothing_is_left

# Rows are cheap beside the weights, as when a large model decodes.
MEMORY_BOUND = {"draft": "draft", "step_seconds": 0.1, "token_seconds": 0.003, "context": 512}


def drafting(workers, **keywords):
    cluster = ready(workers, **MEMORY_BOUND | keywords)
    cluster.run_until(lambda: cluster.broker.deployment.draft.find(), what="the draft model")
    return cluster, cluster.start_client()


def gain(cluster, client, streams=1, **options):
    seconds = []
    for speculate in (False, True):
        asked = {"seed": 1, "speculate": speculate, "prefix_cache": False} | options
        answers = [generate(client, 100, prompt(4, number), **asked) for number in range(streams)]
        complete(cluster, *answers, within=600)
        seconds.append(max(map(seconds_taken, answers)))
    return seconds[0] / seconds[1]


@pytest.mark.parametrize("workers", [1, 3])
def test_one_stream_goes_more_than_twice_as_fast(workers):
    cluster, client = drafting(workers)
    assert gain(cluster, client) > 2
    check_nothing_is_left(cluster)


def test_windows_follow_each_other_without_waiting():
    cluster, client = drafting(3, latency=0.01, token_seconds=0.05)  # so that one large window would be slow
    complete(cluster, generate(client, 200, seed=1))
    first, *_, last = (
        {
            step.id: (start, end)
            for start, end, step in worker.steps
            if step.spans and step.epoch == cluster.pipeline.epoch
        }
        for worker in cluster.stages
    )
    overlapping = [later for earlier, later in pairwise(last) if first[later][0] < last[earlier][1]]
    assert len(overlapping) > len(last) / 4
    assert cluster.broker.watch.stale_steps


def test_a_busy_pipeline_loses_nothing():
    cluster, client = drafting(1, token_seconds=0.03)
    assert gain(cluster, client, streams=16) > 0.97


def test_an_answer_under_a_grammar_uses_the_draft_model_and_forced_tokens():
    cluster, client = drafting(1)
    for seed in range(5):
        complete(cluster, generate(client, 100, prompt(100), seed=seed, is_guided=True))
    totals = cluster.status().totals
    assert totals.accepted_tokens > 0.4 * totals.generated_tokens, "forced tokens alone are a third"


def test_losing_the_draft_model_only_slows_the_answer():
    cluster = start(0, stages=1, **MEMORY_BOUND)
    cluster.start_worker("w1")  # which has no room for it
    cluster.run_until(lambda: cluster.pipeline and cluster.pipeline.is_ready)
    spare = cluster.start_worker("spare")
    draft = cluster.broker.deployment.draft
    cluster.run_until(draft.find)
    assert draft.pipeline.ranks[0].worker.name == "spare"
    stream = generate(cluster.start_client(), 200, seed=1)
    reach(cluster, 20, stream)
    assert cluster.status().totals.accepted_tokens
    spare.kill()
    complete(cluster, stream)
    assert cluster.status().totals.failovers == 0


@pytest.mark.parametrize("mixers", [("full",), ("recurrent", "full")], ids=["attention", "recurrent"])
def test_eight_requests_that_arrive_together_compute_their_prefix_once(mixers):
    cluster = ready(2, mixers=mixers, context=2048, kv_tokens=16384, draft="off")
    client = cluster.start_client()
    complete(cluster, *(generate(client, 4, (*prompt(1500), 1 + number, 1)) for number in range(8)))
    computed = sum(span.count for _, _, step in cluster.stages[0].steps for span in step.spans)
    assert computed <= 1500 + 8 * 6


def test_one_worker_decodes_several_tokens_without_the_broker():
    cluster = ready(1, step_seconds=0.004, draft="off")
    complete(cluster, generate(cluster.start_client(), 100))
    assert len(cluster.stages[0].steps) < 25


@pytest.mark.parametrize("streams", [1, 4])
def test_look_up_leaves_most_tokens_to_rounds_at_a_gpus_speed(streams):
    cluster = ready(1, step_seconds=0.005, token_seconds=0.00003)
    client = cluster.start_client()
    complete(cluster, *(generate(client, 100, prompt(4, number), seed=number) for number in range(streams)))
    steps = [step for _, _, step in cluster.stages[0].steps]
    assert sum(step.rounds * len(step.sample_requests) for step in steps if step.rounds > 1) > 80 * streams
