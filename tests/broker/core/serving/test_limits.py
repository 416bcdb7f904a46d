"""Past a limit there is a quick refusal, and no client harms another. In simulated time."""

import pytest

from shardctl.shared.errors import ContextLengthError, OverloadedError, RequestTimeoutError
from tests.simulator.directed import complete, generate, longest_pause, prompt, reach, ready, seconds_taken
from tests.simulator.verdict import check_nothing_is_left


def bystander(cluster):
    stream = generate(cluster.start_client(), 60)
    reach(cluster, 1, stream)
    return stream


def check_refused(cluster, generation, kind, words):
    cluster.finish(generation, within=0.1)
    assert isinstance(generation.error, kind) and words in str(generation.error)


def check_unharmed(cluster, stream):
    assert not stream.is_over
    complete(cluster, stream)
    assert longest_pause(stream) < 0.2


def test_too_many_clients():
    cluster = ready(2, max_clients=2)
    stream, other = bystander(cluster), bystander(cluster)
    third = cluster.start_client()
    check_refused(cluster, generate(third, 5), OverloadedError, "2 clients")
    other.client.kill()
    cluster.run_for(0.1)
    complete(cluster, generate(third, 5))
    check_unharmed(cluster, stream)


def test_too_many_requests_from_one_client():
    cluster = ready(2, max_requests_per_client=3)
    stream, greedy = bystander(cluster), cluster.start_client()
    *taken, excess = [generate(greedy, 10) for _ in range(4)]
    check_refused(cluster, excess, OverloadedError, "This client has 3 requests")
    complete(cluster, generate(stream.client, 5), *taken)
    complete(cluster, generate(greedy, 5))
    check_unharmed(cluster, stream)


def test_too_many_requests_in_all():
    cluster = ready(2, max_requests=3)
    stream, client = bystander(cluster), cluster.start_client()
    *taken, excess = [generate(client, 10) for _ in range(3)]
    check_refused(cluster, excess, OverloadedError, "The broker has 3 requests")
    complete(cluster, *taken)
    complete(cluster, generate(client, 5))
    check_unharmed(cluster, stream)


def test_too_many_bytes_waiting_to_be_tokenized():
    cluster = ready(2, max_pending_bytes=250, slow_jobs=1.0, step_seconds=0.1)
    stream, greedy = bystander(cluster), cluster.start_client()
    *taken, excess = [generate(greedy, 1, prompt(100, n)) for n in range(3)]
    check_refused(cluster, excess, OverloadedError, "waiting to be tokenized")
    complete(cluster, generate(stream.client, 1, prompt(100, 9)), *taken)
    complete(cluster, stream, generate(greedy, 1, prompt(100, 3)))


@pytest.mark.parametrize("length", [100, 101, 10_000])
def test_a_prompt_that_leaves_no_room_is_refused(length):
    cluster = ready(2, context=100)
    stream, client = bystander(cluster), cluster.start_client()
    check_refused(cluster, generate(client, 5, prompt(length)), ContextLengthError, f"{length:,} tokens")
    longest = generate(client, 5, prompt(99))
    complete(cluster, longest)
    assert (len(longest.tokens), longest.finished.reason) == (1, "length")
    check_unharmed(cluster, stream)


def test_a_full_backlog_pauses_only_its_own_request():
    cluster = ready(2, max_backlog=100)
    slow = cluster.start_client()
    slow.stop_acknowledging()
    paused = generate(slow, 200)
    cluster.run_for(30)
    assert len(paused.tokens) == 99  # and its Started
    check_unharmed(cluster, bystander(cluster))
    slow.acknowledge_again()
    complete(cluster, paused)


def test_a_client_that_does_not_read_gives_up_its_room():
    cluster = ready(2, context=200, kv_tokens=200, max_backlog=100)
    slow = cluster.start_client()
    slow.stop_acknowledging()
    paused = generate(slow, 110, prompt(80))
    reach(cluster, 99, paused)
    other = generate(cluster.start_client(), 5, prompt(100, 1))
    complete(cluster, other, within=1)
    slow.acknowledge_again()
    complete(cluster, paused)


@pytest.mark.parametrize(("silently", "seconds"), [(False, 0), (True, 15)], ids=["closes", "vanishes"])
def test_the_requests_of_a_client_that_leaves_are_dropped(silently, seconds):
    cluster = ready(2, max_backlog=100)
    leaver = cluster.start_client()
    reach(cluster, 5, *(generate(leaver, 900, prompt(5, n)) for n in range(4)))
    leaver.kill(silently)
    left = cluster.clock.now
    check_unharmed(cluster, bystander(cluster))
    cluster.run_until(lambda: not cluster.broker.deployment.requests)
    assert seconds - 1 < cluster.clock.now - left < seconds + 2
    check_nothing_is_left(cluster)


def test_a_timeout_ends_the_request_in_the_broker_too():
    cluster = ready(2)
    late = generate(cluster.start_client(), 900, timeout=1.0)
    cluster.finish(late)
    cluster.run_for(0.1)
    assert isinstance(late.error, RequestTimeoutError) and seconds_taken(late) < 1.1
    assert not cluster.broker.deployment.requests


def test_nothing_is_lost_when_most_of_the_stream_is():
    cluster = ready(2, stream_loss=0.9)
    client = cluster.start_client()
    complete(cluster, *(generate(client, 100, prompt(5, n)) for n in range(4)))
    check_nothing_is_left(cluster)
