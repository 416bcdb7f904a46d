"""An operator's list of requests, and cancelling one, in simulated time."""

import pytest

from shardctl.shared.errors import InvalidRequestError, RequestCancelledError
from shardctl.shared.protocol.messages import CancelRequest, Detokenize, GetRequests, GetTokenizer
from tests.broker.core.operating import call, empty_cluster, load, send
from tests.simulator.directed import complete, generate, prompt, reach


def test_requests_are_listed_oldest_first_and_can_be_cancelled_at_any_stage():
    cluster = empty_cluster(1)
    load(cluster, "a")
    load(cluster, "unplaced")
    cluster.broker.extra_job_seconds = lambda job: 60 * job.is_transfer
    load(cluster, "opening")
    client = cluster.start_client()
    running = generate(client, 500, prompt(7), model="a", speculate=False)
    reach(cluster, 5, running)
    others = [generate(client, 5, model=name) for name in ("unplaced", "opening")]
    spared = generate(client, 100, model="a", speculate=False)
    cluster.run_for(1)

    listed = call(cluster, GetRequests).requests
    assert [(each.model, each.state, each.prompt_tokens) for each in listed] == [
        ("a", "running", 7),
        ("unplaced", "queued", 3),
        ("opening", "queued", 0),
        ("a", "running", 3),
    ]
    assert listed[0].generated_tokens == pytest.approx(len(running.tokens), abs=1)
    assert listed[1].age_seconds == 1
    for each in listed[:3]:
        call(cluster, CancelRequest, each.id)
    complete(cluster, spared)
    assert [type(each.error) for each in (running, *others)] == [RequestCancelledError] * 3
    assert call(cluster, GetRequests).requests == ()
    with pytest.raises(InvalidRequestError, match="no open request"):
        call(cluster, CancelRequest, listed[0].id)


def test_questions_to_a_tokenizer_are_bounded_and_end_with_their_model():
    cluster = empty_cluster(1)
    cluster.broker.extra_job_seconds = lambda job: 5 * job.is_transfer
    load(cluster, "absent")
    with pytest.raises(InvalidRequestError, match="4 bytes"):
        call(cluster, Detokenize, payload=b"odd")
    queries = [send(cluster, GetTokenizer) for _ in range(129)]
    cluster.finish(*queries)
    assert [query.error.code for query in queries] == ["model"] * 128 + ["overloaded"]
