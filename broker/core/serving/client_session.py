"""What the broker keeps for one client: its open requests, and the order in which their prompts are tokenized."""

import logging
from collections import Counter
from dataclasses import dataclass

from shardctl.broker.core.interfaces import PromptTile
from shardctl.broker.core.outbox import Peer
from shardctl.broker.core.placement.deployment import Deployment
from shardctl.broker.core.serving.request import EventStream, Request
from shardctl.shared.protocol.codec import Frame
from shardctl.shared.protocol.options import Options

log = logging.getLogger(__name__)

_PROMPTS_AT_ONCE = 2
_LARGE_PROMPT_BYTES = 16_000


@dataclass(eq=False)
class Submission:
    """A client's request, from its `Submit` until the client has acknowledged the last event."""

    number: int  # by which an operator knows it
    submitted_at: float
    stream: EventStream
    options: Options
    deployment: Deployment
    user: str | None
    group: str | None
    is_further_choice: bool  # it joined a group that was open already
    request: Request | None = None  # once its prompt is tokenized
    tiles: tuple[PromptTile, ...] = ()  # of its pictures, from then on

    @property
    def lane(self) -> object:
        """Prompts in one lane are tokenized in order. A client that names its users asks for no order between them."""
        if self.group is None and self.user is not None:
            return self
        return self.group

    def start(self, request: Request) -> None:
        self.request = request
        request.start(self.deployment.name)
        self.deployment.add(request)

    def cancel(self) -> None:
        if self.request and not self.stream.is_closed:
            log.info("request %r cancelled", self.stream.id)
            self.deployment.remove(self.request)


class ClientSession:
    """One connected client and its open requests.

    Only two of its prompts are tokenized at once, which leaves threads for other clients. They are of different lanes,
    and at most one is large.
    """

    def __init__(self, peer: Peer, topic: bytes, now: float) -> None:
        self.peer = peer
        self.topic = topic  # of its token stream
        self.last_heard_at = now
        self.submissions: dict[str, Submission] = {}  # by request id
        self.pending_prompts: dict[Submission, Frame] = {}  # not yet tokenized, oldest first
        self.further_choices = 0  # how many of the submissions are
        self._group_sizes = Counter[str | None]()
        self._tokenizing: dict[object, int] = {}  # by lane: the bytes of its prompt

    def renew_lease(self, now: float) -> None:
        self.last_heard_at = now

    def has_group(self, group: str | None) -> bool:
        return group is not None and group in self._group_sizes

    def add(self, submission: Submission, body: Frame) -> None:
        self.submissions[submission.stream.id] = submission
        self.pending_prompts[submission] = body
        self._group_sizes[submission.group] += 1
        if submission.is_further_choice:
            self.further_choices += 1

    def remove(self, id: str) -> Submission:
        submission = self.submissions.pop(id)
        self.pending_prompts.pop(submission, None)
        self._group_sizes[submission.group] -= 1
        if not self._group_sizes[submission.group]:
            del self._group_sizes[submission.group]
        if submission.is_further_choice:
            self.further_choices -= 1
        return submission

    def next_to_tokenize(self) -> Submission | None:
        """The oldest prompt that may begin now. A group's first goes ahead of the further choices of others."""
        if len(self._tokenizing) >= _PROMPTS_AT_ONCE:
            return None
        further_choice = None
        for pending in filter(self._may_tokenize, self.pending_prompts):
            if not pending.is_further_choice:
                return pending
            further_choice = further_choice or pending
        return further_choice

    def begin_tokenizing(self, submission: Submission) -> Frame:
        body = self.pending_prompts[submission]
        self._tokenizing[submission.lane] = len(body)
        return body

    def end_tokenizing(self, submission: Submission) -> bool:
        """Return whether the request is still wanted. It may have been cancelled meanwhile."""
        del self._tokenizing[submission.lane]
        return self.pending_prompts.pop(submission, None) is not None

    def _may_tokenize(self, pending: Submission) -> bool:
        if pending.lane in self._tokenizing or pending.deployment.is_opening:
            return False
        is_large = len(self.pending_prompts[pending]) >= _LARGE_PROMPT_BYTES
        return not (is_large and any(size >= _LARGE_PROMPT_BYTES for size in self._tokenizing.values()))
