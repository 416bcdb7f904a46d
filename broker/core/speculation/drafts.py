"""The guesses at one answer's next tokens, and how often such guesses have been right."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

# A kind's prior counts as so many trials, and each token of the answer leaves this much of the weight of real ones.
_PRIOR_TRIALS = 4
_FADING = 0.98


class DraftKind(NamedTuple):
    """Drafts that are taken to be equally likely: those of one proposer, made with the same confidence."""

    proposer: Literal["look-up", "grammar", "model"]
    prior: float  # the chance that one is right if those before it are, until an answer has shown otherwise


FORCED = DraftKind("grammar", 1.0)
# What a draft model has yet to propose.
FUTURE = DraftKind("model", 0.7)


class Draft(NamedTuple):
    """A guess at one token."""

    token: int
    kind: DraftKind


@dataclass(slots=True)
class _Record:
    """How one kind of draft has fared in an answer."""

    hits: float = 0.0
    trials: float = 0.0
    updated_at: int = 0  # in tokens of the answer


class Drafts:
    """The guesses that follow a request's tokens. They stay apart from those, and outlive any pipeline."""

    def __init__(self) -> None:
        self.pending: list[Draft] = []  # the first is a guess at the next token
        self.revision = 0  # changes with them, and with every new token
        self.wanted = 0  # the draft model is to go on until so many are pending
        self.window = 0  # and to deliver them so many at a time; it reads the request unless this is 0
        self.drafted = 0  # how many have been put in a step
        self.accepted = 0  # how many of those were right
        self._records: dict[DraftKind, _Record] = {}
        self._tokens_seen = 0

    def __len__(self) -> int:
        return len(self.pending)

    def chance(self, kind: DraftKind) -> float:
        """Old results fade, so a kind that has been given up is tried again."""
        record = self._faded(kind)
        return (kind.prior * _PRIOR_TRIALS + record.hits) / (_PRIOR_TRIALS + record.trials)

    def extend(self, drafts: Iterable[Draft]) -> None:
        self.pending += drafts
        self.revision += 1

    def replace(self, drafts: Iterable[Draft]) -> None:
        self.pending = list(drafts)
        self.revision += 1

    def ask_model(self, wanted: int, window: int) -> None:
        self.wanted = wanted
        self.window = window

    def count_drafted(self, count: int) -> None:
        self.drafted += count

    def count_accepted(self) -> None:
        self.accepted += 1

    def verify(self, token: int) -> bool:
        """Take the answer's next token, and say whether it was guessed. If not, every later guess is void."""
        self.revision += 1
        self._tokens_seen += 1
        if not self.pending:
            return False
        draft = self.pending.pop(0)
        is_right = draft.token == token
        self._count(draft.kind, is_right)
        if draft.kind.proposer == "model":
            self._count(FUTURE, is_right)
        if not is_right:
            self.pending.clear()
        return is_right

    def _count(self, kind: DraftKind, is_right: bool) -> None:
        record = self._faded(kind)
        record.trials += 1
        if is_right:
            record.hits += 1

    def _faded(self, kind: DraftKind) -> _Record:
        record = self._records.setdefault(kind, _Record())
        weight = _FADING ** (self._tokens_seen - record.updated_at)
        record.hits *= weight
        record.trials *= weight
        record.updated_at = self._tokens_seen
        return record
