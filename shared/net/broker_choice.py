"""Which broker of a pair a worker or a client connects to."""

from dataclasses import dataclass

from shardctl.shared.errors import InvalidRequestError
from shardctl.shared.net.address import Address
from shardctl.shared.protocol.messages import Leadership, Search

# No attempt is shorter, so that a peer does not spin between two brokers that both turn it away.
_SHORTEST_ATTEMPT_SECONDS = 0.1
# For a broker that is frozen or switched off, and so neither accepts a connection nor refuses it.
_HANDSHAKE_SECONDS = 2.0


@dataclass
class KnownBrokers:
    """What has been learnt of the pair behind one address. Several connections may share it."""

    given: Address  # by the user, or by discovery
    learnt: tuple[Address, ...] = ()  # the broker that last served or answered, and then its partner
    term: int = 0  # of the broker that last served
    recalled: tuple[Address, ...] = ()  # from an earlier process, until a broker has said how things are now

    @property
    def addresses(self) -> list[Address]:
        return list(dict.fromkeys([*self.learnt, self.given, *self.recalled]))


class BrokerChoice:
    """One peer's search for the active broker, without I/O.

    For each connection, call `begin`, connect to `address`, and greet with `search`. Pass on each `Leadership`, and
    connect anew once `leaves` says so. After a connection that was merely closed, the same broker is tried first.
    """

    def __init__(self, known: KnownBrokers, has_key: bool) -> None:
        self.known = known
        self.address = known.addresses[0]
        self.misses = 0  # attempts in a row that no broker has answered
        self._has_key = has_key
        self._began_at = 0.0
        self._is_turned_away = False

    @property
    def has_alternative(self) -> bool:
        return self.known.addresses != [self.address]

    @property
    def may_stay(self) -> bool:
        """Whether to let this broker serve. At a recalled address, it must first say that it is one of a pair."""
        return not self._is_turned_away and self.address not in self.known.recalled

    @property
    def search(self) -> Search:
        return Search(self.known.term, has_lost_other=self.misses > 0)

    def point_at(self, address: Address) -> None:
        self.known.given = address
        self.address = address

    def begin(self, now: float) -> None:
        self._began_at = now
        self._is_turned_away = False

    def hear(self, leadership: Leadership) -> None:
        """A broker in an earlier term is obeyed only once the one in the later term has been tried."""
        known = self.known
        is_stranger = self.address in known.recalled and not leadership.partner
        known.recalled = ()
        if is_stranger:  # the pair is no more, and its port has gone to some other broker
            self._is_turned_away = True
            return
        is_outdated = leadership.term < known.term and self.has_alternative and not self.misses
        self._is_turned_away = is_outdated or not leadership.is_active
        self.misses = 0
        if is_outdated and leadership.is_active:
            return
        known.learnt = (self.address, *self._reachable(leadership.partner))
        if leadership.is_active:
            known.term = leadership.term

    def leaves(self, now: float, is_up: bool, is_refused: bool) -> bool:
        """Whether to give this connection up. If so, `address` is the one to try next."""
        seconds = now - self._began_at
        if seconds < _SHORTEST_ATTEMPT_SECONDS:
            return False
        if self._is_turned_away:
            self._move_on()
            return True
        if self.has_alternative and not is_up and (is_refused or seconds > _HANDSHAKE_SECONDS):
            self.miss()
            return True
        return False

    def miss(self) -> None:
        """This broker does not answer, or has fallen silent."""
        if self.has_alternative:
            self.misses += 1
            self._move_on()

    def _move_on(self) -> None:
        addresses = self.known.addresses
        following = addresses.index(self.address) + 1 if self.address in addresses else 0
        self.address = addresses[following % len(addresses)]

    def _reachable(self, partner: str) -> list[Address]:
        """The partner's address as this machine must spell it, if there is one that it may use."""
        try:
            address = Address.parse(partner)
        except InvalidRequestError:
            return []
        if not address.is_loopback:
            return [address] if self._has_key else []
        if self.address.is_loopback:
            return [address]
        return [Address(self.address.host, address.port)]  # the two share a machine, and it is not this one
