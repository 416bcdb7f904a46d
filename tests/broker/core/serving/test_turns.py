"""The users of one client take turns, and so do the requests of one user. In simulated time."""

import pytest

from shardctl.shared.errors import OverloadedError
from tests.simulator.directed import complete, generate, prompt, reach, ready
from tests.simulator.verdict import check_nothing_is_left


def choices(client, count, tokens, group, user="heavy"):
    return [generate(client, tokens, prompt(4), seed=seed, user=user, group=group) for seed in range(count)]


def running(cluster, generations):
    ids = {request.stream.id for request in cluster.pipeline.pool.running}
    return sum(generation.id in ids for generation in generations)


@pytest.mark.parametrize("user", ["heavy", "other"])
def test_one_token_does_not_wait_for_many_choices(user):
    cluster = ready(1, chunk_tokens=32)
    gateway = cluster.start_client()
    crowd = choices(gateway, 80, 12, "a")
    cluster.run_until(lambda: running(cluster, crowd) == 64 and crowd[-1].started)
    modest = generate(gateway, 1, prompt(40, 9), user=user)
    complete(cluster, modest)
    assert not any(generation.is_over for generation in crowd)
    *_, (_, _, last) = (entry for entry in cluster.stages[0].steps if entry[1] <= modest.ended_at)
    assert sum(span.count for span in last.spans) <= 8 + 2, "the choices should leave its steps short"
    complete(cluster, *crowd)
    check_nothing_is_left(cluster)


def test_users_share_the_pool_evenly_and_so_do_the_groups_of_each():
    cluster = ready(1)
    gateway = cluster.start_client()
    first, second = choices(gateway, 40, 500, "a"), choices(gateway, 40, 500, "b")
    other = [generate(gateway, 500, prompt(4, n), user="other") for n in range(40)]
    cluster.run_until(lambda: all(generation.started for generation in first + second + other))
    reach(cluster, 2, other[0])
    cluster.run_for(0.2)
    assert [running(cluster, each) for each in (first, second, other)] == [16, 16, 32]


def test_choices_take_no_other_requests_place():
    cluster = ready(1, max_requests=6, max_requests_per_client=3)
    gateway = cluster.start_client()
    crowd = choices(gateway, 4, 20, "a") + choices(gateway, 4, 20, "b")
    (excess,) = choices(gateway, 1, 20, "b")
    modest = generate(gateway, 1, user="heavy")
    complete(cluster, modest, *crowd)
    assert isinstance(excess.error, OverloadedError) and "6 further choices" in str(excess.error)


def test_a_small_prompt_is_tokenized_beside_large_ones():
    cluster = ready(1, context=100, slow_jobs=1.0)
    gateway = cluster.start_client()
    complete(cluster, generate(gateway, 1))
    large = [generate(gateway, 1, "a" * 20_000, user="heavy") for _ in range(8)]
    modest = generate(gateway, 1, user="heavy")
    cluster.run_until(lambda: modest.started)
    assert sum(generation.is_over for generation in large) < 4


def test_a_run_of_new_users_does_not_starve_a_long_prompt():
    cluster = ready(1, chunk_tokens=32, kv_tokens=1024)
    gateway = cluster.start_client()
    reach(cluster, 1, generate(gateway, 500))  # with a stream to wait for them, steps are small
    long = generate(gateway, 1, prompt(128), user="patient", prefix_cache=False)
    shorts = []

    def ask_again():
        if len(shorts) < 100 and sum(not short.is_over for short in shorts) < 3:
            shorts.append(generate(gateway, 1, prompt(32, len(shorts)), user=str(len(shorts)), prefix_cache=False))
        return long.is_over

    cluster.run_until(ask_again)
    assert len(shorts) < 20
