"""A broker's own connection to the other broker of its pair."""

import logging

import zmq

from shardctl.broker.auth.keyring import Keyring
from shardctl.broker.core.standby.paired_broker import PairedBroker
from shardctl.shared.errors import AuthenticationError, BrokerError, ShardctlError
from shardctl.shared.net.address import Address
from shardctl.shared.net.heartbeat import HeartbeatTimer
from shardctl.shared.net.keys import Key
from shardctl.shared.net.transport import BrokerLink, Dialer, receive, send
from shardctl.shared.protocol.codec import decode_for_partner
from shardctl.shared.protocol.messages import Refused

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0


class PartnerLink:
    """The connection on which a broker sends its reports and reads the answers. It mends itself, and never blocks."""

    def __init__(self, broker: PairedBroker, keyring: Keyring | None, poller: zmq.Poller) -> None:
        self._broker = broker
        self._keyring = keyring
        self._poller = poller
        self._target: tuple[str, Key | None] = ("", None)
        self._dialer: Dialer | None = None
        self._link: BrokerLink | None = None
        self._timer = HeartbeatTimer(0.0)
        self._retry_at = 0.0
        self._trouble = ""  # the last that was logged

    def is_among(self, readable: dict[object, int]) -> bool:
        return self._link is not None and (self._link.socket in readable or self._link.monitor.socket in readable)

    def exchange(self, now: float) -> None:
        """Read what has come, and send a report if one is due. Raise if this broker cannot be that one's standby."""
        election = self._broker.election
        partner = election.pairing.partner
        key = self._keyring.key("cluster") if self._keyring and partner else None  # it may have been rotated
        if self._target != (partner, key):
            self.close()
            self._target = (partner, key)
        if not partner or now < self._retry_at:
            return
        try:
            self._exchange(self._link or self._dial(now), now)
        except ShardctlError as error:
            trouble = f"This broker cannot pair with the one at {partner}. {_explain(error)}"
            # Keys and versions are changed on one machine after the other, so a pair that has worked waits for that.
            if not election.is_active and (isinstance(error, BrokerError) or not election.pairing.term):
                raise BrokerError(trouble) from None
            self._warn(trouble)
            self._hang_up()
            self._retry_at = now + _RETRY_SECONDS

    def close(self) -> None:
        self._hang_up()
        if self._dialer:
            self._dialer.close()
        self._dialer = None

    def _exchange(self, link: BrokerLink, now: float) -> None:
        election = self._broker.election
        for header, *_ in receive(link.socket):
            answer = decode_for_partner(header)
            if isinstance(answer, Refused):
                raise answer.failure.error()
            self._timer.heard(now)
            self._trouble = ""
            self._broker.receive_answer(answer)
        if link.poll_disconnected():
            election.lose_partner()
            self._hang_up()
        elif self._timer.is_lost(now):
            self._warn(f"The other broker, at {election.pairing.partner}, does not answer. Still trying.")
            self._hang_up()
        elif link.is_up and (report := self._broker.take_report()):
            send(link.socket, report)
        elif link.is_refused and not link.is_up:
            election.find_port_closed(now)

    def _dial(self, now: float) -> BrokerLink:
        partner, key = self._target
        self._dialer = self._dialer or Dialer(Address.parse(partner), key)
        self._link = BrokerLink(self._dialer, notices_refusal=True)
        self._timer = HeartbeatTimer(now)
        for source in (self._link.socket, self._link.monitor.socket):
            self._poller.register(source, zmq.POLLIN)
        return self._link

    def _hang_up(self) -> None:
        if self._link:
            for source in (self._link.socket, self._link.monitor.socket):
                self._poller.unregister(source)
            self._link.close()
        self._link = None

    def _warn(self, trouble: str) -> None:
        if trouble != self._trouble:
            log.warning("%s", trouble)
        self._trouble = trouble


def _explain(error: ShardctlError) -> str:
    if isinstance(error, AuthenticationError):
        return (
            "Both need the same keys, or both none. Run `shardctl keys --export FILE` on the active broker's machine, "
            "and `shardctl keys --import FILE` on the standby's."
        )
    return str(error)
