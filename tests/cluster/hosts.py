"""Three hosts in network namespaces of their own: a hub with a bridge, and a and b, each on one of its ports."""

import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest

HUB = "10.77.0.1"


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


@contextmanager
def three_hosts():
    """Yield the command prefix for each host. The namespaces have no way out."""
    if not hasattr(os, "geteuid") or os.geteuid() != 0 or not shutil.which("ip"):
        pytest.skip("network namespaces need root and iproute2")
    spaces = {host: f"shardctl-{os.getpid()}-{host}" for host in ("hub", "a", "b")}
    made = []
    try:
        for space in spaces.values():
            try:
                ip("netns", "add", space)
            except subprocess.CalledProcessError as error:
                pytest.skip(f"network namespaces are not allowed here: {error.stderr.decode().strip()}")
            made.append(space)
            ip("-n", space, "link", "set", "lo", "up")
        hub = spaces["hub"]
        ip("-n", hub, "link", "add", "lan", "address", "02:00:00:77:00:01", "up", "type", "bridge")
        ip("-n", hub, "address", "add", f"{HUB}/24", "dev", "lan")
        for number, host in enumerate("ab", 2):
            ip("-n", hub, "link", "add", f"to-{host}", "type", "veth", "peer", "name", "eth0", "netns", spaces[host])
            ip("-n", hub, "link", "set", f"to-{host}", "master", "lan", "up")
            ip("-n", spaces[host], "address", "add", f"10.77.0.{number}/24", "dev", "eth0")
            ip("-n", spaces[host], "link", "set", "eth0", "up")
        yield {host: ["ip", "netns", "exec", space] for host, space in spaces.items()}
    finally:
        for space in made:
            ip("netns", "delete", space)
