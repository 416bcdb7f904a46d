"""What the prefix cache saves a model whose state cannot be cut, with room for 8 states. Every token is checked."""

from itertools import pairwise

import pytest

from shardctl.broker.core.interfaces import Boundaries
from shardctl.broker.text.prompts import PromptReader
from shardctl.shared.models.support import Limits
from shardctl.shared.protocol.steps import Snapshot
from tests.simulator.directed import cached_tokens, complete, generate, prompt, reach, ready
from tests.simulator.model import smallest_state_budget
from tests.simulator.verdict import check_nothing_is_left

RECURRENT, SLIDING = ("recurrent", "full"), ("sliding", "full")
INTERVAL = Limits().step_tokens


@pytest.fixture(autouse=True)
def eight_states():
    with smallest_state_budget():
        yield


def serving(workers=1, mixers=RECURRENT, **keywords):
    cluster = ready(workers, mixers=mixers, **{"token_seconds": 1e-5} | keywords)
    return cluster, cluster.start_client()


def steps(cluster):
    return [step for _, _, step in cluster.stages[0].steps]


def snapshots_taken(cluster):
    return [each.length for step in steps(cluster) for each in step.operations if isinstance(each, Snapshot)]


@pytest.mark.parametrize("mixers", [RECURRENT, SLIDING], ids=["recurrent", "sliding"])
def test_a_prompt_is_matched_at_its_intervals_its_last_token_and_its_answer(mixers):
    cluster, client = serving(2, mixers)
    first = generate(client, 10, prompt(600))
    complete(cluster, first)
    assert cached_tokens(cluster, client, (*prompt(600), *first.reply().tokens, 1, 2)) == 609
    assert cached_tokens(cluster, client, prompt(600)) == 599
    assert cached_tokens(cluster, client, (*prompt(600)[:590], 1, 1, 1)) == 2 * INTERVAL
    check_nothing_is_left(cluster)


def test_chunks_end_at_snapshots_and_are_otherwise_full():
    cluster, client = serving()
    cached_tokens(cluster, client, prompt(600), tokens=1)
    check_nothing_is_left(cluster)
    assert [span.count for step in steps(cluster) for span in step.spans] == [256, 256, 87, 1]
    assert snapshots_taken(cluster) == [256, 512, 599, 600]


def test_a_request_that_keeps_out_of_the_cache_pays_for_no_snapshot():
    cluster, client = serving()
    cached_tokens(cluster, client, prompt(600), tokens=1, prefix_cache=False)
    assert [span.count for step in steps(cluster) for span in step.spans] == [256, 256, 88]
    assert not snapshots_taken(cluster)


def test_a_snapshot_is_taken_where_two_prompts_part():
    cluster, client = serving()
    hits = [cached_tokens(cluster, client, prompt(300) + prompt(40, number)) for number in range(30)]
    assert hits == [0, INTERVAL] + [300] * 28


def test_the_snapshots_of_a_long_prompt_thin_out_evenly():
    cluster, client = serving(context=8192, kv_tokens=16384)
    cached_tokens(cluster, client, prompt(8000))
    (handle,) = cluster.pipeline.pool.cache._entries
    lengths = [0, *cluster.pipeline.pool.snapshots.lengths(handle)]
    assert 7999 in lengths
    assert max(later - earlier for earlier, later in pairwise(lengths)) <= 2048


def test_conversations_that_take_turns_each_keep_their_last_prompt():
    """The template rewrites each answer, so that only the snapshot before it is of use."""
    cluster, client = serving(context=2048, kv_tokens=32768)
    prompts = [prompt(300, number) for number in range(3)]
    for turn in range(8):
        for number, sent in enumerate(prompts):
            assert cached_tokens(cluster, client, sent, tokens=40) == (len(sent) - 61 if turn else 0)
            prompts[number] = (*sent[:-1], sent[-1] % 9 + 1, *prompt(60, turn))


def test_the_system_prompt_and_the_question_outlast_a_long_tool_loop(monkeypatch):
    system, question = prompt(600), prompt(600) + prompt(100, 1)

    def boundaries(reader, sent, ids, answer_format):
        return Boundaries(len(ids) - 1, (len(system), len(ids) - 1) if len(ids) == len(question) else ())

    monkeypatch.setattr(PromptReader, "_boundaries", boundaries)
    cluster, client = serving(context=4096, kv_tokens=8192)
    sent, cached = question, 0
    for call in range(20):
        generation = generate(client, 5, sent)
        complete(cluster, generation)
        assert generation.reply().usage.cached_tokens >= cached
        sent, cached = (*sent, *generation.reply().tokens, *prompt(60, call)), len(sent) - 1
    assert cached_tokens(cluster, client, (*question[:-1], *prompt(30, 20))) == len(question) - 1
    assert cached_tokens(cluster, client, system + prompt(30, 2)) == len(system)


def test_a_fresh_conversation_displaces_older_and_longer_ones():
    cluster, client = serving(kv_tokens=32768)
    for number in range(12):
        cached_tokens(cluster, client, prompt(900, number))
    assert [cached_tokens(cluster, client, prompt(250, 20)) for _ in range(2)] == [0, 249]


def test_a_shared_prefix_survives_a_pipeline_that_is_always_full():
    cluster, client = serving(kv_tokens=32768)
    crowd = [generate(client, 10 + number % 7, prompt(500) + prompt(20, number)) for number in range(50)]
    complete(cluster, *crowd)
    assert min(generation.reply().usage.cached_tokens for generation in crowd[-25:]) >= 500


def test_the_budget_limits_how_many_run_at_once():
    cluster, client = serving()
    crowd = [generate(client, 30, prompt(4, number)) for number in range(12)]
    reach(cluster, 10, crowd[0])
    assert (len(cluster.running), cluster.status().requests.queued) == (8, 4)
    complete(cluster, *crowd)
    assert cluster.status().totals.preemptions == 0


def test_windows_that_grow_past_the_budget_preempt():
    cluster, client = serving(2, SLIDING, context=512, kv_tokens=8192)
    crowd = [generate(client, 140, prompt(4, number)) for number in range(14)]
    complete(cluster, *crowd)
    assert cluster.status().totals.preemptions > 0
    check_nothing_is_left(cluster)


def test_a_preempted_request_goes_on_from_a_snapshot():
    cluster, client = serving(context=1024, kv_tokens=1024, draft="off")
    streams = [generate(client, 80, prompt(480, number)) for number in range(2)]
    complete(cluster, *streams)
    assert cluster.status().totals.preemptions == 1
    computed = sum(span.count for step in steps(cluster) for span in step.spans)
    assert computed <= 2 * 560 + 512 - INTERVAL


def test_a_failover_takes_the_snapshots_again():
    cluster, client = serving(2)
    stream = generate(client, 40, prompt(300))
    reach(cluster, 5, stream)
    cluster.stages[1].kill()
    complete(cluster, stream)
    assert cluster.status().totals.failovers == 1
    assert cached_tokens(cluster, client, prompt(300)) == 299
