from shardctl.client.core.generation import Generation
from shardctl.client.core.session import Session
from shardctl.shared.protocol.messages import TOPIC_BYTES, Submit, Welcome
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
