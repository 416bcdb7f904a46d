"""The links between ranks."""

import secrets
import socket
import time

import pytest

from shardctl.shared.errors import LinkError
from shardctl.shared.net.address import Address
from shardctl.shared.protocol.messages import Rendezvous
from shardctl.worker.parallel import tcp_mesh as mesh_module
from shardctl.worker.parallel.tcp_mesh import TcpMesh
from tests.worker.engines.ranks import at_once, linked


def test_messages_far_larger_than_any_buffer_cross_in_every_direction():
    meshes, sent = linked(3), [secrets.token_bytes(8_000_000 + rank) for rank in range(3)]
    assert at_once(lambda rank: meshes[rank].exchange(sent[rank]) == sent, range(3)) == [True] * 3
    assert at_once(lambda rank: meshes[rank].gather(bytes([rank])), range(3)) == [[b"\0", b"\1", b"\2"], [], []]


def test_strangers_are_hung_up_on_and_hold_nobody_up():
    meshes = [TcpMesh("127.0.0.1", rank, lambda: True) for rank in range(2)]
    where = "127.0.0.1", Address.parse(meshes[0].address).port
    with socket.create_connection(where) as silent, socket.create_connection(where) as posing:
        posing.sendall(b"\1\0" + bytes(16))
        meeting = Rendezvous(tuple(mesh.address for mesh in meshes), secrets.token_bytes(32))
        at_once(lambda mesh: mesh.connect(meeting, lambda: None), meshes)
        assert (silent.recv(1), posing.recv(1)) == (b"", b"")
    assert at_once(lambda mesh: mesh.exchange(b"x"), meshes) == [[b"x", b"x"]] * 2
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(where)


@pytest.mark.parametrize("busy", [0, 1])
def test_a_rank_that_is_busy_for_long_is_not_taken_for_unreachable(monkeypatch, busy):
    monkeypatch.setattr(mesh_module, "LINK_SECONDS", 0.1)
    meshes = [TcpMesh("127.0.0.1", rank, lambda: True) for rank in range(2)]
    meeting = Rendezvous(tuple(mesh.address for mesh in meshes), secrets.token_bytes(32))

    def meet(rank):
        time.sleep(0.4 * (rank == busy))
        meshes[rank].connect(meeting, lambda: time.sleep(0.2 * (rank == busy)))
        return meshes[rank].exchange(b"x")

    assert at_once(meet, range(2)) == [[b"x", b"x"]] * 2


def test_another_key_makes_no_link(monkeypatch):
    monkeypatch.setattr(mesh_module, "LINK_SECONDS", 0.2)
    monkeypatch.setattr(mesh_module, "_BUSY_SECONDS", 0.5)
    meshes = [TcpMesh("127.0.0.1", rank, lambda: True) for rank in range(2)]

    def meet(mesh):
        with pytest.raises(LinkError, match="has no link to 127"):
            mesh.connect(Rendezvous(tuple(each.address for each in meshes), secrets.token_bytes(32)), lambda: None)

    at_once(meet, meshes)


@pytest.mark.parametrize("tamper", [lambda sealed: sealed[:-1] + bytes([sealed[-1] ^ 1]), lambda sealed: sealed * 2])
def test_what_crosses_can_be_neither_read_nor_altered_nor_repeated(tamper):
    first, second = linked(2)
    link = second._links[0]
    link.enqueue(b"activations")
    assert b"activations" not in bytes(link.unsent)
    link.socket.sendall(tamper(bytes(link.unsent)))
    with pytest.raises(LinkError, match="altered"):
        assert first.gather(b"") == [b"", b"activations"]
        first.gather(b"")


def test_a_wait_ends_when_the_peer_goes_or_the_broker_gives_up():
    first, second = linked(2, is_wanted=lambda: False)
    with pytest.raises(LinkError, match="given"):
        first.exchange(b"x")
    second.close()
    with pytest.raises(LinkError, match="rank 1 broke"):
        first.exchange(b"x")
