"""A client's record of one generation request."""

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from shardctl.client.core.requests import PendingRequest
from shardctl.client.replies import Event, Reply, ToolCall, Usage
from shardctl.shared.protocol.answer_format import PLAIN, AnswerFormat
from shardctl.shared.protocol.codec import encode_body
from shardctl.shared.protocol.messages import Body, Failed, Finished, RequestEvent, Started, Submit, Token
from shardctl.shared.protocol.options import Options


class Generation(PendingRequest):
    """One prompt and the events received for it so far, which is enough for any broker to resume it."""

    def __init__(
        self,
        id: str,
        prompt: object,
        options: Options,
        answer_format: AnswerFormat = PLAIN,
        wants_logprobs: bool = True,
        nonce: str = "",
        pictures: tuple[bytes, ...] = (),
        query: str | None = None,
        completion: str | None = None,
    ) -> None:
        super().__init__(id)
        self.options = options
        self.started: Started | None = None
        self.tokens: list[Token] = []
        self.finished: Finished | None = None
        self.user: str | None = None  # this and the next are as in `Submit`
        self.group: str | None = None
        self.sent_to = ""  # the boot id of the broker that has it, if any
        self.broker_deaths = 0  # how many brokers have died with it since its last event
        self.on_start: Callable[[], None] = lambda: None  # called in place of `on_change` for `Started`
        self._answer_format = answer_format
        # Dropped once `Started` has the prompt's ids, except by an embedding, which starts again from its text.
        self._body = encode_body(
            Body(prompt, form=answer_format, pictures=pictures, query=query, completion=completion)
        )
        self._pictures = pictures  # kept until the end, because the ids hold only their places
        self._wants_logprobs = wants_logprobs
        self._nonce = nonce  # makes the ids of its tool calls unique
        self._tool_call_names: list[str] = []

    @property
    def is_over(self) -> bool:
        return self.finished is not None or self.error is not None

    @property
    def received(self) -> int:
        """How many events have arrived, which is the index of the next."""
        count = len(self.tokens)
        if self.started is not None:
            count += 1
        if self.is_over:
            count += 1
        return count

    @property
    def unanswered_bytes(self) -> int:
        """The size of its prompt until the broker has taken it, and then 0. An embedding's stays."""
        return len(self._body)

    def submission(self) -> tuple[Submit, bytes]:
        started = self.started
        if started is None or self.options.embed:
            return Submit(self.id, self.options, self.user, self.group), self._body
        # To resume, pin all that the broker chose the first time.
        options = replace(self.options, model=started.model, seed=started.seed)
        body = Body(
            prompt=started.prompt,
            version=started.version,
            received=tuple(event.token for event in self.tokens),
            form=self._answer_format,
            pictures=self._pictures,
        )
        return Submit(self.id, options, self.user, self.group), encode_body(body)

    def record_broker(self, boot_id: str) -> None:
        """Note which broker answers now. If another had this request, that one has died."""
        if self.sent_to and self.sent_to != boot_id:
            self.broker_deaths += 1
            self.sent_to = ""

    def append(self, event: RequestEvent) -> None:
        self.broker_deaths = 0
        if isinstance(event, Token | Finished) and event.calls:
            self._tool_call_names += [delta.name for delta in event.calls if delta.name]
        match event:
            case Token():
                self.tokens.append(event)
            case Started():
                self.started = event
                if not self.options.embed:
                    self._body = b""
                self.on_start()
                return
            case Finished():
                self.finished = event
            case Failed():
                self.error = event.failure.error()
        if self.is_over:
            self._pictures = ()
        self.on_change()

    def events_after(self, seen: int) -> tuple[list[Event], bool]:
        """Return the events after the first `seen`, and whether the last of them closes the stream."""
        # Read before the tokens, to which another thread may still be adding.
        finished = self.finished
        error = self.error
        events = [self._token_event(token) for token in self.tokens[seen:]]
        if error and not events:
            raise error
        if finished:
            events.append(self._closing_event(finished))
        return events, finished is not None

    def reply(self) -> Reply:
        """Return the answer so far, or raise the request's error."""
        if self.error:
            raise self.error
        # A snapshot, in this order: another thread may still be adding events.
        finished = self.finished
        started = self.started
        tokens = self.tokens.copy()
        prompt = list(started.prompt) if started else []
        parts: list[Token | Finished] = list(tokens)
        if finished:
            parts.append(finished)
        return Reply(
            text="".join(part.text for part in parts),
            thinking="".join(part.thinking for part in parts),
            tool_calls=list(self._tool_calls(parts)),
            tokens=[event.token for event in tokens],
            logprobs=[event.logprob for event in tokens] if self._wants_logprobs else [],
            top_logprobs=[event.top for event in tokens] if self.options.top_logprobs else [],
            prompt_ids=prompt,
            seed=started.seed if started else self.options.seed,
            finish_reason=finished.reason if finished else None,
            matched_stop=finished.stop if finished else None,
            usage=Usage(
                prompt_tokens=len(prompt),
                completion_tokens=len(tokens),
                cached_tokens=finished.cached_tokens if finished else 0,
                drafted_tokens=finished.drafted_tokens if finished else 0,
                accepted_tokens=finished.accepted_tokens if finished else 0,
            ),
        )

    def _token_event(self, token: Token) -> Event:
        return Event(
            text=token.text,
            token=token.token,
            logprob=token.logprob if self._wants_logprobs else None,
            top_logprobs=token.top,
            thinking=token.thinking,
            tool_calls=self._tool_calls([token]) if token.calls else (),
        )

    def _closing_event(self, finished: Finished) -> Event:
        return Event(
            text=finished.text,
            token=None,
            thinking=finished.thinking,
            tool_calls=self._tool_calls([finished]),
            reply=self.reply(),
        )

    def _tool_calls(self, parts: Iterable[Token | Finished]) -> tuple[ToolCall, ...]:
        """Join the deltas in these events, call by call."""
        arguments: dict[int, list[str]] = {}
        for part in parts:
            for delta in part.calls:
                arguments.setdefault(delta.index, []).append(delta.arguments)
        return tuple(
            ToolCall(id=f"call_{self._nonce}{index}", name=self._tool_call_names[index], arguments="".join(pieces))
            for index, pieces in arguments.items()
        )
