"""Turns what a client submitted into token ids and all that its answer needs, or says what is wrong with it."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Protocol, Self

from shardctl.broker.core.interfaces import Boundaries, GrammarMatcher, PreparedPrompt, PromptTile
from shardctl.broker.pictures.decoder_process import DecodedPicture
from shardctl.broker.pictures.reader import PictureReader
from shardctl.broker.text.boundaries import chat_boundaries
from shardctl.broker.text.chat_messages import ChatMessage, normalise_messages, texts_of
from shardctl.broker.text.detokenizer import Detokenizer
from shardctl.broker.text.examples import ExampleReader, answers_that_count
from shardctl.broker.text.fill_in import FillInFormat
from shardctl.broker.text.output_parser import OutputParser
from shardctl.broker.text.picture_parts import SpeltPictures, with_marks, without_marks
from shardctl.broker.text.pooled_texts import PooledTextReader
from shardctl.broker.text.sampling_defaults import SamplingDefaults
from shardctl.broker.text.thinking_formats import THINK_TAGS, ThinkingFormat, ThinkingState
from shardctl.broker.text.tool_call_formats import ToolCallFormat
from shardctl.broker.text.tool_call_parser import ToolCallParser
from shardctl.shared.checkpoint.gguf.file_names import is_gguf
from shardctl.shared.errors import ContextLengthError, InvalidRequestError, ModelError
from shardctl.shared.models.spec import Model
from shardctl.shared.protocol.answer_format import AnswerFormat
from shardctl.shared.protocol.codec import Frame, decode_body
from shardctl.shared.protocol.messages import Body
from shardctl.shared.protocol.options import MAX_COUNTED_TOKENS, Options
from shardctl.shared.protocol.status import TokenizerInfo
from shardctl.shared.protocol.steps import Sampling
from shardctl.shared.protocol.training import Example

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

    def decode(self, tokens: list[int]) -> str: ...

    def describe(self) -> TokenizerInfo: ...

    def encode_chat(
        self, messages: list[dict[str, Any]], answer_format: AnswerFormat, pictures: SpeltPictures | None = None
    ) -> list[int]: ...

    def bytes_of(self, token: int) -> bytes: ...

    def spelling_of(self, token: int) -> bytes: ...

    def grammar(self, answer_format: AnswerFormat, thinking: ThinkingState, size: int) -> GrammarMatcher: ...


class _Tokenized(NamedTuple):
    """A prompt's ids, and what they were made from."""

    ids: list[int]
    pictures: list[DecodedPicture]
    messages: list[ChatMessage]  # empty unless it came as a chat


class PromptReader:
    """Prepares the requests for one model. It is slow, and so runs off the routing loop."""

    def __init__(
        self,
        model: Model,
        vocabulary: Vocabulary,
        pictures: PictureReader | None = None,
        pooled_texts: PooledTextReader | None = None,
        examples: ExampleReader | None = None,
    ) -> None:
        self._model = model
        self._vocabulary = vocabulary
        self._pictures = pictures  # if the model sees
        self._pooled_texts = pooled_texts  # if it embeds or reranks
        self._examples = examples  # if it generates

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
        reader = copy.copy(self)
        reader._model = model
        return reader

    def detokenize(self, tokens: list[int]) -> str:
        self._check_ids("The list", tokens)
        return self._vocabulary.decode(tokens)

    def describe_tokenizer(self) -> TokenizerInfo:
        return self._vocabulary.describe()

    def prepare(self, body: Frame, options: Options) -> PreparedPrompt:
        model = self._model
        vocabulary = self._vocabulary
        sent = decode_body(body)
        if sent.version not in (None, model.version):
            raise ModelError("The broker came back with another version of the model, so this answer cannot go on.")
        if options.embed:
            return self._prepare_pooled(sent, options)
        answer_format = sent.form
        answer_format.check()
        wants_answer = options.max_tokens != 0
        is_computed = wants_answer or options.echo  # otherwise it is only tokenized, and need not fit the context
        limit = model.context if is_computed else max(model.context, MAX_COUNTED_TOKENS)
        self._check_task(sent, is_computed)
        tokenized = self._tokenize(sent, limit, characters_allowed=0 if is_computed else limit)
        prompt = tokenized.ids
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
        tiles: tuple[PromptTile, ...] = ()
        rope_positions = b""
        # An answer that is resumed without its pictures is refused here too.
        if self._pictures and (tokenized.pictures or sent.version is not None):
            tiles = self._pictures.place(prompt, tokenized.pictures)
            rope_positions = self._pictures.rope_positions(len(prompt), tiles)
        if tiles and options.echo and model.tower and model.tower.is_bidirectional:
            raise InvalidRequestError("This model cannot score a prompt with pictures: their rows see later ones.")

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
            boundaries=self._boundaries(tokenized, prompt, answer_format) if takes_snapshots else Boundaries(),
            received=None if sent.version is None else list(sent.received),
            sampling=vocabulary.sampling_defaults.sampling_for(options),
            end_tokens=frozenset() if options.ignore_eos and not guide else end_tokens,
            text=text,
            spell=vocabulary.spelling_of,
            guide=guide,
            mask=guide.advance(list(generated)) if guide else b"",
            tiles=tiles,
            rope_positions=rope_positions,
            # A client that resumes has them already.
            examples=self._read_examples(sent, tokenized) if options.as_examples and sent.version is None else (),
        )

    def _read_examples(self, sent: Body, tokenized: _Tokenized) -> tuple[Example, ...]:
        if self._examples is None:
            raise InvalidRequestError("Only a model that generates text can be trained.")
        if tokenized.pictures:
            raise InvalidRequestError("Pictures cannot be trained on.")
        if isinstance(sent.prompt, str) and sent.completion:
            self._check_size(sent.completion, MAX_COUNTED_TOKENS)
            return (self._examples.of_completion(sent.prompt, sent.completion),)
        if not (isinstance(sent.prompt, list) and tokenized.messages):
            raise InvalidRequestError("An example is a list of messages, or a text with a completion.")
        answers = answers_that_count(sent.prompt, tokenized.messages)
        return tuple(self._examples.of_chat(tokenized.messages, answers, sent.form, len(tokenized.ids)))

    def _prepare_pooled(self, sent: Body, options: Options) -> PreparedPrompt:
        if self._pooled_texts is None:
            raise InvalidRequestError(
                "This model generates text, and can neither embed nor rerank. Name one that can, such as "
                "sentence-transformers/all-MiniLM-L6-v2 or cross-encoder/ms-marco-MiniLM-L6-v2."
            )
        if sent.pictures:
            raise InvalidRequestError("Only text can be embedded or reranked. Leave the pictures out.")
        prompt, query_length = self._pooled_texts.read(sent.prompt, sent.query, self._model.context, options.truncate)
        if not prompt:
            raise InvalidRequestError("The text is empty.")
        self._check_ids("The text", prompt)
        return PreparedPrompt(
            model=self._model,
            prompt=prompt,
            boundaries=Boundaries(),
            received=None,
            sampling=Sampling(),
            end_tokens=frozenset(),
            text=OutputParser(Detokenizer(self._vocabulary.bytes_of, (), []), "never", None),
            spell=self._vocabulary.spelling_of,
            guide=None,
            mask=b"",
            query_length=query_length,
        )

    def _check_task(self, sent: Body, is_computed: bool) -> None:
        """For a request without `embed`. Any model can tokenize."""
        pooling = self._model.architecture.pooling
        if pooling and is_computed:
            does, verb = ("is a reranker", "Rerank") if pooling.is_reranker else ("embeds texts", "Embed")
            raise InvalidRequestError(
                f"This model {does}, and cannot chat or complete. {verb} with it, or name a model that generates text."
            )
        if sent.query is not None:
            raise InvalidRequestError("A query is for a reranker, and needs the option embed.")

    def _tokenize(self, sent: Body, limit: int, characters_allowed: int) -> _Tokenized:
        answer_format = sent.form
        match prompt := sent.prompt:
            case str():
                if answer_format.suffix:
                    prompt = self._fill_in_format().prompt(prompt, answer_format.suffix)
                self._check_size(prompt, characters_allowed)
                pictures = self._decode(sent.pictures, limit)
                spelt = self._spelt(pictures)
                return _Tokenized(self._vocabulary.encode(spelt.expand(prompt) if spelt else prompt), pictures, [])
            case list() if all(type(token) is int for token in prompt):
                return _Tokenized(prompt, self._decode(sent.pictures, limit), [])
            case list() if all(isinstance(message, dict) for message in prompt):
                marked, files = with_marks(prompt, sent.pictures)
                messages = normalise_messages(marked)
                text = "".join(texts_of(messages, answer_format))
                self._check_size(without_marks(text), characters_allowed, turns=len(messages))
                pictures = self._decode(files, limit)
                ids = self._vocabulary.encode_chat(messages, answer_format, self._spelt(pictures))
                return _Tokenized(ids, pictures, messages)
        raise InvalidRequestError("The prompt must be a string, a list of messages or a list of token ids.")

    def _decode(self, files: Sequence[bytes], limit: int) -> list[DecodedPicture]:
        if not files:
            return []
        if self._pictures:
            return self._pictures.decode(files, limit)
        if problem := self._model.tower_problem:
            raise InvalidRequestError(f"This model cannot see pictures, since its vision tower is left out. {problem}")
        if is_gguf(self._model.source.location):
            cause = "it is served without a vision tower. If it has one, give that file with --mmproj, or else name"
        else:
            cause = "it has no vision tower, or is served with --mmproj off. Name"
        raise InvalidRequestError(
            f"This model cannot see pictures: {cause} a model that can: SmolVLM, Qwen3.5, Gemma 3 or Gemma 4."
        )

    def _spelt(self, pictures: list[DecodedPicture]) -> SpeltPictures | None:
        if not (self._pictures and pictures):
            return None
        return SpeltPictures(self._pictures.tokens, [self._pictures.spelling(picture) for picture in pictures])

    def _boundaries(self, tokenized: _Tokenized, prompt: list[int], answer_format: AnswerFormat) -> Boundaries:
        """A resumed chat comes as ids, and has only its format to show that it is one."""
        if (tokenized.messages or answer_format.is_chat) and not answer_format.continues:
            encode_chat = partial(self._vocabulary.encode_chat, pictures=self._spelt(tokenized.pictures))
            with suppress(InvalidRequestError):  # a template may reject a made-up chat
                return chat_boundaries(encode_chat, prompt, tokenized.messages, answer_format)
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
