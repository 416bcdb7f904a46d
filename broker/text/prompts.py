"""Turns what a client submitted into token ids and all that its answer needs, or says what is wrong with it."""

from contextlib import suppress
from functools import partial
from typing import Any, Protocol, Self

from shardctl.broker.core.interfaces import Boundaries, GrammarMatcher, PreparedPrompt
from shardctl.broker.text.boundaries import chat_boundaries
from shardctl.broker.text.chat_messages import normalise_messages, texts_of
from shardctl.broker.text.detokenizer import Detokenizer
from shardctl.broker.text.fill_in import FillInFormat
from shardctl.broker.text.output_parser import OutputParser
from shardctl.broker.text.sampling_defaults import SamplingDefaults
from shardctl.broker.text.thinking_formats import THINK_TAGS, ThinkingFormat, ThinkingState
from shardctl.broker.text.tool_call_formats import ToolCallFormat
from shardctl.broker.text.tool_call_parser import ToolCallParser
from shardctl.shared.errors import ContextLengthError, InvalidRequestError, ModelError
from shardctl.shared.models.spec import Model
from shardctl.shared.protocol.answer_format import AnswerFormat
from shardctl.shared.protocol.codec import Frame, decode_body
from shardctl.shared.protocol.options import MAX_COUNTED_TOKENS, Options

# Enough tokens to spell a tag and the line breaks after it.
_TAIL_TOKENS = 16
# Prose has about 4 characters to a token. Text that needs more than this many to fit is counted a slice at a time.
_PLAUSIBLE_TOKEN_LENGTH = 16
_SLICE_CHARACTERS = 32_768


class Vocabulary(Protocol):
    """What a `PromptReader` needs of a tokenizer. `Tokenizer` is the real one."""

    end_tokens: frozenset[int]
    longest_token: int  # in characters
    thinking_format: ThinkingFormat | None  # None for a model that cannot think
    adds_first_space: bool  # as SentencePiece does: a text's first word is spelt with a space that is no part of it
    has_chat_template: bool
    call_format: ToolCallFormat
    fill_in_format: FillInFormat | None
    sampling_defaults: SamplingDefaults

    def encode(self, text: str) -> list[int]: ...

    def encode_chat(self, messages: list[dict[str, Any]], answer_format: AnswerFormat) -> list[int]: ...

    def bytes_of(self, token: int) -> bytes: ...

    def spelling_of(self, token: int) -> bytes: ...

    def grammar(self, answer_format: AnswerFormat, thinking: ThinkingState, size: int) -> GrammarMatcher: ...


class PromptReader:
    """Prepares the requests for one model. It is slow, and so runs off the routing loop."""

    def __init__(self, model: Model, vocabulary: Vocabulary) -> None:
        self._model = model
        self._vocabulary = vocabulary

    @property
    def can_think(self) -> bool:
        return self._vocabulary.thinking_format is not None

    @property
    def has_chat_template(self) -> bool:
        return self._vocabulary.has_chat_template

    @property
    def can_fill_in(self) -> bool:
        return self._vocabulary.fill_in_format is not None

    def for_model(self, model: Model) -> Self:
        return type(self)(model, self._vocabulary)

    def prepare(self, body: Frame, options: Options) -> PreparedPrompt:
        model = self._model
        vocabulary = self._vocabulary
        sent = decode_body(body)
        if sent.version not in (None, model.version):
            raise ModelError("The broker came back with another version of the model, so this answer cannot go on.")
        answer_format = sent.form
        answer_format.check()
        wants_answer = options.max_tokens != 0
        is_computed = wants_answer or options.echo  # otherwise it is only tokenized, and need not fit the context
        limit = model.context if is_computed else max(model.context, MAX_COUNTED_TOKENS)
        prompt = self._tokenize(sent.prompt, answer_format, characters_allowed=0 if is_computed else limit)
        if not prompt:
            raise InvalidRequestError("The prompt is empty.")
        # What a resuming client already has. An echo begins with all of the prompt but its first token.
        echoed = len(prompt) - 1 if options.echo else 0
        generated = sent.received[echoed:]
        answer_tokens = len(generated)
        if wants_answer and not generated:
            answer_tokens = 1  # there must be room for the first
        if len(prompt) + answer_tokens > limit or len(generated) > model.context:
            raise self._too_long(f"{len(prompt):,} tokens", " with the answer" if answer_tokens else "")
        self._check_ids("The prompt", [*prompt, *sent.received])
        self._check_ids("logit_bias", [token for token, _ in options.logit_bias])

        thinking = self._thinking_state(prompt, answer_format)
        text = self._output_parser(prompt, answer_format, thinking, options)
        for token in generated:
            text.push(token)
        is_guided = wants_answer and (answer_format.json_schema is not None or answer_format.callable_tools)
        guide = vocabulary.grammar(answer_format, thinking, model.architecture.vocabulary) if is_guided else None
        end_tokens = vocabulary.end_tokens
        if answer_format.suffix:
            end_tokens |= self._fill_in_format().end_tokens
        takes_snapshots = is_computed and options.prefix_cache and model.bounded_state.exists
        return PreparedPrompt(
            model=model,
            prompt=prompt,
            boundaries=self._boundaries(sent.prompt, prompt, answer_format) if takes_snapshots else Boundaries(),
            received=None if sent.version is None else list(sent.received),
            sampling=vocabulary.sampling_defaults.sampling_for(options),
            end_tokens=frozenset() if options.ignore_eos and not guide else end_tokens,
            text=text,
            spell=vocabulary.spelling_of,
            guide=guide,
            mask=guide.advance(list(generated)) if guide else b"",
        )

    def _tokenize(self, prompt: object, answer_format: AnswerFormat, characters_allowed: int) -> list[int]:
        match prompt:
            case str():
                if answer_format.suffix:
                    prompt = self._fill_in_format().prompt(prompt, answer_format.suffix)
                self._check_size(prompt, characters_allowed)
                return self._vocabulary.encode(prompt)
            case list() if all(type(token) is int for token in prompt):
                return prompt
            case list() if all(isinstance(message, dict) for message in prompt):
                messages = normalise_messages(prompt)
                text = "".join(texts_of(messages, answer_format))
                self._check_size(text, characters_allowed, turns=len(messages))
                return self._vocabulary.encode_chat(messages, answer_format)
        raise InvalidRequestError("The prompt must be a string, a list of messages or a list of token ids.")

    def _boundaries(self, sent: object, prompt: list[int], answer_format: AnswerFormat) -> Boundaries:
        """A resumed chat comes as ids, and has only its format to show that it is one."""
        messages = normalise_messages(sent) if isinstance(sent, list) and isinstance(sent[0], dict) else []
        if (messages or answer_format.is_chat) and not answer_format.continues:
            with suppress(InvalidRequestError):  # a template may reject a made-up chat
                return chat_boundaries(self._vocabulary.encode_chat, prompt, messages, answer_format)
        return Boundaries(stable=len(prompt) - 1)  # when it comes again, its last token is computed again

    def _fill_in_format(self) -> FillInFormat:
        if self._vocabulary.fill_in_format is None:
            raise InvalidRequestError(
                "suffix needs a model with fill-in-the-middle tokens, such as Qwen2.5-Coder, and this one has none."
            )
        return self._vocabulary.fill_in_format

    def _check_size(self, text: str, characters_allowed: int, turns: int = 0) -> None:
        """Refuse what cannot fit before spending seconds on parsing, rendering and tokenizing all of it."""
        if len(text) <= characters_allowed:
            return
        context = self._model.context
        at_least = turns + len(text) // self._vocabulary.longest_token
        if at_least <= context and len(text) > context * _PLAUSIBLE_TOKEN_LENGTH:
            at_least = self._count_until_full(text)
        if at_least > context:
            raise self._too_long(f"{len(text):,} characters, at least {at_least:,} tokens")

    def _count_until_full(self, text: str) -> int:
        """Count the tokens of a text, but stop once they pass the context."""
        count = 0
        for start in range(0, len(text), _SLICE_CHARACTERS):
            count += len(self._vocabulary.encode(text[start : start + _SLICE_CHARACTERS]))
            if count > self._model.context:
                break
        return count

    def _thinking_state(self, prompt: list[int], answer_format: AnswerFormat) -> ThinkingState:
        """Judge by the prompt's ids, which are all that a resuming client sends."""
        format = self._vocabulary.thinking_format
        if not (answer_format.is_chat and format):
            return "never"
        tail = b"".join(map(self._vocabulary.spelling_of, prompt[-_TAIL_TOKENS:])).rstrip()
        if tail.endswith(format.start.rstrip().encode()):
            return "begun"
        is_closed = tail.endswith(format.end.rstrip().encode()) and not format.ends_every_prompt
        return "never" if answer_format.continues or is_closed else "maybe"

    def _output_parser(
        self, prompt: list[int], answer_format: AnswerFormat, thinking: ThinkingState, options: Options
    ) -> OutputParser:
        vocabulary = self._vocabulary
        thinking_format = (vocabulary.thinking_format if answer_format.is_chat else None) or THINK_TAGS
        markers: set[bytes] = set()
        if thinking != "never" or thinking_format.before_answer:
            markers.update(tag.encode() for tag in thinking_format.tags)
        tool_calls = None
        if tools := answer_format.callable_tools:
            markers.update(tag.encode() for tag in vocabulary.call_format.tags)
            tool_calls = ToolCallParser(vocabulary.call_format, tools)
        bytes_of = partial(self._bytes_or_marker, markers) if markers else vocabulary.bytes_of
        begins_text = answer_format.is_chat and not answer_format.continues
        detokenizer = Detokenizer(bytes_of, options.stop, prompt, begins_text and vocabulary.adds_first_space)
        return OutputParser(detokenizer, thinking, tool_calls, thinking_format)

    def _bytes_or_marker(self, markers: set[bytes], token: int) -> bytes:
        """Like `bytes_of`, but keep the control tokens that the output parser looks for."""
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
