"""CurveZMQ for the broker's sockets: only the holders of its keys get in, each with the role of its key."""

import logging

import zmq

from shardctl.broker.auth.keyring import Keyring
from shardctl.shared.errors import BrokerError
from shardctl.shared.net.keys import Role
from shardctl.shared.net.transport import Context, Socket, receive

log = logging.getLogger(__name__)


class ZapAuthenticator:
    """The handler of ZeroMQ's authentication requests (ZAP). Without one, CURVE would admit any key."""

    def __init__(self, context: Context, keyring: Keyring) -> None:
        self._keyring = keyring
        self._roles = self._read_roles()
        self.socket = context.socket(zmq.REP)
        self.socket.bind("inproc://zeromq.zap.01")

    def guard(self, listener: Socket) -> None:
        """Make a socket encrypt, and check each peer's key here."""
        listener.curve_server = True
        listener.curve_secretkey = self._keyring.broker_secret
        listener.zap_enforce_domain = 1

    def role(self, user_id: str) -> Role | None:
        return self._roles.get(user_id)

    def answer(self) -> None:
        """Admit or refuse the peers that are in their handshake. A peer's user id is its public key."""
        for version, sequence, _domain, address, _identity, _mechanism, *credentials in receive(self.socket):
            self.refresh()
            user_id = b"".join(credentials).hex()
            if user_id in self._roles:
                self.socket.send_multipart([version, sequence, b"200", b"OK", user_id.encode(), b""])
            else:
                log.warning("refused a key from %s", address.decode())
                self.socket.send_multipart([version, sequence, b"400", b"Unknown key", b"", b""])

    def refresh(self) -> None:
        """Take up the keys that `shardctl keys` has rotated."""
        try:
            if self._keyring.refresh():
                log.info("a key was rotated")
                self._roles = self._read_roles()
        except BrokerError as error:
            log.debug("keeping the keys in use: %s", error)

    def _read_roles(self) -> dict[str, Role]:
        return {public.hex(): role for public, role in self._keyring.roles().items()}
