"""Outsiders stay out, and one client neither reads nor harms another. Every socket here is the test's own."""

import contextlib
import json
import random
import socket
import stat

import msgspec
import pytest
import zmq

from shardctl import AuthenticationError, BrokerError, Client, LocalCluster
from shardctl.broker.auth.keyring import Keyring
from shardctl.broker.core.settings import BrokerSettings
from shardctl.broker.server import BrokerServer
from shardctl.shared.net.address import Address
from shardctl.shared.net.keys import Key
from shardctl.shared.net.transport import Dialer
from shardctl.shared.protocol.codec import MAX_FRAME_BYTES, MAX_HEADER_BYTES, decode_for_client, encode, encode_body
from shardctl.shared.protocol.messages import TOPIC_BYTES, Body, GetStatus, Hello, StepDone, Submit, Welcome
from shardctl.shared.protocol.options import Options
from tests.cluster.proxy import Proxy
from tests.cluster.streams import is_empty, totals
from tests.exhaustive import exhaustive, matrix
from tests.models import TINY
from tests.processes import READY_SECONDS, Processes, wait_until

ASK = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def locked(tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("locked")) as processes:
        processes.secrets = processes.keys()
        processes.members = [
            processes.broker("--model", TINY, "--require-key", "--log-level", "debug"),
            processes.worker("a", "--key", processes.secrets["cluster"], "--log-level", "debug"),
        ]
        with Client(processes.address, processes.secrets["client"]) as client:
            client.wait_ready(READY_SECONDS)
        yield processes


@pytest.fixture
def raw():
    context = zmq.Context()
    sockets = []

    def connect(kind, address):
        sockets.append(context.socket(kind))
        sockets[-1].connect(address.endpoint)
        return sockets[-1]

    yield connect
    context.destroy(linger=0)


def wrong_keys(locked, tmp_path):
    right = Key.parse(locked.secrets["cluster"])
    return {
        "none": None,
        "another cluster's": Keyring(tmp_path).key("cluster").reveal(),
        "made up": Key("cluster", right.broker_public, bytes(range(32))).reveal(),
        "mistyped": locked.secrets["cluster"][:-9] + "a" * 9,
    }


@matrix("kind", ["none", "another cluster's", "made up", "mistyped"])
def test_no_key_or_a_wrong_one_is_refused_and_told_so(locked, tmp_path, kind):
    key = wrong_keys(locked, tmp_path)[kind]
    with pytest.raises(AuthenticationError, match="key"), Client(locked.address, key, connect_timeout=60) as client:
        client.generate("Hello")
    done = locked.run("worker", "--broker", locked.address, *(("--key", key) if key else ()))
    assert (done.returncode, "Traceback" in done.stderr) == (1, False)
    assert "`shardctl keys`" in done.stderr.splitlines()[-1]


def test_a_key_is_not_taken_by_a_broker_that_cannot_prove_itself(locked, tiny_cluster):
    with Client(tiny_cluster.address, locked.secrets["client"]) as client, pytest.raises(AuthenticationError):
        client.status()


@exhaustive
def test_a_tunnel_whose_broker_is_not_up_yet_is_not_taken_for_a_refusal(processes):
    key = processes.keys()["cluster"]
    with Proxy(processes.port) as tunnel, Client(tunnel.address, key, connect_timeout=None) as client:
        processes.worker("a", "--broker", tunnel.address, "--key", key)
        early = client.submit("Hello", **ASK)
        wait_until(lambda: tunnel.hang_ups > 100)
        processes.broker("--model", TINY, "--require-key")
        wait_until(lambda: client.result(early).finished, READY_SECONDS)


def test_a_client_key_only_generates(locked):
    key = locked.secrets["client"]
    for text in (key, key.replace("-client-", "-cluster-")):  # the role is the broker's to know
        with Client(locked.address, text) as client:
            with pytest.raises(AuthenticationError, match="only generates"):
                client.drain("a")
            assert len(client.generate("Hello", **ASK).tokens) == 8
    done = locked.run("worker", "--broker", locked.address, "--key", key, "--name", "a")
    assert (done.returncode, "only generates" in done.stderr) == (1, True)
    assert locked.members[1].poll() is None


def test_the_wire_is_encrypted_on_both_ports(locked, tiny_cluster):
    def overheard(port, key):
        with Proxy(port) as proxy, Client(proxy.address, key) as client:
            client.generate("A private matter", **ASK)
            return {word for word in (b"private matter", b"logprob") if word in proxy.seen}

    assert overheard(Address.parse(tiny_cluster.address).port, None) == {b"private matter", b"logprob"}
    assert overheard(locked.port, locked.secrets["client"]) == set()


def test_keys_are_private_on_disk_and_in_no_log_or_status(locked):
    assert stat.S_IMODE((locked.home / "state" / "keys.json").stat().st_mode) == 0o600
    status = locked.run("status", "--json", "--broker", locked.address, env={"SHARDCTL_KEY": locked.secrets["client"]})
    shown = status.stdout + "".join(member.log.read_text() for member in locked.members)
    assert f"shardctl worker --broker {locked.address} --key" in shown
    assert '"state": "ready"' in shown
    assert not any(key[-40:] in shown for key in locked.secrets.values())


@exhaustive
def test_a_rotated_key_stops_working_even_on_an_open_connection(processes):
    processes.broker("--require-key")
    old = processes.keys()
    with Client(processes.address, old["client"], connect_timeout=60) as client:
        client.status()
        new = processes.keys("--rotate", "client")
        with pytest.raises(AuthenticationError):
            wait_until(lambda: not client.status())
    assert (new["cluster"], new["client"] != old["client"]) == (old["cluster"], True)
    with Client(processes.address, new["client"]) as client:
        assert client.status()["workers"] == []


def test_a_command_uses_the_keys_on_its_machine_and_only_if_they_fit(locked, tmp_path):
    shown = locked.run("status", "--json", "--broker", locked.address)
    assert [model["id"] for model in json.loads(shown.stdout)["models"]] == [TINY]
    Keyring(tmp_path / "state")
    refused = locked.run("status", "--broker", locked.address, env={"SHARDCTL_HOME": str(tmp_path)})
    assert refused.returncode == 1 and "needs a key" in refused.stderr


@exhaustive
def test_a_broker_asks_for_keys_until_it_is_told_otherwise_and_a_worker_keeps_trying(processes):
    def restart(broker, *options):
        broker.kill()
        broker.wait()
        return processes.broker(*options)

    def workers(key):
        with Client(processes.address, key, connect_timeout=60) as client:
            return [worker["name"] for worker in client.status()["workers"]]

    broker = processes.broker("--require-key")
    key = processes.keys()["cluster"]
    worker = processes.worker("a", "--key", key)
    wait_until(lambda: workers(key) == ["a"], READY_SECONDS)
    broker = restart(broker)
    with pytest.raises(AuthenticationError, match="needs a key"):
        workers(None)
    broker = restart(broker, "--no-require-key")
    assert workers(None) == []
    broker = restart(broker)
    assert workers(None) == []
    wait_until(lambda: "refused this key" in worker.log.read_text())
    restart(broker, "--require-key")
    wait_until(lambda: workers(key) == ["a"])


def test_nothing_leaves_loopback_without_keys():
    with pytest.raises(BrokerError, match="needs keys"):
        BrokerServer(Address("0.0.0.0", 0), BrokerSettings())
    with pytest.raises(AuthenticationError, match="not on loopback"):
        Dialer(Address("192.0.2.1", 7700), None)  # refused before any socket exists


@exhaustive
def test_a_local_cluster_can_ask_for_keys(monkeypatch, processes):
    monkeypatch.setenv("SHARDCTL_HOME", str(processes.home))
    with LocalCluster(TINY, workers=1, require_key=True) as cluster, Client(cluster.address, cluster.key) as client:
        assert len(client.generate("Hello", **ASK).tokens) == 8
        assert cluster.key == processes.keys()["cluster"]


def test_no_subscription_but_the_owners_gets_a_token(tiny_cluster, client, raw):
    address = Address.parse(tiny_cluster.address)
    dropped = totals(client)["dropped_messages"]
    listener = raw(zmq.XSUB, address.stream)
    own = bytes(TOPIC_BYTES)
    for prefix in (b"", *(bytes([first]) for first in range(256)), own):
        listener.send(b"\x01" + prefix)
    wait_until(lambda: totals(client)["dropped_messages"] >= dropped + 257)
    for _ in range(20):  # stray frames make libzmq confuse who subscribed to what
        for _ in range(20):
            listener.send(b"stray")
            listener.send(b"\x01" + own)
        with Client(tiny_cluster.address) as victim:
            assert len(victim.generate("Hello", **ASK).tokens) == 8

    # Its own welcome comes after anything that it could have overheard.
    dealer = raw(zmq.DEALER, address)
    wait_until(lambda: (listener.send(b"\x01" + own), dealer.send(encode(Hello(own))), listener.poll(50))[-1])
    topic, header = listener.recv_multipart()
    assert (topic, type(decode_for_client(header))) == (own, Welcome)


def test_bad_frames_are_dropped_and_counted(tiny_cluster, client, raw):
    choices, valid = random.Random(0), encode(Submit("x", Options(max_tokens=3)))
    bad = [
        *([choices.randbytes(choices.randrange(200))] for _ in range(200)),
        *([valid[:length], b""] for length in range(len(valid))),
        [valid],
        [valid, b"", b""],
        [encode(GetStatus("x")), b"extra"],
        [encode(StepDone("epoch", 0, 0.0))],
        [encode(GetStatus("x" * MAX_HEADER_BYTES))],
        [b"\x91" * 100_000],
    ]
    before, expected = totals(client), client.generate("Hello", **ASK).tokens
    dealer = raw(zmq.DEALER, Address.parse(tiny_cluster.address))
    for frames in bad:
        dealer.send_multipart(frames)
    wait_until(lambda: totals(client)["dropped_messages"] == before["dropped_messages"] + len(bad))

    monitor = dealer.get_monitor_socket(zmq.EVENT_DISCONNECTED)
    dealer.send_multipart([valid, bytes(MAX_FRAME_BYTES + 1)])
    assert monitor.poll(60_000), "an oversize frame should end its connection"
    dealer.disable_monitor()
    assert client.generate("Hello", **ASK).tokens == expected
    assert totals(client)["failovers"] == before["failovers"]


def test_a_peer_that_skips_the_greeting_is_hung_up_on(tiny_cluster):
    header = encode(GetStatus("x"))
    with socket.create_connection(("127.0.0.1", Address.parse(tiny_cluster.address).port), timeout=60) as plain:
        plain.sendall(b"\x01\x00" + bytes([len(header) + 1, 0]) + header)  # ZMTP 1.0: a length and flags, no more
        with contextlib.suppress(ConnectionResetError):
            while answer := plain.recv(4096):
                assert b"forgotten" not in answer


def test_another_protocol_version_is_told_so(tiny_cluster, raw):
    dealer = raw(zmq.DEALER, Address.parse(tiny_cluster.address))
    dealer.send(msgspec.msgpack.encode({"version": 99, "message": {"type": "novel"}}))
    assert "same version of shardctl" in decode_for_client(dealer.recv()).failure.message


@exhaustive
def test_a_client_that_reads_nothing_holds_up_nobody(processes, raw):
    processes.broker("--model", TINY)
    processes.worker("a")
    with Client(processes.address) as client:
        client.wait_ready(READY_SECONDS)
        address = Address.parse(processes.address)
        deaf, stream = raw(zmq.DEALER, address), raw(zmq.SUB, address.stream)
        stream.subscribe(bytes(TOPIC_BYTES))
        deaf.send(encode(Hello(bytes(TOPIC_BYTES))))
        hog = Options(ignore_eos=True, prefix_cache=False, top_logprobs=20)
        for number in range(1000):
            deaf.send_multipart([encode(Submit(str(number), hog)), encode_body(Body([1]))])
        wait_until(lambda: client.status()["requests"]["queued"] > 900)
        assert len(client.generate("Hello", **ASK, prefix_cache=False).tokens) == 8
        assert client.status()["requests"]["queued"] > 500, "it should not have had to wait its turn"
        deaf.close(linger=0)
        wait_until(lambda: is_empty(client), BrokerSettings().lease - 3)  # by its disconnection, not its lease
