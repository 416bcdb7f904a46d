"""A checkpoint's tokenizer, chat template and end-of-text tokens."""

import inspect
import os
import re
import threading
from collections.abc import Iterable
from contextlib import suppress
from datetime import date
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from tokenizers import normalizers

from shardctl.broker.core.interfaces import GrammarMatcher
from shardctl.broker.text.chat_messages import (
    ChatMessage,
    nested_keys,
    stricter_chats,
    with_system_in_last_user_turn,
    with_thinking_apart,
    with_thinking_tags,
    with_thinking_under,
)
from shardctl.broker.text.fill_in import fill_in_format
from shardctl.broker.text.grammar import GrammarWriter
from shardctl.broker.text.grammar_tokens import GrammarTokens
from shardctl.broker.text.picture_parts import SpeltPictures, count_marks, with_pictures, with_text_as_part
from shardctl.broker.text.sampling_defaults import SamplingDefaults
from shardctl.broker.text.special_frame import SpecialFrame
from shardctl.broker.text.thinking_formats import THINK_TAGS, ThinkingState, thinking_format
from shardctl.broker.text.tool_call_formats import call_format
from shardctl.broker.text.tools_in_messages import for_template
from shardctl.broker.text.trusted_tags import TrustedTags
from shardctl.shared.checkpoint.container import Container
from shardctl.shared.errors import InvalidRequestError, ModelError
from shardctl.shared.protocol.answer_format import AnswerFormat

# transformers imports its parts lazily, which fails if two threads do it at once.
_LOADING = threading.Lock()
# Early conversions of these families name only the end of a document, and their answers would never stop.
_ENDS_OF_TURN = (
    "<|eot_id|>", "<|eom_id|>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<|im_end|>", "<|end|>", "<|return|>",
    "<|call|>", "<end_of_utterance>",
)  # fmt: skip
_TAG = re.compile(r"<[!-~]*>")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# A byte-level vocabulary spells each byte as a printable character: itself where it can, else one from 256 up.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF_CHARACTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}

_Value = TypeVar("_Value")


class Tokenizer:
    """A model's tokenizer with its chat template. It is safe to use from several threads."""

    def __init__(self, container: Container) -> None:
        self._name = container.repository.source.location
        files = container.tokenizer_files()
        self._tokenizer = _load(self._name, files.folder)
        self._backend = self._tokenizer.backend_tokenizer
        self._added = self._backend.get_added_tokens_decoder()
        decoder = self._backend.decoder.__getstate__().decode() if self._backend.decoder else ""
        self._is_byte_level = '"ByteLevel"' in decoder
        self._has_byte_tokens = '"ByteFallback"' in decoder
        self.adds_first_space = bool(decoder) and self._backend.decoder.decode(["▁a"]) == "a"
        templates = self._tokenizer.chat_template = self._tokenizer.chat_template or files.chat_template
        self._template = "\n".join(templates.values()) if isinstance(templates, dict) else str(templates)
        self._control_tokens: list[str] = []
        listed = self._tokenizer.chat_control_tokens or ()
        self.add_control_tokens(
            added.content
            for added in self._added.values()
            if added.special or added.content in listed or added.content in self._template
        )
        self.call_format = call_format(self._template)
        self.fill_in_format = fill_in_format({added.content: token for token, added in self._added.items()})
        self.sampling_defaults = SamplingDefaults(self._name, files.generation_config)
        self.has_chat_template = bool(self._tokenizer.chat_template)
        self.thinking_format = thinking_format(self._template)
        self.truncates_left: bool = self._tokenizer.truncation_side == "left"
        self._drops_system_prompt = cache(self._probe_system_prompt)
        self._wants_parts = cache(self._probe_parts)
        self._shows_pictures = cache(self._probe_pictures)
        self._grammar_writer: GrammarWriter | None = None
        self._grammar_lock = threading.Lock()
        self.end_tokens = files.end_tokens.union([self._tokenizer.eos_token_id, *self._ends_of_turn()]) - {None}
        self.longest_token = max(map(len, self._backend.get_vocab()))
        self.bytes_of = cache(self._bytes_of)
        # Each time that transformers tokenizes, it writes its settings to the shared backend.
        self._lock = threading.Lock()

    def add_control_tokens(self, tokens: Iterable[str]) -> None:
        """Keep these as text too, wherever a chat spells them. Only added tokens can be."""
        added = {added.content for added in self._added.values() if added.content.strip()}
        self._control_tokens = sorted(added.intersection([*self._control_tokens, *tokens]))
        longest_first = sorted(self._control_tokens, key=len, reverse=True)
        self._control_pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def read_in_lower_case(self) -> None:
        """Special tokens are still found as they are spelt."""
        others = [self._backend.normalizer] if self._backend.normalizer is not None else []
        self._backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *others])

    def token_id(self, token: str) -> int | None:
        found: int | None = self._backend.token_to_id(token)
        return found

    def special_frame(self, is_pair: bool) -> SpecialFrame:
        with self._lock:
            return SpecialFrame.of(self._backend.encode("a", "a" if is_pair else None))

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        with self._lock:
            self._backend.encode_special_tokens = False
            # Unlike `encode`, this releases the GIL.
            ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def encode_chat(
        self, messages: list[ChatMessage], answer_format: AnswerFormat, pictures: SpeltPictures | None = None
    ) -> list[int]:
        """Apply the chat template and tokenize. A control token written inside a message or a tool stays text."""
        if not self.has_chat_template:
            raise InvalidRequestError(f"{self._name} has no chat template. Send plain text, or use --raw.")
        tags = TrustedTags(self._control_tokens)
        messages, tools = for_template(messages, answer_format.tools, self.call_format, tags.trust)
        messages = self._with_past_thinking(messages, answer_format.continues, tags)
        self._check_keys([messages, tools], "a tool's schema or arguments")
        self._check_template_kwargs(answer_format.chat_template_kwargs or {})
        if messages[0]["role"] == "system" and self._drops_system_prompt(messages[-1]["role"] == "user"):
            messages = with_system_in_last_user_turn(messages)
        if pictures:
            pictures = pictures._replace(spellings=pictures.spellings[: count_marks(messages)])
        try:
            return self._apply_template(messages, tools, answer_format, tags, pictures)
        except Exception as error:  # a template may raise anything
            for rewritten in stricter_chats(messages, shows_system=not self._drops_system_prompt(False)):
                with suppress(Exception):
                    return self._apply_template(rewritten, tools, answer_format, tags, pictures)
            raise InvalidRequestError(f"The chat template of {self._name} rejects these messages: {error}") from None

    def spelling_of(self, token: int) -> bytes:
        """Return a token's bytes. Unlike `bytes_of`, this shows control tokens."""
        return self.bytes_of(token) or (self._backend.id_to_token(token) or "").encode()

    def grammar(self, answer_format: AnswerFormat, thinking: ThinkingState, size: int) -> GrammarMatcher:
        """Build the grammar of one answer. `size` is the number of logits, and so of bits in a mask."""
        if not self.end_tokens:
            raise InvalidRequestError(f"{self._name} has no end-of-text token, which tools and schemas need.")
        with self._grammar_lock:
            if self._grammar_writer is None:  # takes about a second
                self._grammar_writer = GrammarWriter(
                    self._grammar_tokens(size).tokenizer(self.end_tokens),
                    self._backend.token_to_id,
                    self.call_format,
                    self.adds_first_space,
                    self.thinking_format or THINK_TAGS,
                )
        return self._grammar_writer.grammar(answer_format, thinking)

    def _check_keys(self, value: object, where: str) -> None:
        """Refuse control tokens in keys, since transformers keeps them as text only in values."""
        for key in set(nested_keys(value)):
            if control := next((token for token in self._control_tokens if token in key), None):
                raise InvalidRequestError(f"A key in {where} holds the control token {control}.")

    def _check_template_kwargs(self, given: dict[str, Any]) -> None:
        """Refuse names that transformers would take as its own options, such as another template to run."""
        options = inspect.signature(self._tokenizer.apply_chat_template).parameters
        reserved = {*options, *self._tokenizer.special_tokens_map, "self", "messages", "conversations"}
        if taken := sorted(reserved & given.keys()):
            raise InvalidRequestError(f"chat_template_kwargs cannot set {taken[0]}.")
        self._check_keys(given, "chat_template_kwargs")

    def _with_past_thinking(self, messages: list[ChatMessage], continues: bool, tags: TrustedTags) -> list[ChatMessage]:
        format = self.thinking_format
        if not format:
            return messages
        messages = [with_thinking_under(format.key, message) for message in messages]
        if not continues:
            return [with_thinking_tags(message, format, tags.trust) for message in messages]
        # transformers looks for the text of an unfinished answer in the prompt, and would miss one with trusted tags.
        *past, last = messages
        if "reasoning_content" in self._template:
            last = with_thinking_apart(last, format)
        return [*(with_thinking_tags(message, format, tags.trust) for message in past), last]

    def _apply_template(
        self,
        messages: list[ChatMessage],
        tools: Any,
        answer_format: AnswerFormat,
        tags: TrustedTags,
        pictures: SpeltPictures | None,
    ) -> list[int]:
        # Without a date, Llama 3.1's template gives one in 2024. A resumed request sends ids, so its date stays.
        template_kwargs: dict[str, Any] = {"date_string": date.today().strftime("%d %b %Y")}
        template_kwargs |= answer_format.chat_template_kwargs or {}
        if answer_format.thinking is not None:
            template_kwargs["enable_thinking"] = answer_format.thinking
        if self.thinking_format and isinstance(is_on := template_kwargs.get("enable_thinking"), bool):
            template_kwargs = self.thinking_format.switches(is_on) | template_kwargs
        messages = [tags.mend(message) for message in self._quoted(messages)]
        if pictures:
            are_shown = self._shows_pictures(pictures.tokens.placeholder)
            messages = [with_pictures(message, pictures.tokens, are_shown) for message in messages]
        text = self._render(
            self._in_wanted_shape(messages),
            tools=self._quoted(tools),
            add_generation_prompt=not answer_format.continues,
            continue_final_message=answer_format.continues,
            **self._quoted(template_kwargs),
        )
        if pictures:
            text = pictures.expand(text, quoted=self._quoted(pictures.tokens.placeholder))
        with self._lock:
            ids: list[int] = self._tokenizer(text, add_special_tokens=False, sanitize_control_tokens=True).input_ids
        return ids

    def _quoted(self, value: _Value) -> _Value:
        """Mark the control tokens in every string, so that `sanitize_control_tokens` keeps them as text."""
        from transformers.utils.chat_template_utils import mark_control_tokens  # `_load` has imported it

        quoted: _Value = mark_control_tokens(value, self._control_pattern)
        return quoted

    def _in_wanted_shape(self, messages: list[ChatMessage]) -> list[ChatMessage]:
        return [with_text_as_part(message) for message in messages] if self._wants_parts() else messages

    def _render(self, messages: list[ChatMessage], **options: Any) -> str:
        text: str = self._tokenizer.apply_chat_template(messages, tokenize=False, **options)
        return text

    def _shows(self, text: str, chat: list[ChatMessage]) -> bool | None:
        """None if the template refuses the chat."""
        try:
            return text in self._render(chat)
        except Exception:  # a template may raise anything
            return None

    def _probe_system_prompt(self, ends_with_user: bool) -> bool:
        """Find whether the template silently drops a system prompt, as Mistral's do unless the user speaks last."""
        roles = ["system", "user"] if ends_with_user else ["system", "user", "assistant"]
        chat = [{"role": role, "content": f"(what the {role} says)"} for role in roles]
        # A template that refuses the role gets the chat with alternating roles.
        return self._shows(chat[0]["content"], self._in_wanted_shape(chat)) is False

    def _probe_parts(self) -> bool:
        """Find whether the template shows a text only if it is a part in a list."""
        message = {"role": "user", "content": "(what the user says)"}
        text = message["content"]
        return not self._shows(text, [message]) and bool(self._shows(text, [with_text_as_part(message)]))

    def _probe_pictures(self, placeholder: str) -> bool:
        return bool(self._shows(placeholder, [{"role": "user", "content": [{"type": "image"}]}]))

    def _grammar_tokens(self, size: int) -> GrammarTokens:
        controls = self.end_tokens | {
            token
            for token, added in self._added.items()
            if added.special or (_TAG.fullmatch(added.content) and added.content in self._control_tokens)
        }
        tokens = [
            self.spelling_of(token) if token in controls else self._bytes_of(token)
            for token in range(max(size, self._backend.get_vocab_size()))
        ]
        return GrammarTokens(self._backend, tokens, controls)

    def _ends_of_turn(self) -> list[int]:
        within_answer = self.thinking_format.tags if self.thinking_format else set()
        used = [spelling for spelling in _ENDS_OF_TURN if spelling in self._template and spelling not in within_answer]
        return [token for token, added in self._added.items() if added.content in used]

    def _bytes_of(self, token: int) -> bytes:
        """What a token adds to an answer. Control tokens, and ids that only pad the vocabulary, add nothing."""
        piece: str | None = self._backend.id_to_token(token)
        added = self._added.get(token)
        if piece is None or token in self.end_tokens or (added and added.special):
            return b""
        if self._is_byte_level:
            is_spelt_in_bytes = not added and all(character in _BYTE_OF_CHARACTER for character in piece)
            return bytes(_BYTE_OF_CHARACTER[character] for character in piece) if is_spelt_in_bytes else piece.encode()
        if self._has_byte_tokens and (byte := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        # Decoders drop the space at the start of a text, so put something before it.
        text: str = self._backend.decoder.decode(["a", piece]) if self._backend.decoder else f"a {piece}"
        return text[1:].encode()


def _load(name: str, folder: Path) -> Any:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    # Takes seconds to import. AutoTokenizer would rebuild some tokenizers with other rules than their files have.
    with _LOADING:
        from transformers import PreTrainedTokenizerFast

        try:
            tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, local_files_only=True)
        except Exception as error:  # the library raises plain Exception for a bad file
            raise ModelError(f"The tokenizer of {name} cannot be read: {error}") from None
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    return tokenizer
