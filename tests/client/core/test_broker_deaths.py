"""A request that brokers keep dying with fails, and no other does."""

from tests.simulator.directed import complete, generate, reach, ready


def restart(cluster):
    cluster.broker.kill()
    cluster.run_for(0.5)
    cluster.start_broker()


def wait_for_submission(cluster, generation):
    def has_arrived():
        return any(generation.id in client.submissions for client in cluster.broker.core.clients)

    cluster.run_until(has_arrived, what="the submission")


def test_a_request_that_kills_two_brokers_fails_alone():
    cluster = ready(2)
    client = cluster.start_client()
    stream = generate(client, 600)
    reach(cluster, 3, stream)
    poison, behind = generate(client, 5), generate(client, 5)
    for _ in range(2):
        wait_for_submission(cluster, poison)
        restart(cluster)
    complete(cluster, stream, behind)
    assert "died twice in a row while this request made no progress" in str(poison.error)
    assert poison.brokers_met == cluster.brokers[:2]


def test_a_stream_fails_if_it_gains_nothing_between_two_deaths():
    cluster = ready(2)
    stream = generate(cluster.start_client(), 100)
    reach(cluster, 3, stream)
    restart(cluster)
    wait_for_submission(cluster, stream)
    restart(cluster)
    cluster.finish(stream)
    assert "died twice in a row" in str(stream.error)


def test_a_stream_that_gains_tokens_outlives_any_number_of_brokers():
    cluster = ready(2)
    stream = generate(cluster.start_client(), 100)
    for tokens in (10, 20, 30, 40):
        reach(cluster, tokens, stream)
        restart(cluster)
    complete(cluster, stream)


def test_a_broker_that_never_had_the_request_does_not_count():
    cluster = ready(2)
    client = cluster.start_client()
    stream = generate(client, 100)
    reach(cluster, 3, stream)
    cluster.network.partition(client.name)
    for _ in range(3):
        restart(cluster)
    cluster.network.heal(client.name)
    complete(cluster, stream)


def test_a_new_connection_to_the_same_broker_does_not_count():
    cluster = ready(2, step_seconds=3.0)
    client = cluster.start_client()
    stream = generate(client, 3)
    reach(cluster, 1, stream)
    for _ in range(3):
        client.line.reset()
        cluster.run_for(0.3)
        wait_for_submission(cluster, stream)
    assert len(stream.tokens) == 1
    complete(cluster, stream)
