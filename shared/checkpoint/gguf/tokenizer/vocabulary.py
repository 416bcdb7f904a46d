"""The keys under `tokenizer.ggml` in a GGUF header, checked, and with the known faults of converters mended."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct

from shardctl.shared.checkpoint.gguf.tokenizer.pre_tokenizers import PRE_TOKENIZERS
from shardctl.shared.errors import ModelError

# The types of token. A user-defined token is matched whole, as a control token is, but it is text in an answer.
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
# The kinds of tokenizer: BPE over bytes, SentencePiece with scores, and BPE over SentencePiece's characters.
BYTE_LEVEL, SENTENCEPIECE, GEMMA_4 = "gpt2", "llama", "gemma4"
WORDPIECE, UNIGRAM = "bert", "t5"  # those of encoders

SPACE = "▁"  # as SentencePiece spells it

_PREFIX = "tokenizer.ggml."
_MAX_TOKEN_LENGTH = 4096  # finding a token's merges takes the square of its length
_MAX_WITHOUT_MERGES = 4096  # a vocabulary of single bytes needs none
_PADDING = re.compile(r"\[PAD\d+]")
# Control tokens that some files call ordinary ones.
_ALWAYS_CONTROL = re.compile(r"<\|\w+\|>|<(start|end)_of_turn>")
# A header has room for three end tokens, and often names one. These control tokens end an answer too.
_ENDS = {
    *("</s>", "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|end|>"),
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>"),  # Llama
    *("<eos>", "<end_of_turn>", "<turn|>"),  # Gemma
    *("<|return|>", "<|call|>"),  # gpt-oss
    *("[EOT]", "[EOS]"),  # Kimi
    "<|EOT|>",  # DeepSeek Coder
    "<｜end▁of▁sentence｜>",
}
_AWAITS_TOOL = "<|tool_response>"  # Gemma 4 ends its calls with this, which is a user-defined token


class GgufVocabulary(Struct, kw_only=True):
    """A GGUF file's tokens, and its rules for splitting text into them. The fields have the names of their keys."""

    architecture: str = ""  # from `general`
    model: str
    pre: str = ""
    tokens: list[str]
    token_type: list[int] = []
    scores: list[float] = []
    merges: list[str] = []  # each is two tokens with a space between them
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    add_space_prefix: bool | None = None
    # Whether that space comes before the "first" text only, or "always", also after each control token.
    prepend_scheme: str = msgspec.field(default="always", name="metaspace.prepend_scheme")
    nfc: bool = msgspec.field(default=False, name="normalizer.nfc")
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    eot_token_id: int | None = None  # ends a turn
    eom_token_id: int | None = None  # ends a message that calls a tool
    unknown_token_id: int | None = None
    fim_pre_token_id: int | None = None  # these three ask for a middle
    fim_suf_token_id: int | None = None
    fim_mid_token_id: int | None = None

    def end_tokens(self) -> frozenset[int]:
        ends = {token for token in (self.eos_token_id, self.eot_token_id, self.eom_token_id) if token is not None}
        for token, (text, type) in enumerate(zip(self.tokens, self.token_type, strict=True)):
            if (type == CONTROL and text in _ENDS) or (type != NORMAL and text == _AWAITS_TOOL):
                ends.add(token)
        if {"<|return|>", "<|call|>"} <= {self.tokens[token] for token in ends}:
            # In Harmony it parts the messages of one answer.
            return frozenset(token for token in ends if self.tokens[token] != "<|end|>")
        return frozenset(ends)


class EncoderVocabulary(GgufVocabulary, kw_only=True):
    """That of BERT or XLM-RoBERTa. Each text begins with its BOS token and ends with its EOS token."""

    cls_token_id: int | None = None  # older files have these two in place of BOS and EOS
    seperator_token_id: int | None = None  # as the key is spelt
    lowercase: bool = msgspec.field(default=True, name="normalizer.lowercase")
    strip_accents: bool | None = msgspec.field(default=None, name="normalizer.strip_accents")
    precompiled_charsmap: list[int] = []  # the bytes of SentencePiece's normaliser


_USUAL_IDS = {
    SENTENCEPIECE: {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
    WORDPIECE: {"unknown_token_id": 100, "bos_token_id": 101, "eos_token_id": 102},
    UNIGRAM: {"unknown_token_id": 3, "bos_token_id": 0, "eos_token_id": 2},
}
_ID_FIELDS = [field for field in GgufVocabulary.__struct_fields__ if field.endswith("_token_id")]


def read_vocabulary(metadata: Mapping[str, Any], name: str) -> GgufVocabulary:
    fields = {key.removeprefix(_PREFIX): value for key, value in metadata.items() if key.startswith(_PREFIX)}
    if fields.get("model") in (None, "none", "no_vocab"):
        raise ModelError(f"{name} holds no tokenizer. Convert it again with one.")
    architecture = metadata.get("general.architecture", "")
    kind = EncoderVocabulary if architecture == "bert" else GgufVocabulary
    try:
        vocabulary = msgspec.convert(fields | {"architecture": architecture}, kind)
    except msgspec.ValidationError as error:
        raise ModelError(f"The tokenizer of {name} is corrupt: {error}.") from None
    _check_kind(vocabulary, name)
    _check_lists(vocabulary, name)
    if isinstance(vocabulary, EncoderVocabulary):
        _settle_encoder(vocabulary, name)
    else:
        _settle_ids(vocabulary)
    _settle_types(vocabulary)
    return vocabulary


def _check_kind(vocabulary: GgufVocabulary, name: str) -> None:
    kinds = (WORDPIECE, UNIGRAM) if isinstance(vocabulary, EncoderVocabulary) else (BYTE_LEVEL, SENTENCEPIECE, GEMMA_4)
    if vocabulary.model not in kinds:
        raise ModelError(
            f"{name} has the tokenizer {vocabulary.model!r}, which is not supported. Supported: {', '.join(kinds)}."
        )
    if vocabulary.model != BYTE_LEVEL or vocabulary.pre in PRE_TOKENIZERS:
        return
    if not vocabulary.pre:
        raise ModelError(
            f"{name} names no pre-tokenizer, so its text would be split wrongly. Convert it again with a current "
            "llama.cpp."
        )
    raise ModelError(
        f"{name} has the pre-tokenizer {vocabulary.pre!r}, which is not supported. "
        f"Supported: {', '.join(sorted(PRE_TOKENIZERS))}."
    )


def _check_lists(vocabulary: GgufVocabulary, name: str) -> None:
    count = len(vocabulary.tokens)
    if not count:
        raise ModelError(f"The tokenizer of {name} is corrupt: it has no tokens.")
    if max(map(len, vocabulary.tokens)) > _MAX_TOKEN_LENGTH:
        raise ModelError(f"The tokenizer of {name} is corrupt: a token has over {_MAX_TOKEN_LENGTH:,} characters.")
    for what, values in (("types", vocabulary.token_type), ("scores", vocabulary.scores)):
        if 0 < len(values) < count:
            raise ModelError(f"The tokenizer of {name} is corrupt: it has {count:,} tokens and {len(values):,} {what}.")
    if vocabulary.model in (BYTE_LEVEL, GEMMA_4) and count > _MAX_WITHOUT_MERGES and not vocabulary.merges:
        raise ModelError(f"The tokenizer of {name} is corrupt: it has no merges. Convert the model again.")
    vocabulary.token_type = vocabulary.token_type[:count] or [NORMAL] * count
    vocabulary.scores = vocabulary.scores[:count] or [0.0] * count


def _settle_ids(vocabulary: GgufVocabulary) -> None:
    """Fill in the usual ids, and forget any that is out of range: some files write -1 for none."""
    usual = _USUAL_IDS.get(vocabulary.model, {})
    for field in _ID_FIELDS:
        token = getattr(vocabulary, field)
        if token is None:
            token = usual.get(field, -1)
        setattr(vocabulary, field, token if 0 <= token < len(vocabulary.tokens) else None)


def _settle_encoder(vocabulary: EncoderVocabulary, name: str) -> None:
    """Find its special tokens, and undo the converter's spelling of WordPiece, which marks the start of a word."""
    if vocabulary.cls_token_id is not None:
        vocabulary.bos_token_id = vocabulary.cls_token_id
    if vocabulary.seperator_token_id is not None:
        vocabulary.eos_token_id = vocabulary.seperator_token_id
    _settle_ids(vocabulary)
    special = vocabulary.unknown_token_id, vocabulary.bos_token_id, vocabulary.eos_token_id
    if None in special:
        raise ModelError(f"The tokenizer of {name} is corrupt: it lacks its first, its last or its unknown token.")
    if vocabulary.model == WORDPIECE:
        for token, text in enumerate(vocabulary.tokens):
            if text.startswith(SPACE):
                vocabulary.tokens[token] = text.removeprefix(SPACE)
            elif vocabulary.token_type[token] == NORMAL and token not in special:
                vocabulary.tokens[token] = f"##{text}"


def _settle_types(vocabulary: GgufVocabulary) -> None:
    """Give each token the type that it is used as, and a text of its own."""
    tokens, types = vocabulary.tokens, vocabulary.token_type
    seen = {""}
    for token, text in enumerate(tokens):
        if text in seen:
            tokens[token] = text = f"[PAD{token}]"
        seen.add(text)
        if text[0] == "[" and _PADDING.fullmatch(text):
            types[token] = UNUSED
        elif text[0] == "<" and _ALWAYS_CONTROL.fullmatch(text):
            types[token] = CONTROL
    for field in _ID_FIELDS:
        if (token := getattr(vocabulary, field)) is not None:
            types[token] = CONTROL
