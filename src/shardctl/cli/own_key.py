"""The key of this machine's own broker, for commands that are given none."""

from shardctl.broker.auth.keyring import Keyring
from shardctl.client.blocking import Client
from shardctl.shared.errors import AuthenticationError
from shardctl.shared.paths import state_folder


def own_key_if_needed(address: str, connect_timeout: float) -> str | None:
    """The cluster key that is stored here, if the broker asks for a key and admits that one.

    A handshake shows a key only to the broker that it belongs to, so trying it on another gives nothing away.
    """
    if not Keyring.exists(state_folder()) or _is_admitted(address, None, connect_timeout):
        return None
    key = Keyring(state_folder()).key("cluster").reveal()
    return key if _is_admitted(address, key, connect_timeout) else None


def _is_admitted(address: str, key: str | None, connect_timeout: float) -> bool:
    try:
        with Client(address, key, connect_timeout=connect_timeout) as client:
            client.status()
    except AuthenticationError:
        return False
    return True
