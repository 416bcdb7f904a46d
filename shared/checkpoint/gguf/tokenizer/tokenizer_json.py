"""A GGUF vocabulary in the form of a tokenizer.json."""

from typing import Any

from shardctl.shared.checkpoint.gguf.tokenizer.pre_tokenizers import PRE_TOKENIZERS
from shardctl.shared.checkpoint.gguf.tokenizer.vocabulary import (
    BYTE,
    BYTE_LEVEL,
    GEMMA_4,
    NORMAL,
    SENTENCEPIECE,
    SPACE,
    UNUSED,
    USER_DEFINED,
    GgufVocabulary,
)

_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
# Phi-3's other added tokens swallow the white space after them, which GGUF cannot say.
_PHI_3_KEEPS_SPACE = ("<unk>", "<s>", "<|endoftext|>")


def tokenizer_json(vocabulary: GgufVocabulary) -> dict[str, Any]:
    count = len(vocabulary.tokens)
    while count and vocabulary.token_type[count - 1] == UNUSED:  # these only pad the embedding
        count -= 1
    ids = {text: token for token, text in enumerate(vocabulary.tokens[:count])}
    merges = _merges_by_score(vocabulary) if vocabulary.model == SENTENCEPIECE else _listed_merges(vocabulary, ids)
    model = {"type": "BPE", "vocab": ids, "merges": merges}  # they load faster as strings than as pairs
    rules = _byte_level(vocabulary, model) if vocabulary.model == BYTE_LEVEL else _sentencepiece(vocabulary, model)
    return {
        "version": "1.0",
        "added_tokens": added_tokens(vocabulary, ids),
        "post_processor": _post_processor(vocabulary),
        **rules,
    }


def adds_bos(vocabulary: GgufVocabulary) -> bool:
    """Whether every text begins with the BOS token."""
    if vocabulary.bos_token_id is None:
        return False
    if vocabulary.model == GEMMA_4:  # early files deny it, and the model is lost without
        return True
    if vocabulary.add_bos_token is not None:
        return vocabulary.add_bos_token
    return vocabulary.model == SENTENCEPIECE or PRE_TOKENIZERS[vocabulary.pre].adds_bos


def _byte_level(vocabulary: GgufVocabulary, model: dict[str, Any]) -> dict[str, Any]:
    pre = PRE_TOKENIZERS[vocabulary.pre]
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in pre.patterns
    ]
    return {
        "normalizer": {"type": "NFC"} if vocabulary.nfc else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, _BYTE_LEVEL]},
        "decoder": _BYTE_LEVEL,
        "model": model | {"ignore_merges": pre.ignore_merges},
    }


def _sentencepiece(vocabulary: GgufVocabulary, model: dict[str, Any]) -> dict[str, Any]:
    normalizers: list[dict[str, Any]] = [{"type": "Replace", "pattern": {"String": " "}, "content": SPACE}]
    decoders: list[dict[str, Any]] = [
        {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    pre_tokenizer = None
    adds_space = vocabulary.model == SENTENCEPIECE and vocabulary.add_space_prefix is not False
    if adds_space and vocabulary.prepend_scheme != "never":
        if vocabulary.prepend_scheme == "first":
            pre_tokenizer = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": "first", "split": False}
        else:  # unlike Metaspace, this also adds a space to a text that begins with one
            normalizers.insert(0, {"type": "Prepend", "prepend": SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    unknown = None if vocabulary.unknown_token_id is None else vocabulary.tokens[vocabulary.unknown_token_id]
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": pre_tokenizer,
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": model | {"unk_token": unknown, "fuse_unk": True, "byte_fallback": True},
    }


def _listed_merges(vocabulary: GgufVocabulary, ids: dict[str, int]) -> list[str]:
    """The file's merges, but for those of tokens that it lacks, as it does if the vocabulary was trimmed."""
    merges = []
    for merge in vocabulary.merges:
        left, _, right = merge.partition(" ")
        if left in ids and right in ids and left + right in ids and " " not in right:
            merges.append(merge)
    return merges


def _merges_by_score(vocabulary: GgufVocabulary) -> list[str]:
    """SentencePiece joins whichever two neighbours make the token of the highest score, and of equals the leftmost.

    Only runs of spaces share a score. Trying the longest run first, and its longest left part, fills from the left.
    """
    types = vocabulary.token_type
    pieces = {text: token for token, text in enumerate(vocabulary.tokens) if types[token] == NORMAL and " " not in text}

    def rank(text: str) -> tuple[float, bool, int]:
        is_run = not text.strip(SPACE)
        return -vocabulary.scores[pieces[text]], is_run, -len(text) if is_run else pieces[text]

    return [
        f"{text[:cut]} {text[cut:]}"
        for text in sorted(pieces, key=rank)
        for cut in range(len(text) - 1, 0, -1)
        if text[:cut] in pieces and text[cut:] in pieces
    ]


def added_tokens(vocabulary: GgufVocabulary, ids: dict[str, int]) -> list[dict[str, Any]]:
    is_phi_3 = vocabulary.architecture == "phi3" and vocabulary.model == SENTENCEPIECE
    return [
        {
            "id": token,
            "content": text,
            "special": vocabulary.token_type[token] != USER_DEFINED,
            "normalized": False,
            "single_word": False,
            "lstrip": False,
            "rstrip": is_phi_3 and text not in _PHI_3_KEEPS_SPACE,
        }
        for text, token in ids.items()
        if vocabulary.token_type[token] not in (NORMAL, BYTE)
    ]


def _post_processor(vocabulary: GgufVocabulary) -> dict[str, Any]:
    """What puts the BOS and EOS tokens around a plain text."""
    single: list[dict[str, Any]] = [{"Sequence": {"id": "A", "type_id": 0}}]
    special_tokens = {}

    def marker(token: int) -> dict[str, Any]:
        text = vocabulary.tokens[token]
        special_tokens[text] = {"id": text, "ids": [token], "tokens": [text]}
        return {"SpecialToken": {"id": text, "type_id": 0}}

    if vocabulary.bos_token_id is not None and adds_bos(vocabulary):
        single.insert(0, marker(vocabulary.bos_token_id))
    if vocabulary.eos_token_id is not None and vocabulary.add_eos_token:
        single.append(marker(vocabulary.eos_token_id))
    pair = [*single, {"Sequence": {"id": "B", "type_id": 1}}]
    return {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": special_tokens}
