"""Finding the broker that a key belongs to, by multicast DNS.

An announcement is only a hint. It counts once the broker at that address has passed the key's own handshake.
"""

import hashlib
import ipaddress
import itertools
import logging
import secrets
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

_SEARCH_SECONDS = 3.0
_HANDSHAKE_SECONDS = 1.5


@contextmanager
def announcing(address: Address, key: Key) -> Iterator[None]:
    """Announce a broker on the interfaces that it listens on, other than loopback."""
    hosts = _hosts_of(address)
    name = f"{_label(key)}-{address.port}-{secrets.token_hex(4)}"  # a standby has the same label, and maybe port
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
    """Find a broker that accepts the key, on this machine first. Raise if the only ones to be found refuse it."""
    local = Address.parse(DEFAULT_ADDRESS)
    refusal = None
    for address in itertools.chain([local], _announced(key)):
        try:
            if _accepts_key(address, key):
                return address
        except AuthenticationError as error:
            is_of_another_cluster = address == local and last_found not in (None, local)
            if not is_of_another_cluster:
                refusal = error
    if refusal:
        raise refusal
    return None


def _announced(key: Key) -> Iterator[Address]:
    """Yield each address that is announced under this key's label, for a few seconds."""
    deadline = time.monotonic() + _SEARCH_SECONDS
    names: set[str] = set()  # the browser's thread adds to it
    tried: set[Address] = set()
    try:
        with zeroconf.Zeroconf() as network:
            zeroconf.ServiceBrowser(network, SERVICE, [lambda name, **_: names.add(name)])
            while time.monotonic() < deadline:
                for name in [name for name in names.copy() if name.startswith(_label(key))]:
                    info = network.get_service_info(SERVICE, name, timeout=1000)
                    if not info or not info.port:
                        continue
                    found = {Address(host, info.port) for host in info.parsed_addresses()}
                    yield from sorted(found - tried, key=str)
                    tried |= found
                time.sleep(0.05)
    except (OSError, RuntimeError, zeroconf.Error) as error:  # as on a machine without a network
        log.debug("cannot look for announcements: %s", error)
        time.sleep(max(deadline - time.monotonic(), 0))


def _accepts_key(address: Address, key: Key) -> bool:
    try:
        socket.create_connection((address.host, address.port), timeout=_HANDSHAKE_SECONDS).close()
    except OSError:
        return False
    dialer = Dialer(address, key)
    deadline = time.monotonic() + _HANDSHAKE_SECONDS
    link = BrokerLink(dialer)
    try:
        while not link.is_up and time.monotonic() < deadline:
            link.monitor.socket.poll(100, zmq.POLLIN)
            link.poll_disconnected()  # for its effect on `is_up`, and to raise on a refusal
        return link.is_up
    finally:
        link.close()
        dialer.close()


def _label(key: Key) -> str:
    """Name a cluster. The name is the same for both of its keys, and of no use to anyone who has neither."""
    return hashlib.sha256(b"shardctl announcement" + key.broker_public).hexdigest()[:20]


def _hosts_of(address: Address) -> list[str]:
    """Return the IP addresses that a listener at this address has, other than loopback."""
    if address.is_wildcard:
        interfaces = psutil.net_if_addrs().values()
        hosts = [entry.address for entries in interfaces for entry in entries if entry.family == socket.AF_INET]
    else:
        family = socket.AF_UNSPEC if address.is_ipv6 else socket.AF_INET
        hosts = [str(where[0]) for *_, where in socket.getaddrinfo(address.host, None, family)]
    return sorted({host for host in hosts if not ipaddress.ip_address(host).is_loopback})
