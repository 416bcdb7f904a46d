"""Tokenizes the texts of a model that embeds or reranks, as sentence-transformers does."""

from typing import NamedTuple, TypeVar

from shardctl.broker.text.tokenizer import Tokenizer
from shardctl.shared.errors import ContextLengthError, InvalidRequestError
from shardctl.shared.models.pooling import Pooling

# Of a long text only a piece is tokenized, with so many characters for each token that is wanted. Prose needs 4.
_CHARACTERS_PER_TOKEN = (8, 128)
# Where a piece ends within a word, its last tokens differ from the whole text's.
_SPARE_TOKENS = 128

_Sequence = TypeVar("_Sequence", str, list[int])


class PooledText(NamedTuple):
    """A text, or a query with a document, between the model's special tokens."""

    tokens: list[int]
    query_length: int = 0  # as in `PoolRequest`


class PooledTextReader:
    """Reads the texts for one model. It is safe to use from several threads."""

    def __init__(self, pooling: Pooling, tokenizer: Tokenizer) -> None:
        self._is_reranker = pooling.is_reranker
        self._tokenizer = tokenizer
        if pooling.lower_case:
            tokenizer.read_in_lower_case()
        self._frame = tokenizer.special_frame(is_pair=pooling.is_reranker)

    def read(self, prompt: object, query: str | None, context: int, truncates: bool) -> PooledText:
        if self._is_reranker and query is None:
            raise InvalidRequestError(
                "This model is a reranker: it scores documents for a query, and gives no vectors. Rerank with it, or "
                "name a model that embeds."
            )
        if query is not None and not self._is_reranker:
            raise InvalidRequestError(
                "This model embeds texts, and cannot rerank. Compare its vectors, or name a reranker, such as "
                "cross-encoder/ms-marco-MiniLM-L6-v2."
            )
        match prompt:
            case str():
                texts = [prompt] if query is None else [query, prompt]
                return self._read_texts(texts, context, truncates)
            case list() if query is None and all(type(token) is int for token in prompt):
                return self._read_ids(prompt, context, truncates)
        if self._is_reranker:
            raise InvalidRequestError("A document to rerank must be a string.")
        raise InvalidRequestError("A text to embed must be a string or a list of token ids.")

    def _read_texts(self, texts: list[str], context: int, truncates: bool) -> PooledText:
        frame = self._frame
        room = context - frame.length
        if room < 0:
            raise ContextLengthError(f"A context of {context} has no room for a text. Serve with a larger --context.")
        encoded = [self._encode_enough(text, room, truncates) for text in texts]
        lengths = [len(tokens) for tokens in encoded]
        if sum(lengths) > room:
            if not truncates:
                is_counted = max(map(len, texts)) <= _CHARACTERS_PER_TOKEN[0] * (room + _SPARE_TOKENS)
                count = f"{sum(lengths) + frame.length:,} tokens"
                raise self._too_long(count if is_counted else f"{count} or more", context)
            encoded = list(map(self._keep, encoded, _longest_first(lengths, room)))
        first, *second = encoded
        if not second:
            return PooledText([*frame.before, *first, *frame.after])
        tokens = [*frame.before, *first, *frame.between, *second[0], *frame.after]
        typed = frame.typed_specials + len(second[0]) if frame.has_types else 0
        return PooledText(tokens, query_length=len(tokens) - typed)

    def _read_ids(self, tokens: list[int], context: int, truncates: bool) -> PooledText:
        """They are taken as given. If they are cut, they keep the special tokens that they have."""
        if len(tokens) <= context:
            return PooledText(tokens)
        frame = self._frame
        if not truncates or context < frame.length:
            raise self._too_long(f"{len(tokens):,} tokens", context)
        before = frame.before if tokens[: len(frame.before)] == frame.before else []
        after = frame.after if tokens[-len(frame.after) :] == frame.after else []
        text = tokens[len(before) : len(tokens) - len(after)]
        return PooledText([*before, *self._keep(text, context - len(before) - len(after)), *after])

    def _encode_enough(self, text: str, room: int, truncates: bool) -> list[int]:
        """All of its tokens, or more than there is room for."""
        wanted = room + _SPARE_TOKENS
        for characters in _CHARACTERS_PER_TOKEN:
            piece = self._keep(text, characters * wanted)
            tokens = self._tokenizer.encode(piece, add_special_tokens=False)
            if len(piece) == len(text) or len(tokens) > wanted:
                return tokens
        if not truncates:
            raise self._too_long(f"{len(text):,} characters", room + self._frame.length)
        return tokens

    def _keep(self, whole: _Sequence, count: int) -> _Sequence:
        return whole[max(len(whole) - count, 0) :] if self._tokenizer.truncates_left else whole[:count]

    def _too_long(self, size: str, context: int) -> ContextLengthError:
        subject = "The query and the document have" if self._is_reranker else "The text has"
        return ContextLengthError(
            f"{subject} {size}, and the model reads {context:,} tokens. Send less, or allow it to be truncated."
        )


def _longest_first(lengths: list[int], room: int) -> list[int]:
    """Share too little room among one text or two. The longer is cut first, and keeps an odd token."""
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return [shorter, room - shorter] if lengths[0] <= lengths[1] else [room - shorter, shorter]
