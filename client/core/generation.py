"""One request as its client knows it, which is enough for any broker to carry on with it."""

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from shardctl.client.core.requests import PendingRequest
from shardctl.client.replies import Event, Reply, ToolCall, Usage
from shardctl.shared.protocol.answer_format import PLAIN, AnswerFormat
from shardctl.shared.protocol.codec import encode_body
from shardctl.shared.protocol.messages import Body, Failed, Finished, RequestEvent, Started, Submit, Token
from shardctl.shared.protocol.options import Options


class Generation(PendingRequest):
    """The ids of its tool calls are made from `nonce`."""

    def __init__(
        self,
        id: str,
        prompt: object,
        options: Options,
        form: AnswerFormat = PLAIN,
        wants_logprobs: bool = True,
        nonce: str = "",
    ) -> None:
        super().__init__(id)
        self.options = options
        self.started: Started | None = None
        self.tokens: list[Token] = []
        self.finished: Finished | None = None
        self.on_start: Callable[[], None] = lambda: None
        self._form = form
        self._body = encode_body(Body(prompt, form=form))
        self._wants_logprobs = wants_logprobs
        self._nonce = nonce
        self._call_names: list[str] = []

    @property
    def is_over(self) -> bool:
        return self.finished is not None or self.error is not None

    @property
    def received(self) -> int:
        """How many events have arrived, which is the index of the next."""
        return (self.started is not None) + len(self.tokens) + self.is_over

    def submission(self) -> tuple[Submit, bytes]:
        started = self.started
        if started is None:
            return Submit(self.id, self.options), self._body
        body = Body(started.prompt, started.version, tuple(event.token for event in self.tokens), self._form)
        return Submit(self.id, replace(self.options, model=started.model, seed=started.seed)), encode_body(body)

    def append(self, event: RequestEvent) -> None:
        if isinstance(event, Token | Finished) and event.calls:
            self._call_names += [piece.name for piece in event.calls if piece.name]
        match event:
            case Token():
                self.tokens.append(event)
            case Started():
                self.started, self._body = event, b""
                self.on_start()
                return
            case Finished():
                self.finished = event
            case Failed():
                self.error = event.failure.error()
        self.on_change()

    def events_after(self, seen: int) -> tuple[list[Event], bool]:
        """Return the events after the first `seen`, and whether the last of them closes the stream."""
        finished, error = self.finished, self.error  # read first: another thread may still be adding tokens
        events = [
            Event(
                text=e.text,
                token=e.token,
                logprob=e.logprob if self._wants_logprobs else None,
                top_logprobs=e.top,
                thinking=e.thinking,
                tool_calls=self._calls([e]) if e.calls else (),
            )
            for e in self.tokens[seen:]
        ]
        if error and not events:
            raise error
        if finished:
            text, thinking, calls = finished.text, finished.thinking, self._calls([finished])
            events.append(Event(text=text, token=None, thinking=thinking, tool_calls=calls, reply=self.reply()))
        return events, finished is not None

    def reply(self) -> Reply:
        if self.error:
            raise self.error
        finished, started, events = self.finished, self.started, self.tokens[:]
        prompt = list(started.prompt) if started else []
        parts: list[Token | Finished] = [*events, finished] if finished else [*events]
        return Reply(
            text="".join(part.text for part in parts),
            thinking="".join(part.thinking for part in parts),
            tool_calls=list(self._calls(parts)),
            tokens=[event.token for event in events],
            logprobs=[event.logprob for event in events if self._wants_logprobs],
            top_logprobs=[event.top for event in events if self.options.top_logprobs],
            prompt_ids=prompt,
            seed=started.seed if started else self.options.seed,
            finish_reason=finished.reason if finished else None,
            matched_stop=finished.stop if finished else None,
            usage=Usage(
                prompt_tokens=len(prompt),
                completion_tokens=len(events),
                cached_tokens=finished.cached_tokens if finished else 0,
            ),
        )

    def _calls(self, parts: Iterable[Token | Finished]) -> tuple[ToolCall, ...]:
        arguments: dict[int, list[str]] = {}
        for piece in (piece for part in parts for piece in part.calls):
            arguments.setdefault(piece.index, []).append(piece.arguments)
        return tuple(
            ToolCall(id=f"call_{self._nonce}{index}", name=self._call_names[index], arguments="".join(pieces))
            for index, pieces in arguments.items()
        )
