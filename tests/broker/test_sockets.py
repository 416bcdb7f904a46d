"""The broker's sockets never block, however little a peer reads."""

import subprocess
import sys

import pytest
import zmq

from shardctl.broker.sockets import PublisherSocket, RouterSocket, bind
from shardctl.shared.net.address import Address
from shardctl.shared.protocol.codec import decode_for_client
from shardctl.shared.protocol.messages import TOPIC_BYTES, Token
from tests.processes import wait_until

FLOOD = [Token("id", index, 0, "x" * 1000, 0.0) for index in range(3000)]


class Sockets:
    """With queues and kernel buffers so small that a flood overflows them."""

    def __init__(self):
        self.context, self.gone = zmq.Context(), []
        self.context.rcvbuf = self.context.sndbuf = 4096
        self.router, self.publisher = RouterSocket(self.context, self.gone.append), PublisherSocket(self.context)
        self.router.socket.sndhwm = self.publisher.socket.sndhwm = 4
        self.address = bind(self.router.socket, self.publisher.socket, Address("127.0.0.1", 0))

    def connect(self, kind):
        peer = self.context.socket(kind)
        peer.rcvhwm = 4
        peer.connect((self.address.stream if kind == zmq.SUB else self.address).endpoint)
        return peer

    def dealer(self):
        dealer = self.connect(zmq.DEALER)
        dealer.send(b"hello")
        ((peer, *_),) = wait_until(lambda: list(self.router.receive()))
        return dealer, peer

    def subscriber(self, topic):
        subscriber = self.connect(zmq.SUB)
        subscriber.subscribe(topic)
        assert self.publisher.socket.poll(60_000)
        self.publisher.grant_subscriptions()
        return subscriber


@pytest.fixture
def sockets():
    opened = Sockets()
    yield opened
    opened.router.monitor.close()
    opened.context.destroy(linger=0)


def test_a_peer_whose_queue_is_full_is_given_up_alone(sockets):
    (_deaf, deaf_peer), (reader, reader_peer) = sockets.dealer(), sockets.dealer()
    for event in FLOOD:
        sockets.router.send(deaf_peer, event, None)
    sockets.router.send(reader_peer, FLOOD[0], None)
    assert (set(sockets.gone), decode_for_client(reader.recv())) == ({deaf_peer}, FLOOD[0])


def test_a_subscriber_that_falls_behind_loses_only_its_own_events(sockets):
    slow_topic, quick_topic = b"s" * TOPIC_BYTES, b"q" * TOPIC_BYTES
    slow, quick = sockets.subscriber(slow_topic), sockets.subscriber(quick_topic)
    for event in FLOOD:
        sockets.publisher.publish(slow_topic, event)
    sockets.publisher.publish(quick_topic, FLOOD[7])
    assert decode_for_client(quick.recv_multipart()[1]) == FLOOD[7]
    arrived = []
    while slow.poll(500):
        arrived.append(slow.recv_multipart())
    assert 0 < len(arrived) < len(FLOOD)


@pytest.mark.parametrize(("hard", "expected"), [(400, "100 400"), (4096, "1024 4096")])
def test_the_limit_on_clients_follows_the_limit_on_open_files(hard, expected):
    code = f"""
import resource
from shardctl.broker.sockets import room_for_clients
resource.setrlimit(resource.RLIMIT_NOFILE, (256, {hard}))
print(room_for_clients(1024), resource.getrlimit(resource.RLIMIT_NOFILE)[0])"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == expected
