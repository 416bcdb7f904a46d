"""A `Broker` that is either active, or stands by with its models open."""

import itertools
import logging
import math
from collections.abc import Callable, Sequence

import msgspec
from msgspec.structs import replace

from shardctl.broker.core.broker import Broker
from shardctl.broker.core.interfaces import ModelResolver
from shardctl.broker.core.outbox import Outbox, Peer
from shardctl.broker.core.standby.election import PARTNER_SILENCE_SECONDS, REPORT_SECONDS, Election, Pairing
from shardctl.broker.core.standby.model_list import ModelList, ModelsToOpen
from shardctl.broker.core.standby.tokenizer_cache import TokenizerCache
from shardctl.shared.errors import BrokerError, Failure, ProtocolError
from shardctl.shared.net.keys import Role
from shardctl.shared.protocol import messages as m
from shardctl.shared.protocol.codec import Frame, decode_greeting, pack
from shardctl.shared.protocol.options import ServeOptions
from shardctl.shared.protocol.status import StandbyStatus

log = logging.getLogger(__name__)

# How often a standby tries again to open a model that it could not.
_REOPEN_SECONDS = 10.0
_MAX_PROBLEM_LENGTH = 1000
# A peer that knows nothing of pairs has no other broker to try.
_WITHOUT_CHOICE = m.Search(has_lost_other=True)


class PairedBroker:
    """One broker of a pair, or one that is alone, without I/O. It is driven like the `Broker` that it wraps.

    While it stands by, that `Broker` has no peers and its clock stands still, so a takeover is to it a restart whose
    models are open already. `own_address` gives the address at which a partner at some address reaches this broker.
    """

    def __init__(
        self,
        *,
        boot_id: str,
        pairing: Pairing,
        resolver: ModelResolver,
        new_core: Callable[[ModelResolver], Broker],
        own_address: Callable[[str], str],
    ) -> None:
        self.election = Election(pairing, boot_id)
        self.served = ModelList()  # what to remember, and what the standby is told
        self._boot_id = boot_id
        self._tokenizers = TokenizerCache(resolver)
        self._new_core = new_core
        self._own_address = own_address
        self.core = self._make_core()
        self._to_open: ModelsToOpen = ()
        self._own_model: ServeOptions | None = None  # from --model, here or on the partner
        self._followed = b""  # the partner's list as it was last taken up
        self._problem = ""  # why a model could not be opened while standing by
        self._was_ready = False  # as last logged
        self._outbox = Outbox()
        self._admitted: set[Peer] = set()  # whose messages go straight to the core
        self._searchers: set[Peer] = set()  # those of them that are told when the pair changes
        self._plain_clients: set[Peer] = set()  # those that are clients, and know nothing of pairs
        self._told = self._leadership
        self._report_numbers = itertools.count()
        self._now = 0.0
        self._core_started_at = 0.0
        self._opened_at = 0.0
        self._reported_at = -math.inf
        self._answered_at = -math.inf  # when the partner last answered on this broker's own connection

    def start(self, remembered: ModelList, to_open: ModelsToOpen, own_model: ServeOptions | None) -> None:
        self.served = remembered
        self._to_open = to_open
        self._own_model = own_model
        self._load_models()

    def set_time(self, now: float) -> None:
        if not self.election.is_active:
            self._core_started_at = now
        self._now = now
        self.core.set_time(now - self._core_started_at)

    def receive(self, peer: Peer, role: Role | None, header: bytes, payloads: Sequence[Frame]) -> None:
        if peer in self._admitted or role is None or self._admit(peer, role, header):
            self.core.receive(peer, role, header, payloads)

    def receive_answer(self, report: m.PartnerReport) -> None:
        """Handle the partner's answer to a report."""
        self._answered_at = self._now
        self._hear_partner(report, is_answer=True)

    def disconnected(self, peer: Peer) -> None:
        for peers in (self._admitted, self._searchers, self._plain_clients):
            peers.discard(peer)
        self.core.disconnected(peer)

    def tick(self) -> None:
        if self.election.is_active:
            self.core.tick()
        if any(deployment.is_opening for deployment in self.core.models):
            return
        self._tokenizers.keep_only({deployment.model for deployment in self.core.models})
        if not self.election.is_active:
            self._check_models()
        elif (served := self.served.updated(self.core.models, self._own_model)) != self.served:
            self.served = served
            self._reported_at = -math.inf

    def settle(self) -> Outbox:
        outbox = self.core.settle()
        if self._outbox.sends:
            outbox.sends[:0] = self._outbox.take().sends
        return outbox

    def take_report(self) -> m.PartnerReport | None:
        """What to send to the partner, if it is time to."""
        if not self.election.pairing.partner or self._now - self._reported_at < REPORT_SECONDS:
            return None
        self._reported_at = self._now
        return self._report()

    # Workers and clients

    @property
    def _leadership(self) -> m.Leadership:
        pairing = self.election.pairing
        return m.Leadership(self.election.is_active, pairing.term, pairing.partner)

    def _admit(self, peer: Peer, role: Role, header: bytes) -> bool:
        """Handle a message from a connection that the core has not had yet. Return whether it is for the core."""
        try:
            greeting = decode_greeting(header)
        except ProtocolError:
            return True  # the core refuses it
        if isinstance(greeting, m.PartnerReport):
            self._answer_partner(peer, role, greeting)
            return False
        if greeting:
            self._greet(peer, role, greeting)
        if self.election.is_active:
            self._admitted.add(peer)
        return self.election.is_active

    def _greet(self, peer: Peer, role: Role, greeting: m.Hello | m.Ping) -> None:
        election = self.election
        search = greeting.search or _WITHOUT_CHOICE
        if role != "cluster":  # a client key must not move the term at will
            search = replace(search, term=0)
        was_active = election.is_active
        election.hear_witness(search, self._now)
        self._follow_election(was_active)

        if greeting.search:
            self._outbox.send(peer, self._leadership)
            if election.is_active:
                self._searchers.add(peer)
        elif isinstance(greeting, m.Hello) and election.is_active:
            self._plain_clients.add(peer)
        elif isinstance(greeting, m.Hello) and election.latest and election.latest.is_active:
            error = BrokerError(f"This broker stands by. Use the active one, at {election.pairing.partner}.")
            self._outbox.send(peer, m.Refused(Failure.of(error)))

    def _follow_election(self, was_active: bool) -> None:
        """Act on whatever the election has just decided."""
        if self._leadership != self._told:
            self._told = self._leadership
            self._reported_at = -math.inf
            for peer in sorted(self._searchers):
                self._outbox.send(peer, self._told)
        if was_active and not self.election.is_active:
            for peer in sorted(self._plain_clients):
                self._outbox.send(peer, m.Forgotten())
            for peers in (self._admitted, self._searchers, self._plain_clients):
                peers.clear()
            self._was_ready = False
            self._followed = b""  # so that its list is opened afresh, without the requests and workers of this core
        if self.election.is_active and not was_active and any(each.closed_by for each in self.core.models):
            self._reopen()  # the files may have come since the last try

    # The partner

    def _report(self) -> m.PartnerReport:
        election = self.election
        return m.PartnerReport(
            boot_id=self._boot_id,
            number=next(self._report_numbers),
            address=self._own_address(election.pairing.partner),
            term=election.pairing.term,
            owns_term=election.pairing.owns_term,
            is_active=election.is_active,
            served=pack(self.served) if election.is_active else b"",
            is_ready=bool(self._followed) and not any(each.is_opening for each in self.core.models),
            problem=self._problem,
        )

    def _answer_partner(self, peer: Peer, role: Role, report: m.PartnerReport) -> None:
        try:
            if role != "cluster":
                raise BrokerError("A standby needs the cluster key.")
            self._hear_partner(report, is_answer=False)
        except BrokerError as error:
            self._outbox.send(peer, m.Refused(Failure.of(error)))
        else:
            self._outbox.send(peer, self._report())

    def _hear_partner(self, report: m.PartnerReport, is_answer: bool) -> None:
        try:
            served = msgspec.msgpack.decode(report.served, type=ModelList) if report.is_active else ModelList()
        except (ValueError, RecursionError) as error:
            raise BrokerError(f"The other broker's list of models is malformed: {error}.") from None
        was_active = self.election.is_active
        is_to_follow = self.election.hear_partner(report, is_answer, self._now)
        self._follow_election(was_active)
        if is_to_follow and report.served != self._followed:
            self._followed = report.served
            self.served = served
            self._to_open = served.to_open
            self._own_model = served.own_model
            self._reopen()

    # The models

    def _make_core(self) -> Broker:
        core = self._new_core(self._tokenizers)
        core.describe_standby = self._describe_standby
        return core

    def _reopen(self) -> None:
        self.core = self._make_core()
        self._core_started_at = self._now
        self._load_models()

    def _load_models(self) -> None:
        self._opened_at = self._now
        for options, pinned in self._to_open:
            self.core.models.load(options, pinned)
        self.served.restore_names(self.core.models)

    def _check_models(self) -> None:
        """Note which models this standby could not serve, and try those again from time to time."""
        failures = [f"{each.name}: {each.closed_by.message}" for each in self.core.models if each.closed_by]
        problem = " ".join(failures)[:_MAX_PROBLEM_LENGTH]
        if problem and problem != self._problem:
            log.warning("after a takeover, this broker could not serve %s", problem)
        self._problem = problem
        is_ready = bool(self._followed and self.served.models) and not problem
        if is_ready and not self._was_ready:
            log.info("ready to take over")
        self._was_ready = is_ready
        if problem and self._now - self._opened_at > _REOPEN_SECONDS:
            self._reopen()

    def _describe_standby(self) -> StandbyStatus | None:
        election = self.election
        address = election.pairing.partner
        report = election.latest
        if not address:
            return None
        if report is None or election.has_lost_partner(self._now):
            return StandbyStatus(address, "lost")
        if report.problem:
            return StandbyStatus(address, "incomplete", f"It cannot serve {report.problem}")
        if not report.is_ready:
            return StandbyStatus(address, "opening")
        if self._now - self._answered_at > PARTNER_SILENCE_SECONDS:
            problem = "The active broker cannot connect to it, so workers and clients may not either. Open its ports."
            return StandbyStatus(address, "unreachable", problem)
        return StandbyStatus(address, "ready")
