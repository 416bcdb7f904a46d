"""One request: its tokens, which are all that recovery needs, and its numbered events."""

import logging
from array import array
from collections import deque
from collections.abc import Callable

from shardctl.broker.core.interfaces import Prepared, TextDelta
from shardctl.shared.errors import Failure, ShardctlError
from shardctl.shared.protocol.messages import Failed, Finished, FinishReason, RequestEvent, Started, Token
from shardctl.shared.protocol.options import Options
from shardctl.shared.protocol.steps import Sample, SampleRequest

log = logging.getLogger(__name__)


class Stream:
    """The events of one request. Each is kept until the client has it, because PUB may lose any."""

    def __init__(self, id: str, publish: Callable[[RequestEvent], None], max_backlog: int) -> None:
        self.id = id
        self.next_index = 0
        self.backlog: deque[RequestEvent] = deque()
        self.is_closed = False
        self._publish = publish
        self._max_backlog = max_backlog

    @property
    def is_full(self) -> bool:
        return len(self.backlog) >= self._max_backlog

    def emit(self, event: RequestEvent) -> None:
        self.next_index += 1
        self.is_closed = isinstance(event, Finished | Failed)
        self.backlog.append(event)
        self._publish(event)

    def fail(self, error: ShardctlError) -> None:
        log.info("request %r failed: %s", self.id, error)
        self.emit(Failed(self.id, self.next_index, Failure.of(error)))

    def acknowledge(self, received: int) -> None:
        while self.backlog and self.backlog[0].index < received:
            self.backlog.popleft()


class Request:
    def __init__(
        self, number: int, client: object, stream: Stream, options: Options, prepared: Prepared, now: float
    ) -> None:
        self.number = number
        self.client = client
        self.stream = stream
        self.options = options
        self.arrived = now
        self.prompt_length = len(prepared.prompt)
        self.cached_tokens: int | None = None
        # Workers that failed on this request since it last made progress, and the furthest that it had been sent.
        self.strikes = self.struck_at = 0
        self._prepared = prepared
        self.last_token_at: float | None = None
        # The tokens that may come next, or None while `find_mask` is at work on that.
        self.mask: bytes | None = prepared.mask
        self.find_mask: Callable[[int], None] | None = None

        first_reported = 1 if options.echo else self.prompt_length
        received = prepared.received or []
        self.tokens = array("i", prepared.prompt + received[self.prompt_length - first_reported :])
        # The position of the next token to report.
        self.reported = first_reported + len(received)
        context = prepared.model.context
        self.end = context if options.max_tokens is None else min(context, self.prompt_length + options.max_tokens)

    def start(self, model_id: str) -> None:
        prepared, stream = self._prepared, self.stream
        if prepared.received is None:
            version, seed = prepared.model.version, prepared.sampling.seed
            spelling = prepared.spell(prepared.prompt[0]) if self.options.spell else b""
            stream.emit(Started(stream.id, 0, model_id, version, tuple(prepared.prompt), seed, spelling))
        else:
            stream.next_index = 1 + len(prepared.received)
        log.info("request %r started: %d prompt tokens, at position %d", stream.id, self.prompt_length, self.reported)
        self._finish_if_due()

    @property
    def has_begun(self) -> bool:
        """Whether it has ever been admitted."""
        return self.cached_tokens is not None

    @property
    def known(self) -> int:
        """How many tokens must pass through the model. Nothing is predicted from the very last."""
        return min(len(self.tokens), self.end - 1)

    def draw(self, row: int, position: int) -> SampleRequest:
        top = self.options.top_logprobs
        if position < len(self.tokens):
            return SampleRequest(row, position, given=self.tokens[position], top_logprobs=top)
        sampling = self._prepared.sampling
        history = self.tokens.tobytes() if sampling.needs_history else b""
        return SampleRequest(row, position, sampling, None, history, self.prompt_length, top, self.mask or b"")

    def accept(self, sample: Sample) -> None:
        """Take the token at the next position."""
        self.strikes = 0
        piece, is_new = TextDelta(), self.reported == len(self.tokens)
        if is_new:
            if sample.token in self._prepared.end_tokens:
                self._finish("stop")
                return
            self.tokens.append(sample.token)
            piece = self._prepared.text.push(sample.token)
        self.reported += 1
        stream, (text, thinking, calls), token, top = self.stream, piece, sample.token, sample.top
        spellings = (
            tuple(map(self._prepared.spell, (token, *(other for other, _ in top)))) if self.options.spell else ()
        )
        stream.emit(Token(stream.id, stream.next_index, token, text, sample.logprob, top, thinking, calls, spellings))
        self._finish_if_due()
        if self.find_mask and is_new and not stream.is_closed:
            self.mask = None
            self.find_mask(token)

    def _finish_if_due(self) -> None:
        if self._prepared.text.matched_stop is not None:
            self._finish("stop")
        elif self.reported >= self.end:
            self._finish("length")

    def _finish(self, reason: FinishReason) -> None:
        stream, text = self.stream, self._prepared.text
        log.info("request %r finished (%s): %d tokens", stream.id, reason, len(self.tokens) - self.prompt_length)
        (held, thinking, calls), cached = text.flush(), self.cached_tokens or 0
        stream.emit(Finished(stream.id, stream.next_index, reason, held, text.matched_stop, cached, thinking, calls))
