"""The clients that are connected, and each request's way from their Submit into a deployment."""

import itertools
import logging
import zlib
from collections.abc import Callable, Iterator
from functools import partial

from shardctl.broker.core.interfaces import PreparedPrompt, PromptPreparer
from shardctl.broker.core.outbox import Job, Outbox, Peer
from shardctl.broker.core.pictures.pixel_budget import PixelBudget
from shardctl.broker.core.pictures.prompt_pictures import PromptPictures
from shardctl.broker.core.placement.deployment import Deployment
from shardctl.broker.core.serving.client_session import ClientSession, Submission
from shardctl.broker.core.serving.embedding_request import EmbeddingRequest
from shardctl.broker.core.serving.request import EventStream, Request
from shardctl.broker.core.settings import BrokerSettings
from shardctl.broker.core.speculation.guide import Guide
from shardctl.shared.byte_sizes import format_bytes
from shardctl.shared.errors import Failure, InvalidRequestError, OverloadedError, RequestCancelledError, ShardctlError
from shardctl.shared.protocol.codec import Frame
from shardctl.shared.protocol.messages import Ack, Acked, Refused, RequestEvent, Submit, Welcome

log = logging.getLogger(__name__)


class ClientRegistry:
    """The connected clients, with their leases and the limits on what they may submit."""

    def __init__(self, boot_id: str, settings: BrokerSettings, outbox: Outbox, clock: Callable[[], float]) -> None:
        self._boot_id = boot_id
        self._settings = settings
        self._outbox = outbox
        self._clock = clock
        self._by_peer: dict[Peer, ClientSession] = {}
        self._request_numbers = itertools.count()
        # Each start counts from elsewhere, so that a number from before it is unlikely to name another request.
        self._submission_numbers = itertools.count(zlib.crc32(boot_id.encode()) % 100_000)
        self._submission_count = 0  # of all clients
        self._further_choices = 0  # how many of those are
        self._pixels = PixelBudget(settings.max_pixel_bytes)

    def __iter__(self) -> Iterator[ClientSession]:
        return iter(list(self._by_peer.values()))

    def is_connected(self, client: ClientSession) -> bool:
        return self._by_peer.get(client.peer) is client

    def heard_from(self, peer: Peer) -> ClientSession | None:
        """Renew a client's lease. Return None if it has not said hello, or its lease has ended."""
        client = self._by_peer.get(peer)
        if client:
            client.renew_lease(self._clock())
        return client

    def hello(self, peer: Peer, topic: bytes) -> None:
        client = self.heard_from(peer)
        if client is None:
            if len(self._by_peer) >= self._settings.max_clients:
                raise OverloadedError(f"The broker has {len(self._by_peer):,} clients, which is its limit. Try later.")
            client = ClientSession(peer, topic, self._clock())
            self._by_peer[peer] = client
        self._outbox.publish(client.topic, Welcome(self._boot_id))

    def submit(self, client: ClientSession, submit: Submit, body: Frame, deployment: Deployment) -> None:
        if submit.id in client.submissions:
            return
        submit.options.check()
        is_further_choice = client.has_group(submit.group)
        self._check_limits(client, len(body), is_further_choice)
        stream = EventStream(submit.id, partial(self._outbox.publish, client.topic), self._settings.max_backlog)
        submission = Submission(
            number=next(self._submission_numbers) % 2**31,
            submitted_at=self._clock(),
            stream=stream,
            options=submit.options,
            deployment=deployment,
            user=submit.user,
            group=submit.group,
            is_further_choice=is_further_choice,
        )
        client.add(submission, body)
        self._submission_count += 1
        if is_further_choice:
            self._further_choices += 1
        self.tokenize_next(client)

    def acknowledge(self, client: ClientSession, ack: Ack) -> None:
        """Drop the events that the client has, and send again those that it asks for."""
        for id, received in ack.received.items():
            if submission := client.submissions.get(id):
                submission.stream.acknowledge(received)
                if submission.stream.is_closed and not submission.stream.backlog:
                    self.cancel(client, id)
        replayed: list[RequestEvent] = []
        for id in dict.fromkeys(ack.replay):
            if id in client.submissions and len(replayed) < self._settings.max_backlog:
                replayed += client.submissions[id].stream.backlog
        self._outbox.send(client.peer, Acked(tuple(replayed)))

    def cancel(self, client: ClientSession, id: str) -> None:
        """Forget a request, and stop it if it still runs."""
        if id in client.submissions:
            submission = client.remove(id)
            self._submission_count -= 1
            if submission.is_further_choice:
                self._further_choices -= 1
            self._pixels.give_back(submission.tiles)
            submission.cancel()

    def open_submissions(self) -> Iterator[tuple[ClientSession, Submission]]:
        """Those that have not ended."""
        for client in self:
            for submission in client.submissions.values():
                if not submission.stream.is_closed:
                    yield client, submission

    def cancel_for_operator(self, number: int) -> None:
        found = next((pair for pair in self.open_submissions() if pair[1].number == number), None)
        if found is None:
            raise InvalidRequestError(f"There is no open request {number}. `shardctl status` lists them.")
        client, submission = found
        error = RequestCancelledError("An operator cancelled this request.")
        if submission.request:
            submission.deployment.fail(submission.request, error)
        else:
            self._refuse(client, submission, error)

    def disconnected(self, peer: Peer) -> None:
        if client := self._by_peer.pop(peer, None):
            for id in list(client.submissions):
                self.cancel(client, id)

    def expire_leases(self) -> None:
        for client in self:
            if self._clock() - client.last_heard_at > self._settings.lease:
                self.disconnected(client.peer)

    def tokenize_next(self, client: ClientSession) -> None:
        """Start on the client's next prompt, and refuse those whose models are closed."""
        while submission := client.next_to_tokenize():
            deployment = submission.deployment
            if deployment.closed_by:
                self._refuse(client, submission, deployment.closed_by.error())
            elif deployment.preparer:
                self._tokenize(client, submission, deployment.preparer)

    def _tokenize(self, client: ClientSession, submission: Submission, preparer: PromptPreparer) -> None:
        def finished(outcome: PreparedPrompt | ShardctlError) -> None:
            if client.end_tokenizing(submission):
                if isinstance(outcome, ShardctlError):
                    self._refuse(client, submission, outcome)
                else:
                    self._start(client, submission, outcome)
            self.tokenize_next(client)

        body = client.begin_tokenizing(submission)
        self._outbox.run(Job(partial(preparer.prepare, body, submission.options), done=finished, failed=finished))

    def _start(self, client: ClientSession, submission: Submission, prepared: PreparedPrompt) -> None:
        def fail(error: ShardctlError) -> None:
            submission.deployment.fail(request, error)

        try:
            self._pixels.take(prepared.tiles)
        except OverloadedError as error:
            self._refuse(client, submission, error)
            return
        submission.tiles = prepared.tiles
        guide = None
        if prepared.guide:
            guide = Guide(prepared.guide, prepared.mask, prepared.end_tokens, self._outbox.run, fail)
        kind = EmbeddingRequest if submission.options.embed else Request
        request = kind(
            number=next(self._request_numbers),
            user=(client, submission.user),
            group=(client, submission.group) if submission.group else None,
            stream=submission.stream,
            options=submission.options,
            prepared=prepared,
            pictures=PromptPictures(prepared, submission.deployment.tiles),
            guide=guide,
            now=self._clock(),
        )
        submission.start(request)

    def _refuse(self, client: ClientSession, submission: Submission, error: ShardctlError) -> None:
        id = submission.stream.id
        log.info("request %r refused: %s", id, error)
        self.cancel(client, id)
        self._outbox.send(client.peer, Refused(Failure.of(error), id))

    def _check_limits(self, client: ClientSession, body_bytes: int, is_further_choice: bool) -> None:
        """Further choices are counted apart, so that they take no other request's place."""
        settings = self._settings
        own_requests = len(client.submissions) - client.further_choices
        all_requests = self._submission_count - self._further_choices
        if is_further_choice and self._further_choices >= settings.max_requests:
            full = f"The broker has {self._further_choices:,} further choices of answers open"
        elif not is_further_choice and own_requests >= settings.max_requests_per_client:
            full = f"This client has {own_requests:,} requests open"
        elif not is_further_choice and all_requests >= settings.max_requests:
            full = f"The broker has {all_requests:,} requests open"
        elif sum(map(len, client.pending_prompts.values())) + body_bytes > settings.max_pending_bytes:
            full = f"This client has {format_bytes(settings.max_pending_bytes)} of prompts waiting to be tokenized"
        else:
            return
        raise OverloadedError(f"{full}, which is the limit. Try again when some have finished.")
