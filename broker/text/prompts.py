"""Turns what a client submitted into token ids and all that its answer needs, or says what is wrong with it."""

import secrets
from functools import partial
from typing import Any, Protocol

from shardctl.broker.core.interfaces import Guide, Prepared
from shardctl.broker.text.chat_messages import normalise_messages
from shardctl.broker.text.detokenizer import Detokenizer
from shardctl.broker.text.output_parser import END_THINK, THINK, OutputParser, ThinkingState, ToolCallParser
from shardctl.broker.text.tool_call_formats import ToolCallFormat
from shardctl.shared.errors import ContextLengthError, InvalidRequestError, ModelError
from shardctl.shared.models.spec import Model
from shardctl.shared.protocol.answer_format import AnswerFormat
from shardctl.shared.protocol.codec import Frame, decode_body
from shardctl.shared.protocol.options import MAX_COUNTED_TOKENS, Options
from shardctl.shared.protocol.steps import Sampling

# Enough tokens to spell a tag and the line breaks after it.
_TAIL_TOKENS = 16


class Vocabulary(Protocol):
    end_tokens: frozenset[int]
    longest_token: int
    can_think: bool
    call_format: ToolCallFormat

    def encode(self, text: str) -> list[int]: ...

    def encode_chat(self, messages: list[dict[str, Any]], form: AnswerFormat) -> list[int]: ...

    def bytes_of(self, token: int) -> bytes: ...

    def spelling_of(self, token: int) -> bytes: ...

    def grammar(self, form: AnswerFormat, thinking: ThinkingState, size: int) -> Guide: ...


class PromptReader:
    def __init__(self, model: Model, vocabulary: Vocabulary) -> None:
        self._model = model
        self._vocabulary = vocabulary

    @property
    def can_think(self) -> bool:
        return self._vocabulary.can_think

    def prepare(self, body: Frame, options: Options) -> Prepared:
        model, vocabulary, sent = self._model, self._vocabulary, decode_body(body)
        if sent.version not in (None, model.version):
            raise ModelError("The broker came back with another version of the model, so this answer cannot go on.")
        form = sent.form
        form.check()
        is_computed = options.max_tokens != 0 or options.echo
        limit = model.context if is_computed else max(model.context, MAX_COUNTED_TOKENS)
        prompt = self._tokenize(sent.prompt, form, 0 if is_computed else limit)
        if not prompt:
            raise InvalidRequestError("The prompt is empty.")
        generated = sent.received[len(prompt) - 1 if options.echo else 0 :]
        answer = max(len(generated), options.max_tokens != 0)
        if len(prompt) + answer > limit or len(generated) > model.context:
            raise self._too_long(f"{len(prompt):,} tokens", " with the answer" if answer else "")
        self._check_ids("The prompt", [*prompt, *sent.received])
        self._check_ids("logit_bias", [token for token, _ in options.logit_bias])

        thinking = self._thinking(prompt, form)
        text = self._splitter(prompt, form, thinking, options)
        for token in generated:
            text.push(token)
        is_guided = options.max_tokens != 0 and (form.json_schema is not None or form.callable_tools)
        guide = vocabulary.grammar(form, thinking, model.architecture.vocabulary) if is_guided else None
        return Prepared(
            model=model,
            prompt=prompt,
            received=None if sent.version is None else list(sent.received),
            sampling=_sampling(options),
            end_tokens=frozenset() if options.ignore_eos and not guide else vocabulary.end_tokens,
            text=text,
            spell=vocabulary.spelling_of,
            guide=guide,
            mask=guide.advance(list(generated)) if guide else b"",
        )

    def _tokenize(self, prompt: object, form: AnswerFormat, characters_allowed: int) -> list[int]:
        def check_size(characters: int, at_least: int = 0) -> None:
            """Spares the seconds of tokenizing what cannot fit. Each message takes a token at least."""
            at_least += characters // self._vocabulary.longest_token
            if at_least > self._model.context and characters > characters_allowed:
                raise self._too_long(f"{characters:,} characters, at least {at_least:,} tokens")

        match prompt:
            case str():
                check_size(len(prompt))
                return self._vocabulary.encode(prompt)
            case list() if all(type(token) is int for token in prompt):
                return prompt
            case list() if all(isinstance(message, dict) for message in prompt):
                messages = normalise_messages(prompt)
                check_size(sum(len(message["content"]) for message in messages), len(messages))
                return self._vocabulary.encode_chat(messages, form)
        raise InvalidRequestError("The prompt must be a string, a list of messages or a list of token ids.")

    def _thinking(self, prompt: list[int], form: AnswerFormat) -> ThinkingState:
        """Judged by the prompt's ids, which is all that a resuming client sends."""
        if not (form.is_chat and self._vocabulary.can_think):
            return "never"
        tail = b"".join(map(self._vocabulary.spelling_of, prompt[-_TAIL_TOKENS:])).rstrip()
        if tail.endswith(THINK.encode()):
            return "begun"
        return "never" if form.continues or tail.endswith(END_THINK.encode()) else "maybe"

    def _splitter(
        self, prompt: list[int], form: AnswerFormat, thinking: ThinkingState, options: Options
    ) -> OutputParser:
        vocabulary, names = self._vocabulary, [tool.name for tool in form.callable_tools]
        markers = [THINK, END_THINK] * (thinking != "never") + [vocabulary.call_format.marker] * bool(names)
        bytes_of = partial(self._bytes_or_marker, {m.encode() for m in markers}) if markers else vocabulary.bytes_of
        calls = ToolCallParser(vocabulary.call_format, names) if names else None
        return OutputParser(Detokenizer(bytes_of, options.stop, prompt), thinking, calls)

    def _bytes_or_marker(self, markers: set[bytes], token: int) -> bytes:
        """Control tokens are not part of the text, but those that the splitter looks for must reach it."""
        spelling = self._vocabulary.spelling_of(token)
        return spelling if spelling in markers else self._vocabulary.bytes_of(token)

    def _too_long(self, size: str, beside: str = "") -> ContextLengthError:
        return ContextLengthError(
            f"The prompt has {size}, and the context holds {self._model.context:,}{beside}. Shorten it, or serve the "
            "model with a larger --context."
        )

    def _check_ids(self, where: str, tokens: list[int]) -> None:
        size = self._model.architecture.vocabulary
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < size:
                raise InvalidRequestError(f"{where} has the token id {token}; this model's go from 0 to {size - 1:,}.")


def _sampling(options: Options) -> Sampling:
    return Sampling(
        seed=secrets.randbits(31) if options.seed is None else options.seed,
        temperature=options.temperature,
        top_p=options.top_p,
        top_k=options.top_k,
        min_p=options.min_p,
        repetition_penalty=options.repetition_penalty,
        presence_penalty=options.presence_penalty,
        frequency_penalty=options.frequency_penalty,
        logit_bias=options.logit_bias,
    )
