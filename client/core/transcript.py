"""One request as its client knows it, which is enough for any broker to carry on with it."""

from msgspec.structs import replace

from shardctl.client.core.exchange import Exchange
from shardctl.client.replies import Event, Reply, Usage
from shardctl.shared.codec import encode_body
from shardctl.shared.messages import Body, Failed, Finished, RequestEvent, Started, Submit, Token
from shardctl.shared.options import Options


class Transcript(Exchange):
    def __init__(self, id: str, prompt: object, options: Options, wants_logprobs: bool = True) -> None:
        super().__init__(id)
        self.options = options
        self.started: Started | None = None
        self.tokens: list[Token] = []
        self.finished: Finished | None = None
        self._body = encode_body(Body(prompt))
        self._wants_logprobs = wants_logprobs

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
        body = Body(started.prompt, started.version, tuple(event.token for event in self.tokens))
        return Submit(self.id, replace(self.options, model=started.model, seed=started.seed)), encode_body(body)

    def append(self, event: RequestEvent) -> None:
        match event:
            case Token():
                self.tokens.append(event)
            case Started():
                self.started, self._body = event, b""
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
            Event(text=e.text, token=e.token, logprob=e.logprob if self._wants_logprobs else None, top_logprobs=e.top)
            for e in self.tokens[seen:]
        ]
        if error and not events:
            raise error
        if finished:
            events.append(Event(text=finished.text, token=None, reply=self.reply()))
        return events, finished is not None

    def reply(self) -> Reply:
        if self.error:
            raise self.error
        finished, started, events = self.finished, self.started, self.tokens[:]
        prompt = list(started.prompt) if started else []
        return Reply(
            text="".join(event.text for event in events) + (finished.text if finished else ""),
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
