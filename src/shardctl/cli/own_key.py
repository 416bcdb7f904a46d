"""The key of this machine's own broker, for commands that are given none."""

from shardctl.broker.auth.keyring import Keyring
from shardctl.client.blocking import Client
from shardctl.shared.errors import AuthenticationError, BrokerError, InvalidRequestError
from shardctl.shared.net.address import Address
from shardctl.shared.net.keys import Key
from shardctl.shared.net.remembered_pairs import PairFile
from shardctl.shared.paths import state_folder

_PROBE_SECONDS = 3.0


def own_key_if_needed(address: str, connect_timeout: float) -> str | None:
    """The cluster key that is stored here, if the broker asks for a key and admits that one.

    A handshake shows a key only to the broker that it belongs to, so trying it on another gives nothing away.
    """
    if not Keyring.exists(state_folder()):
        return None
    try:
        if _is_admitted(address, None, connect_timeout):
            return None
    except BrokerError:
        if not PairFile(Address.parse(address), _own_key()).others:  # a standby, which only the key leads to
            raise
    key = _own_key().reveal()
    return key if _is_admitted(address, key, connect_timeout) else None


def standby_needs_keys(own: Address, active: Address, uses_keys: bool) -> bool:
    """Whether the active broker is known to ask for keys. Raise if a broker at `own` cannot stand by for it."""
    if not active.is_loopback and own.is_loopback:
        raise InvalidRequestError(
            f"The workers of the broker at {active} could not reach a standby on {own.host}. Add --host 0.0.0.0."
        )
    if uses_keys and not Keyring.exists(state_folder()) and not active.is_loopback:
        raise AuthenticationError(
            "A standby needs the active broker's keys. Run `shardctl keys --export FILE` on its machine, and "
            "`shardctl keys --import FILE` here."
        )
    try:
        return uses_keys or own_key_if_needed(str(active), _PROBE_SECONDS) is not None
    except BrokerError:  # it has not started yet
        return False


def _own_key() -> Key:
    return Keyring(state_folder()).key("cluster")


def _is_admitted(address: str, key: str | None, connect_timeout: float) -> bool:
    try:
        with Client(address, key, connect_timeout=connect_timeout) as client:
            client.status()
    except AuthenticationError:
        return False
    return True
