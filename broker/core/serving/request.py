"""One request: its tokens, which are all that recovery needs, and its numbered events."""

import logging
from array import array
from collections import deque
from collections.abc import Callable

from shardctl.broker.core.interfaces import PreparedPrompt, TextDelta
from shardctl.broker.core.pictures.prompt_pictures import PromptPictures
from shardctl.broker.core.speculation.drafts import Drafts
from shardctl.broker.core.speculation.guide import Guide
from shardctl.shared.errors import Failure, ShardctlError
from shardctl.shared.protocol.messages import Failed, Finished, FinishReason, RequestEvent, Started, Token
from shardctl.shared.protocol.options import Options
from shardctl.shared.protocol.status import Totals
from shardctl.shared.protocol.steps import Sample, SampleRequest, SamplingSetup

log = logging.getLogger(__name__)


class EventStream:
    """The numbered events of one request. Each is kept until the client acknowledges it, because PUB may lose any."""

    def __init__(self, id: str, publish: Callable[[RequestEvent], None], max_backlog: int) -> None:
        self.id = id
        self.next_index = 0
        self.backlog: deque[RequestEvent] = deque()  # published, and not yet acknowledged
        self.is_closed = False  # its last event has been published
        self._publish = publish
        self._max_backlog = max_backlog

    @property
    def is_full(self) -> bool:
        return self.room <= 0

    @property
    def room(self) -> int:
        """For how many more events."""
        return self._max_backlog - len(self.backlog)

    def resume_after(self, received_tokens: int) -> None:
        """Skip the events that the client has from an earlier connection: `Started`, and so many tokens."""
        self.next_index = 1 + received_tokens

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
    """A tokenized prompt and its answer so far. It outlives any pipeline, whose KV cache follows from its tokens."""

    def __init__(
        self,
        *,
        number: int,
        user: object,
        group: object | None,
        stream: EventStream,
        options: Options,
        prepared: PreparedPrompt,
        pictures: PromptPictures,
        guide: Guide | None,
        now: float,
    ) -> None:
        self.number = number  # in order of arrival
        # `user` and `group` are only compared, to share the cluster fairly.
        self.user = user  # a client, or one of those that it serves
        self.group = stream if group is None else group  # the same for the choices of one answer
        self.is_choice = group is not None
        self.stream = stream
        self.options = options
        self.arrived_at = now
        self.prompt_length = len(prepared.prompt)
        self.boundaries = prepared.boundaries
        self.pictures = pictures

        first_reported = 1 if options.echo else self.prompt_length
        received = prepared.received or []
        self.tokens = array("i", prepared.prompt + received[self.prompt_length - first_reported :])
        last_token = prepared.model.architecture.vocabulary - 1
        for placed in pictures.tiles:  # a placeholder may lie past the vocabulary, where penalties cannot count it
            placeholder = min(self.tokens[placed.start], last_token)
            self.tokens[placed.start : placed.end] = array("i", [placeholder]) * (placed.end - placed.start)
        self.reported = first_reported + len(received)  # the position of the next token to report
        self.max_length = self._length_within(prepared.model.context)  # of prompt and answer together

        self.drafts = Drafts()
        self.guide = guide
        # How many workers have failed in a step of this request since it last made progress.
        self.worker_failures = 0
        self._failed_at_position = 0  # the furthest that it had been scheduled at those failures
        self._cached_tokens: int | None = None  # what the prefix cache spared it; None until it is first admitted
        self._last_token_at: float | None = None
        self._prepared = prepared

    @property
    def has_begun(self) -> bool:
        """Whether it has ever been admitted to a KV pool."""
        return self._cached_tokens is not None

    @property
    def known(self) -> int:
        """How many tokens must pass through the model. Nothing is predicted from the last that it may have."""
        return min(len(self.tokens), self.max_length - 1)

    @property
    def horizon(self) -> int:
        """How many rows it may have in the stages, so that none passes its end or overfills its client's backlog."""
        return min(self.max_length - 1, self.reported - 1 + self.stream.room)

    @property
    def may_run_ahead(self) -> bool:
        """Whether a step may give it more than its next token."""
        is_answering = self.reported == len(self.tokens) > self.prompt_length
        return is_answering and self.options.kv_cache and not self.worker_failures

    @property
    def uses_prefix_cache(self) -> bool:
        return self.options.prefix_cache and self.options.kv_cache and not self._prepared.model.architecture.is_encoder

    def cache_key(self, length: int) -> "array[int]":
        """Its first tokens as the prefix cache compares them. Two pictures have the same ids, but other keys."""
        key = self.tokens[:length]
        self.pictures.put_keys(key)
        return key

    def whole_around(self, cut: int) -> range | None:
        """The rows that a cut before that row would divide, though they all see each other."""
        model = self._prepared.model
        if model.architecture.is_encoder:
            return range(self.prompt_length) if 0 < cut < self.prompt_length else None
        if model.tower and model.tower.is_bidirectional and (placed := self.pictures.around(cut)):
            return range(placed.start, placed.end)
        return None

    def with_drafts(self, start: int, end: int) -> "array[int]":
        """A slice of its tokens, followed by its drafts."""
        tokens = self.tokens[start:end]
        known = len(self.tokens)
        if end > known:
            tokens.extend(draft.token for draft in self.drafts.pending[max(start - known, 0) : end - known])
        return tokens

    def fits(self, context: int) -> bool:
        """Whether it can go on in that context."""
        return len(self.tokens) < context or self.max_length <= context

    def use_context(self, context: int) -> None:
        """That of the pipeline that it is given to, which it must fit."""
        self.max_length = self._length_within(context)

    def start(self, model_id: str) -> None:
        prepared = self._prepared
        stream = self.stream
        if prepared.received is None:
            started = Started(
                id=stream.id,
                index=0,
                model=model_id,
                version=prepared.model.version,
                prompt=tuple(prepared.prompt),
                seed=prepared.sampling.seed,
                spelling=prepared.spell(prepared.prompt[0]) if self.options.spell else b"",
                examples=prepared.examples,
            )
            stream.emit(started)
        else:
            stream.resume_after(len(prepared.received))
        log.info("request %r started: %d prompt tokens, at position %d", stream.id, self.prompt_length, self.reported)

    def record_admission(self, cached_tokens: int) -> None:
        """Only the first admission's cache hit is reported. Later ones follow a preemption or a failover."""
        if not self.has_begun:
            self._cached_tokens = min(cached_tokens, self.prompt_length)

    def record_worker_failure(self, scheduled: int) -> None:
        """A worker has failed in a step with this request, which may be the cause."""
        self.worker_failures += 1
        self._failed_at_position = max(self._failed_at_position, scheduled)

    def record_progress(self, confirmed: int) -> None:
        """Once it has passed the position at which workers failed, it was not the cause."""
        if confirmed >= self._failed_at_position:
            self.worker_failures = 0

    def sampling_setup(self, handle: int) -> SamplingSetup:
        return SamplingSetup(handle, self._prepared.sampling, self.prompt_length, self.options.top_logprobs)

    def sample_request(self, handle: int, row: int, position: int) -> SampleRequest:
        """What to ask the last stage for the token at `position`. A token that is known already is only scored."""
        if position < len(self.tokens):
            return SampleRequest(handle, row, position, given=self.tokens[position])
        mask = self.guide.masks[position - len(self.tokens)] if self.guide else b""
        return SampleRequest(handle, row, position, mask=mask)

    def count_drafted(self, count: int, totals: Totals) -> None:
        self.drafts.count_drafted(count)
        totals.count_drafted(count)

    def accept(self, sample: Sample, is_drafted: bool, totals: Totals, now: float) -> bool:
        """Take the token at the next position, and report it. Return whether the rows after it are still of use.

        `is_drafted` says that a guess at it has been put in a step.
        """
        self.worker_failures = 0
        if self.reported < len(self.tokens):  # an echo of the prompt
            self._report(sample, TextDelta())
            return not self.stream.is_closed
        if sample.token in self._prepared.end_tokens:
            self._finish("stop")
            return False
        was_guessed = self.drafts.verify(sample.token)
        if was_guessed and is_drafted:
            self.drafts.count_accepted()
            totals.count_accepted()
        if self.guide:
            self.guide.advance(sample.token, was_guessed)
        self.tokens.append(sample.token)
        self._count_token(totals, now)
        self._report(sample, self._prepared.text.push(sample.token))
        return not self.stream.is_closed and (was_guessed or not is_drafted)

    def _length_within(self, context: int) -> int:
        max_tokens = self.options.max_tokens
        return context if max_tokens is None else min(context, self.prompt_length + max_tokens)

    def _count_token(self, totals: Totals, now: float) -> None:
        if self._last_token_at is None:
            totals.count_first_token(self.prompt_length, now - self.arrived_at)
        else:
            totals.count_later_token(now - self._last_token_at)
        self._last_token_at = now

    def _report(self, sample: Sample, delta: TextDelta) -> None:
        self.reported += 1
        event = Token(
            id=self.stream.id,
            index=self.stream.next_index,
            token=sample.token,
            text=delta.text,
            logprob=sample.logprob,
            top=sample.top,
            thinking=delta.thinking,
            calls=delta.calls,
            spellings=self._spellings(sample) if self.options.spell else (),
        )
        self.stream.emit(event)
        self.finish_if_due()

    def _spellings(self, sample: Sample) -> tuple[bytes, ...]:
        alternatives = [token for token, _ in sample.top]
        return tuple(map(self._prepared.spell, [sample.token, *alternatives]))

    def finish_if_due(self) -> None:
        if self._prepared.text.matched_stop is not None:
            self._finish("stop")
        elif self.reported >= self.max_length:
            self._finish("length")

    def _finish(self, reason: FinishReason) -> None:
        stream = self.stream
        log.info("request %r finished (%s): %d tokens", stream.id, reason, len(self.tokens) - self.prompt_length)
        held_back = self._prepared.text.flush()
        event = Finished(
            id=stream.id,
            index=stream.next_index,
            reason=reason,
            text=held_back.text,
            stop=self._prepared.text.matched_stop,
            cached_tokens=self._cached_tokens or 0,
            thinking=held_back.thinking,
            calls=held_back.calls,
            drafted_tokens=self.drafts.drafted,
            accepted_tokens=self.drafts.accepted,
        )
        stream.emit(event)
