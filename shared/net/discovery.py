"""Finding the broker that a key belongs to, by multicast DNS.

An announcement is only a hint. It counts once the broker at that address has passed the key's own handshake.
"""

import hashlib
import ipaddress
import itertools
import logging
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import zeroconf
import zmq

from shardctl.shared.errors import AuthenticationError
from shardctl.shared.net.address import DEFAULT_ADDRESS, Address
from shardctl.shared.net.keys import Key
from shardctl.shared.net.transport import BrokerLink, Dialer

log = logging.getLogger(__name__)

SERVICE = "_shardctl._tcp.local."

_SEARCH_SECONDS, _HANDSHAKE_SECONDS = 3.0, 1.5


@contextmanager
def announcing(address: Address, key: Key) -> Iterator[None]:
    """On the interfaces that the broker listens on, and so on none if that is loopback."""
    hosts, name = _hosts_of(address), f"{_label(key)}-{address.port}"
    if not hosts:
        yield
        return
    info = zeroconf.ServiceInfo(
        SERVICE, f"{name}.{SERVICE}", address.port, parsed_addresses=hosts, server=f"{name}.local."
    )
    responder = None
    try:
        responder = zeroconf.Zeroconf(interfaces=hosts)
        responder.register_service(info, cooperating_responders=True)
    except (OSError, zeroconf.Error) as error:
        log.warning("this broker cannot announce itself, so workers need --broker: %s", error)
    try:
        yield
    finally:
        if responder:
            responder.close()


def find_broker(key: Key, last_found: Address | None = None) -> Address | None:
    """This machine's own comes first. Raises if the only brokers to be found refuse the key."""
    refusal, local = None, Address.parse(DEFAULT_ADDRESS)
    for address in itertools.chain([local], _announced(key)):
        try:
            if _admits(address, key):
                return address
        except AuthenticationError as error:
            if address != local or last_found in (None, local):  # or else it is another cluster's
                refusal = error
    if refusal:
        raise refusal
    return None


def _announced(key: Key) -> Iterator[Address]:
    deadline, names, tried = time.monotonic() + _SEARCH_SECONDS, set[str](), set[Address]()
    try:
        with zeroconf.Zeroconf() as network:
            zeroconf.ServiceBrowser(network, SERVICE, [lambda name, **_: names.add(name)])
            while time.monotonic() < deadline:
                for name in [name for name in names.copy() if name.startswith(_label(key))]:
                    info = network.get_service_info(SERVICE, name, timeout=1000)
                    found = (
                        {Address(host, info.port) for host in info.parsed_addresses()} if info and info.port else set()
                    )
                    yield from sorted(found - tried, key=str)
                    tried |= found
                time.sleep(0.05)
    except (OSError, RuntimeError, zeroconf.Error) as error:  # as on a machine without a network
        log.debug("cannot look for announcements: %s", error)
        time.sleep(max(deadline - time.monotonic(), 0))


def _admits(address: Address, key: Key) -> bool:
    try:
        socket.create_connection((address.host, address.port), timeout=_HANDSHAKE_SECONDS).close()
    except OSError:
        return False
    dialer, deadline = Dialer(address, key), time.monotonic() + _HANDSHAKE_SECONDS
    line = BrokerLink(dialer)
    try:
        while not line.is_up and time.monotonic() < deadline:
            line.monitor.socket.poll(100, zmq.POLLIN)
            line.poll_disconnected()
        return line.is_up
    finally:
        line.close()
        dialer.close()


def _label(key: Key) -> str:
    """The same for both of a cluster's keys, and of no use to anyone who has neither."""
    return hashlib.sha256(b"shardctl announcement" + key.broker_public).hexdigest()[:20]


def _hosts_of(address: Address) -> list[str]:
    if address.for_local_clients == address:
        hosts = [
            str(entry[4][0])
            for entry in socket.getaddrinfo(address.host, None, socket.AF_INET if not address.is_ipv6 else 0)
        ]
    else:
        hosts = [
            each.address for card in psutil.net_if_addrs().values() for each in card if each.family == socket.AF_INET
        ]
    return sorted({host for host in hosts if not ipaddress.ip_address(host).is_loopback})
