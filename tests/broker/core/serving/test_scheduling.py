"""What the scheduler promises, in simulated time. Every token is checked against a direct computation."""

import pytest

from shardctl.shared.models.support import Limits
from shardctl.shared.protocol.codec import encode
from tests.simulator.directed import (
    cached_tokens,
    complete,
    generate,
    longest_pause,
    prompt,
    reach,
    ready,
    seconds_taken,
    start,
)
from tests.simulator.verdict import check_nothing_is_left


def busy_share(worker, since, until):
    return sum(max(0, min(end, until) - max(start, since)) for start, end, _ in worker.steps) / (until - since)


def computed_tokens(worker):
    return sum(span.count for _, _, step in worker.steps for span in step.spans)


@pytest.mark.parametrize("workers", [1, 3])
def test_a_long_prompt_does_not_stall_a_stream(workers):
    cluster = ready(workers, chunk_tokens=32)
    stream = generate(cluster.start_client(), 100)
    reach(cluster, 5, stream)
    long = generate(cluster.start_client(), 1, prompt(1000))
    complete(cluster, stream, long)
    assert long.ended_at < stream.ended_at
    assert longest_pause(stream) < seconds_taken(long) / 8


def test_the_chunks_of_a_prompt_overlap_across_stages():
    cluster = ready(3, chunk_tokens=32)
    long = generate(cluster.start_client(), 1, prompt(1000))
    complete(cluster, long)
    assert min(busy_share(worker, long.asked_at, long.ended_at) for worker in cluster.stages) > 0.7


def test_concurrent_streams_keep_every_stage_busy():
    cluster = ready(3, latency=1e-5)
    client = cluster.start_client()
    streams = [generate(client, 50, prompt(4, n)) for n in range(6)]
    complete(cluster, *streams)
    since, until = max(stream.times[0] for stream in streams), min(stream.times[-1] for stream in streams)
    assert min(busy_share(worker, since, until) for worker in cluster.stages) > 0.9


def test_streams_share_steps():
    cluster = ready(1)
    client = cluster.start_client()
    complete(cluster, *(generate(client, 50, prompt(4, n)) for n in range(16)))
    assert len(cluster.stages[0].steps) < 60


@pytest.mark.parametrize("kv_tokens", [200, 4096], ids=["short of tokens", "short of sequences"])
def test_a_newcomer_is_admitted_ahead_of_another_clients_queue(kv_tokens):
    cluster = ready(1, context=100, kv_tokens=kv_tokens)
    greedy = cluster.start_client()
    crowd = [generate(greedy, 40, prompt(4, n)) for n in range(Limits().sequences + 8)]
    reach(cluster, 2, crowd[0])
    cluster.run_until(lambda: crowd[-1].started)
    assert cluster.status().requests.queued
    modest = generate(cluster.start_client(), 5, prompt(20, 99))
    complete(cluster, modest)
    assert not any(generation.is_over for generation in crowd)
    complete(cluster, *crowd)


def test_clients_take_turns_at_prompts():
    cluster = ready(2, chunk_tokens=32)
    greedy = cluster.start_client()
    crowd = [generate(greedy, 1, prompt(300, n)) for n in range(6)]
    cluster.run_for(0.1)
    modest = generate(cluster.start_client(), 1, prompt(300, 99))
    complete(cluster, modest, *crowd)
    assert seconds_taken(modest) < max(map(seconds_taken, crowd)) / 2.5


@pytest.mark.parametrize("is_same_client", [False, True])
def test_a_run_of_short_prompts_does_not_starve_a_long_one(is_same_client):
    cluster = ready(1, chunk_tokens=32, kv_tokens=1024)
    busy = cluster.start_client()
    reach(cluster, 1, generate(busy, 500))  # with a stream to wait for them, steps are small
    long = generate(busy if is_same_client else cluster.start_client(), 1, prompt(128), prefix_cache=False)
    shorts = []

    def ask_again():
        if len(shorts) < 100 and sum(not short.is_over for short in shorts) < 3:
            shorts.append(generate(busy, 1, prompt(32, len(shorts)), prefix_cache=False))
        return long.is_over

    cluster.run_until(ask_again)
    assert len(shorts) < 20


def test_preemption_changes_no_answer():
    cluster = ready(2, context=100, kv_tokens=100)
    client = cluster.start_client()
    streams = [generate(client, 70, prompt(5, n), presence_penalty=1.0) for n in range(4)]
    complete(cluster, *streams)
    assert cluster.status().totals.preemptions >= 3
    assert sorted(streams, key=lambda stream: stream.ended_at) == streams
    check_nothing_is_left(cluster)


def test_a_second_turn_computes_only_what_is_new():
    cluster = ready(2)
    client = cluster.start_client()
    first = generate(client, 10, prompt(100))
    complete(cluster, first)
    before = computed_tokens(cluster.stages[1])
    # The last token of an answer never passes through the model.
    assert cached_tokens(cluster, client, [*prompt(100), *first.reply().tokens, 1, 2], tokens=1) == 109
    assert computed_tokens(cluster.stages[1]) - before == 3
    assert first.reply().usage.cached_tokens == 0


def test_a_hit_is_the_shared_prefix_and_leaves_a_token_to_compute():
    cluster = ready(2)
    client = cluster.start_client()
    assert cached_tokens(cluster, client, (*prompt(50), 1, 1)) == 0
    assert cached_tokens(cluster, client, (*prompt(50), 2, 2)) == 50
    assert cached_tokens(cluster, cluster.start_client(), (*prompt(50), 1, 1)) == 51


@pytest.mark.parametrize("off", ["prefix_cache", "kv_cache"])
def test_a_request_may_keep_out_of_the_cache(off):
    cluster = ready(2)
    client = cluster.start_client()
    cached_tokens(cluster, client, prompt(50), **{off: False})
    assert cached_tokens(cluster, client, prompt(50)) == 0
    assert cached_tokens(cluster, client, prompt(50), **{off: False}) == 0


def test_the_least_recently_used_prefix_is_evicted():
    cluster = ready(2, context=100, kv_tokens=160)
    client = cluster.start_client()
    used, unused = prompt(40, 1), prompt(40, 2)
    for prompt_ids in (used, unused, used, prompt(99, 3)):
        cached_tokens(cluster, client, prompt_ids, tokens=1)
    assert cached_tokens(cluster, client, used, tokens=1) == 39
    assert cached_tokens(cluster, client, unused, tokens=1) == 0
    assert cluster.status().totals.preemptions == 0
    check_nothing_is_left(cluster)


@pytest.mark.parametrize("phase", ["queued", "prefill", "decode"])
def test_a_cancelled_request_is_freed_on_every_stage(phase):
    cluster = ready(3, context=600, kv_tokens=600, chunk_tokens=32, draft="off")
    client = cluster.start_client()
    ahead = generate(client, 20, prompt(500, 1), prefix_cache=False)
    victim = generate(client, 50, prompt(500, 2))
    cluster.run_until(lambda: victim.started)
    if phase != "queued":
        complete(cluster, ahead)
        cluster.run_for(0.1)
    if phase == "decode":
        reach(cluster, 3, victim)
    assert bool(victim.tokens) == (phase == "decode")
    client.cancel(victim)
    complete(cluster, ahead)
    check_nothing_is_left(cluster)
    assert [worker.shards[0].lengths() for worker in cluster.stages] == [{}, {}, {}]
    assert computed_tokens(cluster.stages[0]) < {"queued": 520, "prefill": 900, "decode": 1030}[phase]


def test_sampling_settings_are_sent_once_and_a_penalty_adds_nothing_to_later_steps():
    cluster = ready(2, draft="off")
    complete(cluster, generate(cluster.start_client(), 30, prompt(300), repetition_penalty=1.5, seed=1))
    first, last = ([step for _, _, step in worker.steps if step.spans] for worker in cluster.stages)
    assert [step.tokens for step in first] == [step.tokens for step in last]
    assert not any(step.sampling_setups or step.sample_requests for step in first)
    (setup,) = (setup for step in last for setup in step.sampling_setups)
    assert (setup.sampling.repetition_penalty, setup.prompt_length) == (1.5, 300)
    assert max(len(encode(step)) for step in last[-29:]) < 200


def test_steps_grow_and_shrink_with_what_every_engine_of_the_pipeline_allows():
    def largest_step(*limits):
        cluster = start(0, stages=2, min_workers=2, limits=limits, chunk_tokens=1000)
        for _ in limits:
            cluster.start_worker(memory_bytes=10**10)
        complete(cluster, generate(cluster.start_client(), 1, prompt(1000)))
        return max(len(step.tokens) // 4 for worker in cluster.stages for _, _, step in worker.steps)

    assert largest_step(Limits(step_tokens=300), Limits(step_tokens=400)) == 300
    assert largest_step(Limits(), Limits(step_tokens=20)) == 20
