"""A checkpoint's tokenizer, chat template and end-of-text tokens."""

import os
import re
import threading
from functools import cache
from pathlib import Path
from typing import Any

from tokenizers import normalizers

from shardctl.broker.core.interfaces import GrammarMatcher
from shardctl.broker.text.chat_messages import ChatMessage
from shardctl.broker.text.chat_template import ChatTemplate
from shardctl.broker.text.fill_in import fill_in_format
from shardctl.broker.text.grammar import GrammarWriter
from shardctl.broker.text.grammar_tokens import GrammarTokens
from shardctl.broker.text.picture_parts import SpeltPictures
from shardctl.broker.text.sampling_defaults import SamplingDefaults
from shardctl.broker.text.special_frame import SpecialFrame
from shardctl.broker.text.thinking_formats import THINK_TAGS, ThinkingState
from shardctl.shared.checkpoint.container import Container
from shardctl.shared.errors import InvalidRequestError, ModelError
from shardctl.shared.protocol.answer_format import AnswerFormat
from shardctl.shared.protocol.status import TokenizerInfo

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
        # Each time that transformers tokenizes, it writes its settings to the shared backend.
        self._lock = threading.Lock()
        self._tokenizer.chat_template = self._tokenizer.chat_template or files.chat_template
        self.template = ChatTemplate(self._name, self._tokenizer, self._lock)
        self.has_chat_template = bool(self._tokenizer.chat_template)
        self.call_format = self.template.call_format
        self.thinking_format = self.template.thinking_format
        self.fill_in_format = fill_in_format({added.content: token for token, added in self._added.items()})
        self.sampling_defaults = SamplingDefaults(self._name, files.generation_config)
        self.truncates_left: bool = self._tokenizer.truncation_side == "left"
        self._grammar_writer: GrammarWriter | None = None
        self._grammar_lock = threading.Lock()
        self.eos_token: int | None = self._tokenizer.eos_token_id
        self.end_tokens = files.end_tokens.union([self._tokenizer.eos_token_id, *self._ends_of_turn()]) - {None}
        self.longest_token = max(map(len, self._backend.get_vocab()))
        self.bytes_of = cache(self._bytes_of)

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

    def decode(self, tokens: list[int]) -> str:
        with self._lock:
            # Unlike `decode`, this releases the GIL.
            text: str = self._backend.decode_batch([tokens], skip_special_tokens=False)[0]
        return text

    def describe(self) -> TokenizerInfo:
        """Of several chat templates, the one for a chat without tools."""
        template = self._tokenizer.chat_template
        special = self._tokenizer.special_tokens_map
        return TokenizerInfo(
            special_tokens={role: token for role, token in special.items() if isinstance(token, str)},
            chat_template=template.get("default") if isinstance(template, dict) else template or None,
        )

    def encode_chat(
        self, messages: list[ChatMessage], answer_format: AnswerFormat, pictures: SpeltPictures | None = None
    ) -> list[int]:
        if not self.has_chat_template:
            raise InvalidRequestError(f"{self._name} has no chat template. Send plain text, or use --raw.")
        return self.template.encode(messages, answer_format, pictures)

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

    def _grammar_tokens(self, size: int) -> GrammarTokens:
        controls = self.end_tokens | {
            token
            for token, added in self._added.items()
            if added.special or (_TAG.fullmatch(added.content) and added.content in self.template.control_tokens)
        }
        tokens = [
            self.spelling_of(token) if token in controls else self._bytes_of(token)
            for token in range(max(size, self._backend.get_vocab_size()))
        ]
        return GrammarTokens(self._backend, tokens, controls)

    def _ends_of_turn(self) -> list[int]:
        within_answer = self.thinking_format.tags if self.thinking_format else set()
        used = {spelling for spelling in _ENDS_OF_TURN if spelling in self.template.source} - within_answer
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
