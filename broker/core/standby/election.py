"""Which broker of a pair is active."""

import logging
import math

from msgspec import Struct
from msgspec.structs import replace

from shardctl.shared.errors import BrokerError
from shardctl.shared.protocol.messages import PartnerReport, Search

log = logging.getLogger(__name__)

# Less than the silence after which workers and clients give a broker up, so that the standby is ready when they come.
PARTNER_SILENCE_SECONDS = 3.0
REPORT_SECONDS = 0.25


class Pairing(Struct, frozen=True, omit_defaults=True):
    """What a broker remembers of its pair across restarts. The state file stores it."""

    term: int = 0  # the highest that it has met; 0 until two brokers have met
    owns_term: bool = False  # it is the broker that was active in that term
    partner: str = ""  # where it reaches the other broker
    partner_name: str = ""  # the address that the other gives as its own
    standby_for: str = ""  # the --standby-for with which this pairing began


class Election:
    """One broker's view of its pair. Where two claim to be active, the higher term wins.

    A broker with a partner starts by standing by. It takes over once it has lost the partner and a worker or a client
    has too, so a cut between the two brokers alone changes nothing.
    """

    def __init__(self, pairing: Pairing, boot_id: str) -> None:
        self.pairing = pairing
        self.is_active = not pairing.partner
        self.latest: PartnerReport | None = None  # from the partner
        self._boot_id = boot_id
        self._heard_at = 0.0

    def has_lost_partner(self, now: float) -> bool:
        return now - self._heard_at > PARTNER_SILENCE_SECONDS

    def lose_partner(self) -> None:
        """Its process is known to be gone, so there is no silence to wait for."""
        self._heard_at = -math.inf

    def find_port_closed(self, now: float) -> None:
        """The partner is gone, unless its own reports go on, as through a firewall that lets one way pass."""
        if self.latest is None or now - self._heard_at > 3 * REPORT_SECONDS:
            self.lose_partner()

    def hear_partner(self, report: PartnerReport, is_answer: bool, now: float) -> bool:
        """Return whether this broker is to follow that report. Raise if it comes from a third broker.

        `is_answer` says that it came on this broker's own connection to its partner.
        """
        if report.boot_id == self._boot_id:
            raise BrokerError("A broker cannot stand by for itself. Give --standby-for the other broker's address.")
        if self.latest and self.latest.boot_id == report.boot_id and report.number < self.latest.number:
            return False  # a later one has overtaken it, on another connection
        self._identify(report, is_answer, now)
        self.latest = report
        self._heard_at = now

        pairing = self.pairing
        if report.is_active and self._yields_to(report):
            if self.is_active or report.term != pairing.term or pairing.owns_term:
                log.warning(
                    "standing by for the broker at %s, which is active in term %d", pairing.partner, report.term
                )
            self.is_active = False
            self.pairing = replace(pairing, term=report.term, owns_term=False)
            return True
        if not self.is_active and pairing.term and self._outranks(report):
            self._take_over(f"the broker at {pairing.partner} has no later term")
        return False

    def hear_witness(self, search: Search, now: float) -> None:
        """A worker or a client has come. If it has lost the other broker as well, this one serves it."""
        pairing = self.pairing
        if not (pairing.term and pairing.partner and search.has_lost_other and self.has_lost_partner(now)):
            return
        if search.term > pairing.term:  # the partner took over unnoticed, and was then lost itself
            self.pairing = replace(pairing, term=search.term, owns_term=False)
        if not (self.is_active and self.pairing.owns_term):
            self._take_over(f"the broker at {pairing.partner} is lost")

    def _identify(self, report: PartnerReport, is_answer: bool, now: float) -> None:
        """Take the sender for the partner, unless another is there."""
        pairing = self.pairing
        is_other = pairing.partner_name not in ("", report.address) and not is_answer
        if is_other and self.latest and self.latest.boot_id != report.boot_id and not self.has_lost_partner(now):
            raise BrokerError(f"That broker is paired with the one at {pairing.partner}, and a pair has only two.")
        if is_other or not pairing.partner:
            log.info("paired with the broker at %s", report.address)
            pairing = replace(pairing, partner=report.address)
        if self.is_active and not pairing.term and not report.term:
            pairing = replace(pairing, term=1, owns_term=True)
        self.pairing = replace(pairing, partner_name=report.address)

    def _yields_to(self, active: PartnerReport) -> bool:
        if self.is_active:
            return not self._outranks(active)
        return active.term >= self.pairing.term

    def _outranks(self, other: PartnerReport) -> bool:
        own = self.pairing
        return (own.term, own.owns_term, self._boot_id) > (other.term, other.owns_term, other.boot_id)

    def _take_over(self, reason: str) -> None:
        """A broker that was only restarted goes on in its term, so that it cannot tie with a partner that took over."""
        if not self.pairing.owns_term:
            self.pairing = replace(self.pairing, term=self.pairing.term + 1, owns_term=True)
        self.is_active = True
        log.warning("active in term %d, since %s", self.pairing.term, reason)
