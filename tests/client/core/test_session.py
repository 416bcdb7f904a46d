from shardctl.client.core.generation import Generation
from shardctl.client.core.session import Session
from shardctl.shared.protocol.codec import decode_body
from shardctl.shared.protocol.messages import TOPIC_BYTES, Ack, Finished, Started, Submit, Welcome
from shardctl.shared.protocol.options import Options


def test_a_large_prompt_gets_longer_to_arrive_and_is_not_sent_for_ever():
    session, generation = Session("far:7700", 5, 60, now=0), Generation("id", "x" * 500_000, Options())
    session.submit(generation, float("inf"), now=0)
    submissions = 0
    for now in range(0, 200, 20):
        session.start_connection(bytes(TOPIC_BYTES), now)
        session.receive(Welcome(), now)
        submissions += sum(isinstance(message, Submit) for message, _ in session.outbox)
        if not generation.is_over:
            assert (session.needs_new_connection(now + 14), session.needs_new_connection(now + 16)) == (False, True)
    assert (submissions, str(generation.error)) == (3, "The link to far:7700 is too slow for a prompt of 500 kB.")


def connect(session):
    """Return what the session sends on a new connection."""
    session.start_connection(bytes(TOPIC_BYTES), now=0)
    session.receive(Welcome(), now=0)
    return session.take_outbox()


def test_an_embedding_is_sent_again_as_it_was():
    session = Session("far:7700", 5, 60, now=0)
    generation = Generation("id", "a document", Options(embed=True), query="a query")
    session.submit(generation, float("inf"), now=0)
    first = connect(session)
    started = Started("id", 0, "model", "version", (1, 2), seed=0)
    session.receive(started, now=0)
    assert connect(session) == first
    session.receive(started, now=0)
    session.receive(Finished("id", 1, "stop", vector=b"1234"), now=0)
    assert generation.finished.vector == b"1234"


def test_a_request_resumes_with_its_ids_and_its_pictures():
    generation = Generation("id", [{"role": "user"}], Options(), pictures=(b"one", b"two"))
    generation.append(Started("id", 0, "model", "version", (1, 2), seed=0))
    body = decode_body(generation.submission()[1])
    assert (body.prompt, body.pictures) == ([1, 2], (b"one", b"two"))


def test_requests_that_end_together_share_acknowledgements():
    session = Session("far:7700", 5, 60, now=0)
    ids = [str(number) for number in range(250)]
    for id in ids:
        session.submit(Generation(id, "a", Options(embed=True)), float("inf"), now=0)
    connect(session)
    for id in ids:
        session.receive(Started(id, 0, "model", "version", (1,), seed=0), now=0)
        session.receive(Finished(id, 1, "stop", vector=b"1234"), now=0)
    assert session.take_outbox() == [(Ack(dict.fromkeys(part, 2)), None) for part in (ids[:200], ids[200:])]
