"""Clients' questions to a model's tokenizer that are no prompts: `Detokenize` and `GetTokenizer`."""

from array import array
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from shardctl.broker.core.interfaces import PromptPreparer
from shardctl.broker.core.outbox import Job, Outbox, Peer
from shardctl.broker.core.placement.deployment import Deployment
from shardctl.shared.errors import Failure, InvalidRequestError, OverloadedError, ShardctlError
from shardctl.shared.protocol.codec import Frame
from shardctl.shared.protocol.messages import Detokenize, GetTokenizer, Refused, StatusReply
from shardctl.shared.protocol.options import MAX_COUNTED_TOKENS
from shardctl.shared.protocol.status import Status, TokenizerInfo

_MAX_QUERIES_PER_CLIENT = 128
_TOKEN_BYTES = 4


class _Query(NamedTuple):
    message: Detokenize | GetTokenizer
    tokens: Frame
    deployment: Deployment


class TokenizerQueries:
    """The queries that wait. One of each client's is answered at a time, away from the routing loop."""

    def __init__(self, outbox: Outbox, status: Callable[[], Status]) -> None:
        self._outbox = outbox
        self._status = status
        self._waiting: dict[Peer, deque[_Query]] = {}
        self._answering: set[Peer] = set()

    def add(self, peer: Peer, message: Detokenize | GetTokenizer, tokens: Frame, deployment: Deployment) -> None:
        if len(tokens) % _TOKEN_BYTES or len(tokens) > MAX_COUNTED_TOKENS * _TOKEN_BYTES:
            raise InvalidRequestError(f"At most {MAX_COUNTED_TOKENS:,} tokens, of 4 bytes each, can be detokenized.")
        queries = self._waiting.setdefault(peer, deque())
        if len(queries) >= _MAX_QUERIES_PER_CLIENT:
            raise OverloadedError(f"This client has {len(queries)} queries waiting for a tokenizer. Try again.")
        queries.append(_Query(message, tokens, deployment))
        self._answer_next(peer)

    def disconnected(self, peer: Peer) -> None:
        self._waiting.pop(peer, None)

    def review(self) -> None:
        """Go on with those that have waited for a model to open."""
        for peer in list(self._waiting):
            self._answer_next(peer)

    def _answer_next(self, peer: Peer) -> None:
        while peer not in self._answering and (query := self._take(peer)):
            deployment = query.deployment
            if deployment.preparer:
                self._answering.add(peer)
                finished = partial(self._finish, peer, query.message.id)
                self._outbox.run(Job(partial(_look_up, deployment.preparer, query), done=finished, failed=finished))
            elif deployment.closed_by:
                self._outbox.send(peer, Refused(deployment.closed_by, query.message.id))

    def _take(self, peer: Peer) -> _Query | None:
        queries = self._waiting.get(peer, deque())
        query = next((query for query in queries if not query.deployment.is_opening), None)
        if query:
            queries.remove(query)
        if not queries:
            self._waiting.pop(peer, None)
        return query

    def _finish(self, peer: Peer, id: str, outcome: str | TokenizerInfo | ShardctlError) -> None:
        match outcome:
            case str():
                self._outbox.send(peer, StatusReply(id, self._status(), text=outcome))
            case TokenizerInfo():
                self._outbox.send(peer, StatusReply(id, self._status(), tokenizer=outcome))
            case _:
                self._outbox.send(peer, Refused(Failure.of(outcome), id))
        self._answering.remove(peer)
        self._answer_next(peer)


def _look_up(preparer: PromptPreparer, query: _Query) -> str | TokenizerInfo:
    if isinstance(query.message, GetTokenizer):
        return preparer.describe_tokenizer()
    return preparer.detokenize(array("i", bytes(query.tokens)).tolist())
