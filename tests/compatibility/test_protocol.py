"""A released client's frames are sent to today's broker, and a released broker's to today's client."""

import contextlib

import msgpack
import pytest

from shardctl import Client
from tests.compatibility.recordings import as_json, cases, changes, field_types, type_changes
from tests.compatibility.wire import (
    SEED,
    Message,
    RawBroker,
    RawClient,
    outcome_of,
    start_spare_worker,
    tiny_hub_cluster,
)

# Of these, only the types are promised.
VARYING = ("status", "plan", "cached_tokens")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with tiny_hub_cluster(tmp_path_factory.mktemp("protocol")) as processes:
        yield processes


@pytest.fixture
def raw_client(cluster):
    with contextlib.closing(RawClient(cluster.port)) as connected:
        yield connected


def connections(release, name):
    return [[Message.parse(line) for line in lines] for lines in release.read("conversations")[name]]


def assert_matches(recorded, today):
    assert (today.type, today.header["version"], len(today.frames)) == (recorded.type, 1, 1), today.fields
    assert type_changes(field_types(recorded.fields), field_types(today.fields)) == []
    fixed = {name: value for name, value in recorded.fields.items() if name not in VARYING}
    if "failure" in fixed:
        fixed["failure"] = {"code": fixed["failure"]["code"]}  # its wording may improve
    if fixed.get("seed", SEED) != SEED:
        del fixed["seed"]  # the broker chose it
    assert changes(fixed, today.fields) == []


def replay(client, messages):
    for recorded in messages:
        if recorded.direction == "sent":
            client.send(recorded)
            continue
        today = client.receive(recorded.direction)
        while today.type == "welcome" != recorded.type:  # each repeated hello has one
            today = client.receive(recorded.direction)
        assert_matches(recorded, today)


@pytest.mark.parametrize(
    ("release", "name"), [case for case in cases("conversations") if case[1] not in ("cancel", "drain")], ids=str
)
def test_the_broker_answers_a_released_client(release, name, cluster):
    for messages in connections(release, name):
        with contextlib.closing(RawClient(cluster.port)) as client:
            replay(client, messages)


def test_a_released_client_cancels(release, raw_client):
    ((*request, cancel),) = connections(release, "cancel")
    ack = {"type": "ack", "received": {}, "replay": [cancel.fields["id"]]}

    def kept_events():
        raw_client.send(Message("sent", [msgpack.packb({"version": 1, "message": ack})]))
        return raw_client.receive("received").fields.get("replayed", [])

    replay(raw_client, request)
    assert kept_events()[-1]["type"] == "finished"
    raw_client.send(cancel)
    assert kept_events() == []


def test_a_released_client_drains_a_worker(release, cluster, raw_client):
    worker = start_spare_worker(cluster)
    replay(raw_client, *connections(release, "drain"))
    assert worker.wait(60) == 0


class RecordedBroker(RawBroker):
    """A broker that gives the recorded answers to one question, under the id that it is asked with."""

    def __init__(self, messages):
        super().__init__()
        self.question = None
        self._welcome = next(message for message in messages if message.type == "welcome")
        self._answers = [message for message in messages if message.direction != "sent" and "id" in message.fields]
        self._topic = None

    def poll(self):
        if not self.router.poll(10):
            return
        peer, *frames = self.router.recv_multipart()
        message = Message("sent", frames)
        if message.type == "hello":
            self._topic = message.fields["topic"]
            self.publisher.send_multipart([self._topic, *self._welcome.frames])
        elif message.type in ("submit", "getstatus"):
            self.question = message
            for answer in self._answers:
                header = msgpack.packb(answer.header | {"message": answer.fields | {"id": message.fields["id"]}})
                if answer.direction == "published":
                    self.publisher.send_multipart([self._topic, header])
                else:
                    self.router.send_multipart([peer, header])


def unpacked_without_id(message):
    header, *payloads = map(msgpack.unpackb, message.frames)
    del header["message"]["id"]
    return [header, *payloads]


@pytest.mark.parametrize(("release", "name"), cases("calls"), ids=str)
def test_the_client_talks_to_a_released_broker(release, name):
    call = release.read("calls")[name]
    messages = connections(release, name)[call["connection"]]
    with RecordedBroker(messages) as broker, Client(broker.address, reconnect_timeout=5) as client:
        assert changes(call["outcome"], as_json(outcome_of(client, call))) == []
    recorded = next(message for message in messages if message.type == broker.question.type)
    assert changes(unpacked_without_id(recorded), unpacked_without_id(broker.question)) == []
