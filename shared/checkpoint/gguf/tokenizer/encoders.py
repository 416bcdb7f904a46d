"""The vocabulary of a BERT or XLM-RoBERTa file in the form of a tokenizer.json."""

import base64
from typing import Any

from shardctl.shared.checkpoint.gguf.tokenizer.tokenizer_json import added_tokens
from shardctl.shared.checkpoint.gguf.tokenizer.vocabulary import SPACE, WORDPIECE, EncoderVocabulary

_METASPACE = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": "always", "split": True}


def encoder_tokenizer_json(vocabulary: EncoderVocabulary) -> dict[str, Any]:
    ids = {text: token for token, text in enumerate(vocabulary.tokens)}
    return {
        "version": "1.0",
        "added_tokens": added_tokens(vocabulary, ids),
        "post_processor": _post_processor(vocabulary),
        **(_wordpiece(vocabulary, ids) if vocabulary.model == WORDPIECE else _unigram(vocabulary)),
    }


def _wordpiece(vocabulary: EncoderVocabulary, ids: dict[str, int]) -> dict[str, Any]:
    assert vocabulary.unknown_token_id is not None
    return {
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "strip_accents": vocabulary.strip_accents,
            "lowercase": vocabulary.lowercase,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "vocab": ids,
            "unk_token": vocabulary.tokens[vocabulary.unknown_token_id],
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
    }


def _unigram(vocabulary: EncoderVocabulary) -> dict[str, Any]:
    """Words are split as XLM-RoBERTa's are. What the converter says of spaces may come from other settings."""
    charsmap = base64.b64encode(bytes(byte % 256 for byte in vocabulary.precompiled_charsmap)).decode()
    return {
        "normalizer": {"type": "Precompiled", "precompiled_charsmap": charsmap} if charsmap else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, _METASPACE]},
        "decoder": _METASPACE,
        "model": {
            "type": "Unigram",
            "vocab": list(zip(vocabulary.tokens, vocabulary.scores, strict=True)),
            "unk_id": vocabulary.unknown_token_id,
        },
    }


def _post_processor(vocabulary: EncoderVocabulary) -> dict[str, Any]:
    """BERT has one separator between two texts, and gives the second a token type. RoBERTa has two, and no types."""
    assert vocabulary.bos_token_id is not None and vocabulary.eos_token_id is not None
    first = [vocabulary.tokens[vocabulary.bos_token_id], vocabulary.bos_token_id]
    separator = [vocabulary.tokens[vocabulary.eos_token_id], vocabulary.eos_token_id]
    if vocabulary.model == WORDPIECE:
        return {"type": "BertProcessing", "cls": first, "sep": separator}
    return {
        "type": "RobertaProcessing",
        "cls": first,
        "sep": separator,
        "trim_offsets": False,
        "add_prefix_space": False,
    }
