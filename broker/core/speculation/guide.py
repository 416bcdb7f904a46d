"""The masks of an answer under a grammar: for its next token, and for the token after each of its drafts."""

from collections import deque
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from functools import partial

from shardctl.broker.core.interfaces import GrammarMatcher
from shardctl.broker.core.outbox import Job
from shardctl.broker.core.speculation.drafts import FORCED, Draft, Drafts
from shardctl.shared.errors import InvalidRequestError, ShardctlError


class Guide:
    """One answer's grammar, which is slow and so runs in jobs. It is also the proposer of the tokens that it forces."""

    def __init__(
        self,
        matcher: GrammarMatcher,
        first_mask: bytes,
        end_tokens: Container[int],
        run: Callable[[Job[tuple[list[bytes], list[Draft]]]], None],
        fail: Callable[[ShardctlError], None],
    ) -> None:
        self.masks = deque([first_mask])  # each but the first holds only if the drafts before it are right
        self.is_busy = False
        self._matcher = matcher
        self._unseen: list[int] = []  # tokens of the answer that the matcher has yet to take
        self._end_tokens = end_tokens
        self._run = run
        self._fail = fail

    def advance(self, token: int, was_guessed: bool) -> None:
        self._unseen.append(token)
        self.masks.popleft()
        if not was_guessed:
            self.masks.clear()

    def compute_masks(self, drafts: Drafts, most_drafts: int) -> None:
        """Start a job that refills `masks`, and leaves in `drafts` those that the grammar allows or forces."""

        def done(result: tuple[list[bytes], list[Draft]]) -> None:
            masks, allowed = result
            self.masks += masks
            drafts.replace(allowed)
            self.is_busy = False

        work = partial(self._follow, self._unseen, tuple(drafts.pending), most_drafts)
        self._unseen = []
        self.is_busy = True
        self._run(Job(work, done, self._fail))

    def _follow(self, tokens: list[int], guesses: Sequence[Draft], most: int) -> tuple[list[bytes], list[Draft]]:
        masks = [self._matcher.advance(tokens)]
        allowed: list[Draft] = []
        ahead = None
        with suppress(InvalidRequestError):  # the answer itself may never get there
            while len(allowed) < most:
                guess = guesses[len(allowed)] if len(allowed) < len(guesses) else None
                draft = _next_draft(masks[-1], guess)
                if draft is None or draft.token in self._end_tokens:
                    break
                if guess and guess.token != draft.token:
                    guesses = ()
                ahead = ahead or self._matcher.copy()
                masks.append(ahead.advance([draft.token]))
                allowed.append(draft)
        return masks, allowed


def _next_draft(mask: bytes, guess: Draft | None) -> Draft | None:
    """The only token that the mask allows, or else the guess if it allows that."""
    bits = int.from_bytes(mask, "little")
    if bits.bit_count() == 1:
        return Draft(bits.bit_length() - 1, FORCED)
    return guess if guess and bits >> guess.token & 1 else None
